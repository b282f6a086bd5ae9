"""A trained model: its files, loading them, the average of several, and its export."""
