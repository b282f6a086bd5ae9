"""Showing a search to a person: tables, progress and plots."""
