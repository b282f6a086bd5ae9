"""Workload E: data larger than the workers' memory, behind a link of limited rate."""
