"""Reading a partition's rows in a worker: Parquet, caches and reading ahead."""
