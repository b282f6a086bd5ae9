"""Ways to run the members of a group."""
