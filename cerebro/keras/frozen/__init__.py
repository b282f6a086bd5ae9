"""Sharing the frozen weights of Keras models, and the outputs of their frozen layers."""
