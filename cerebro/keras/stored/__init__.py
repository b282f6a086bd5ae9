"""Saving a trained Keras model, loading it, predicting with it, and exporting it."""
