"""Turning columns into the arrays that a model takes."""
