"""A worker's way to the centre of a data-parallel epoch, which is in the driver."""

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from cerebro.errors import CerebroError
from cerebro.events import Share
from cerebro.worker.messages import FromParameterServer, ToParameterServer


class RemoteParameterClient:
    def __init__(
        self, share: Share, send: Callable[[object], None], mail: SimpleQueue[FromParameterServer]
    ) -> None:
        self._share = share
        self._send = send
        self._mail = mail
        self._replies: deque[object] = deque()

    def send(self, message: object) -> None:
        self._send(ToParameterServer(self._share.team, self._share.rank, message))

    def receive(self) -> Any:
        while not self._replies:
            self._open(self._mail.get())
        return self._replies.popleft()

    def has_reply(self) -> bool:
        while not self._mail.empty():
            self._open(self._mail.get())
        return bool(self._replies)

    def _open(self, letter: FromParameterServer) -> None:
        if letter.team != self._share.team:  # it was for an epoch that broke off
            return
        if letter.content is None:
            raise CerebroError("The epoch was broken off.")
        self._replies.append(letter.content)
