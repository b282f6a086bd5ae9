"""The forms in which a trained model leaves the store: exports, and standalone models."""
