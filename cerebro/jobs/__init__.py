"""A search as data: what a job file holds."""
