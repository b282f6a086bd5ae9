"""Pickled messages over TCP, between peers that have both proved that they know a secret."""

import hmac
import pickle
import secrets
import select
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import Any

HANDSHAKE_TIMEOUT_S = 10.0

_NONCE = 32
_LENGTH = struct.Struct("!Q")


class Channel:
    """One end of a connection between the driver and a worker.

    Nothing is unpickled until the handshake, whose messages have fixed sizes, has passed.
    """

    def __init__(self, connection: socket.socket, secret: bytes, is_driver: bool) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            self._shake_hands(secret, is_driver)
        except OSError:
            connection.close()
            raise
        connection.settimeout(None)

    def send(self, message: Any) -> None:
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self._socket.sendall(_LENGTH.pack(len(content)))
            self._socket.sendall(content)

    def receive(self, silence_s: float | None = None) -> Any:
        """The next message.

        Raises TimeoutError if no byte comes for `silence_s`, and OSError if the peer is gone.
        """
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size, silence_s))
        return pickle.loads(self._read(length, silence_s))

    def hang_up(self) -> None:
        """Shut the connection down, which wakes any thread that is sending or receiving."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._sending:
            self._socket.close()

    def _shake_hands(self, secret: bytes, is_driver: bool) -> None:
        """Has each side prove that it knows the secret, by an HMAC of both sides' nonces."""

        def proof(of_driver: bool, nonce: bytes) -> bytes:
            return hmac.digest(secret, bytes([of_driver]) + nonce, "sha256")

        def read() -> bytes:  # one deadline for all, which a trickle of bytes cannot put off
            received = b""
            while len(received) < _NONCE:
                received += self._read(1, max(deadline - time.monotonic(), 0))
            return received

        deadline, mine = time.monotonic() + HANDSHAKE_TIMEOUT_S, secrets.token_bytes(_NONCE)
        self._socket.sendall(mine)
        theirs = read()
        if not is_driver:
            self._socket.sendall(proof(False, theirs + mine))
        if not hmac.compare_digest(read(), proof(not is_driver, mine + theirs)):
            raise ConnectionRefusedError("the peer does not know the secret")
        if is_driver:
            self._socket.sendall(proof(True, theirs + mine))

    def _read(self, length: int, silence_s: float | None) -> bytearray:
        content = bytearray(length)
        view = memoryview(content)
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        while view:
            if silence_s is not None and not waiting.poll(silence_s * 1000):
                raise TimeoutError
            count = self._socket.recv_into(view)
            if not count:
                raise ConnectionResetError("the peer closed the connection")
            view = view[count:]
        return content
