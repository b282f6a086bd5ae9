"""A worker's connection to the parameter server of a data-parallel epoch."""

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from cerebro.errors import CerebroError
from cerebro.events import Share
from cerebro.worker.messages import FromParameterServer, ToParameterServer


class RemoteParameterClient:
    """A `ParameterClient` that reaches its server, in the driver, over the worker's channel."""

    def __init__(
        self, share: Share, send: Callable[[object], None], inbox: SimpleQueue[FromParameterServer]
    ) -> None:
        self._share = share
        self._send = send
        self._inbox = inbox
        self._replies: deque[object] = deque()

    def send(self, message: object) -> None:
        self._send(ToParameterServer(self._share.team, self._share.rank, message))

    def receive(self) -> Any:
        while not self._replies:
            self._accept(self._inbox.get())
        return self._replies.popleft()

    def has_reply(self) -> bool:
        while not self._inbox.empty():
            self._accept(self._inbox.get())
        return bool(self._replies)

    def _accept(self, reply: FromParameterServer) -> None:
        if reply.content is None:
            raise CerebroError("The epoch was broken off.")
        self._replies.append(reply.content)
