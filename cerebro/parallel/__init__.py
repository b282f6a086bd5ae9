"""Training one trial on many workers: the modes, and the centre that applies them. No I/O."""
