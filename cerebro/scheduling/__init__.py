"""Which trials exist and which hop runs where. Pure: no clock, thread or I/O."""
