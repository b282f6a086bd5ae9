"""Reading JSON and JSON Lines."""
