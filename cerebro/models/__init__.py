"""A stored model in any framework: its description, classes, predictions and check rows."""
