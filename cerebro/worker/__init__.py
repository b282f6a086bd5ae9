"""One worker process: how it starts, talks to the driver, takes a device and runs hops."""
