"""Trying a search out in the user's own process, with nothing stored."""
