"""Saving a trained Keras model, loading it, and predicting with it."""
