"""Searching a model that was written for KerasTuner."""
