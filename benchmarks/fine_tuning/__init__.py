"""Workload D: heads on a frozen base, in each framework."""
