"""Keras callbacks across hops: calling them, and carrying their state and their edits."""
