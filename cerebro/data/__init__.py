"""Tables on disk and in memory: preparing them, partitioning them, and reading them as arrays."""
