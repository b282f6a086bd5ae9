"""Training one trial on many workers: the modes, and their parameter server. No I/O."""
