"""A search as data: the keys of a job, the search that they describe, and its reports."""
