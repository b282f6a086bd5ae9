"""A trained model: its files, loading them, and the average of several."""
