"""The one pass over prepared rows that finds each column's type, shape and range."""
