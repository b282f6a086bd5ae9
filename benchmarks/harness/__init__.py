"""What the comparisons share: timing in turns, and the ways to run a grid of trials."""
