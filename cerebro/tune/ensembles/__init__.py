"""Ensembles of a search's trials."""
