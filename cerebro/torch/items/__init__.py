"""Data sets that are read by index: from their items to a model's inputs and labels."""
