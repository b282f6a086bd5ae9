"""Comparing what the builder makes: from run to run, and for a parent and its child."""
