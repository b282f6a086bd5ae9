"""Connections between the driver and its workers: the handshake, and pickled messages."""
