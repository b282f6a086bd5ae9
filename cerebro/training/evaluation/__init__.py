"""Judging a model by its predictions: scorers, intervals, and the score of a constant."""
