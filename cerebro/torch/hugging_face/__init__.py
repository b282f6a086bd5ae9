"""Hugging Face's libraries. Nothing here imports one until the user's code has."""
