"""Giving idle workers their next hops, alone or in groups."""
