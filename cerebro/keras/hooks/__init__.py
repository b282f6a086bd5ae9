"""Calling Keras callbacks, and carrying all that they or a step change from hop to hop."""
