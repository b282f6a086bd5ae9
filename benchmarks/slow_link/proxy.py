"""A link between two loopback ports, which holds all its connections together to one rate."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

_CHUNK = 256 << 10
_BURST_S = 0.02  # of unused time that may be made up, since a sleep tends to overrun


class Direction:
    """One way of the link. It counts every byte, HTTP's headers too. A `rate` is bytes a second."""

    def __init__(self, rate):
        self.bytes = 0
        self._rate = rate
        self._free_at = 0.0
        self._lock = threading.Lock()

    def carry(self, source, target):
        buffer = memoryview(bytearray(_CHUNK))
        with suppress(OSError):
            while size := source.recv_into(buffer):
                self._await_turn(size)
                target.sendall(buffer[:size])
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def _await_turn(self, size):
        with self._lock:
            now = time.monotonic()
            self.bytes += size
            self._free_at = due = max(self._free_at, now - _BURST_S) + size / self._rate
        if due > now:
            time.sleep(due - now)


@contextmanager
def link(port, rate):
    """Yields a port that leads to `port`, and the link's two directions: down and up."""
    down, up = Direction(rate), Direction(rate)

    def serve(client):
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sending = threading.Thread(target=up.carry, args=(client, server), daemon=True)
            sending.start()
            down.carry(server, client)
            sending.join()

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield listener.getsockname()[1], down, up
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
