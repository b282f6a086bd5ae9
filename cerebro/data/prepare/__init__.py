"""Splitting and shuffling rows into Parquet files, and knowing those files again."""
