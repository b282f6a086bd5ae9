"""The driver's listening socket, which admits only the workers that it expects."""

import secrets
import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

from cerebro.comm.channel import HANDSHAKE_TIMEOUT_S, Channel
from cerebro.comm.messages import Hello
from cerebro.errors import ConfigError

MAX_UNVERIFIED = 256  # connections that have yet to finish the handshake

Arrivals = SimpleQueue[tuple[Channel, Hello]]


class Acceptor:
    """Accepts workers' connections, and hands each to the thread that launched that worker.

    Each connection shakes hands in a thread of its own, so a silent one delays no other.
    """

    def __init__(self, address: str) -> None:
        self.secret = secrets.token_bytes(32)
        try:
            family = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0][0]
            self._socket = socket.create_server((address, 0), family=family, backlog=1024)
        except OSError as error:
            raise ConfigError(f"The driver cannot listen on {address}: {error}.") from error
        self.port: int = self._socket.getsockname()[1]
        self._lock = threading.Lock()
        self._expected: dict[int, Arrivals] = {}
        self._launches = 0
        self._unverified: list[socket.socket] = []
        self._closed = False
        threading.Thread(target=self._accept, name="cerebro-acceptor", daemon=True).start()

    def expect(self) -> tuple[int, Arrivals]:
        """A launch number that admits one worker, and the queue in which it will appear."""
        with self._lock:
            self._launches += 1
            arrivals = self._expected[self._launches] = SimpleQueue()
            return self._launches, arrivals

    def withdraw(self, launch: int) -> None:
        """Stop expecting the worker with this launch number."""
        with self._lock:
            self._expected.pop(launch, None)

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                time.sleep(0.05)  # out of descriptors, or closed
                continue
            with self._lock:
                self._unverified.append(connection)
                if len(self._unverified) > MAX_UNVERIFIED:  # a real worker is never the slowest
                    with suppress(OSError):
                        self._unverified.pop(0).shutdown(socket.SHUT_RDWR)
            threading.Thread(target=self._admit, args=(connection,), daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        try:
            try:
                channel = Channel(connection, self.secret, is_driver=True)
            finally:
                with self._lock, suppress(ValueError):
                    self._unverified.remove(connection)
            hello = channel.receive(HANDSHAKE_TIMEOUT_S + 60)  # nvidia-smi can be slow
        except OSError:
            connection.close()
            return
        with self._lock:
            arrivals = self._expected.pop(hello.launch, None)
            if arrivals is not None:
                arrivals.put((channel, hello))
                return
        channel.close()
