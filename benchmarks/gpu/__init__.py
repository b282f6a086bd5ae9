"""Searches on one GPU."""
