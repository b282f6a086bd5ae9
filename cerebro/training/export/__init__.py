"""A model that runs without Cerebro, from a table's columns to those that `transform` adds."""
