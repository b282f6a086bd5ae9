"""Holding on to the memory of one state until the next needs it."""

from collections import deque
from contextlib import suppress


class SpentStates:
    """The last two copies of a state that were finished with. Threads may share it.

    One is freed just before a new copy is made, which then gets the same pages. A virtual machine
    may return pages that stay free to its host, and filling those takes twenty times as long.
    """

    def __init__(self) -> None:
        self._states: deque[object] = deque(maxlen=2)

    def keep(self, state: object) -> None:
        self._states.append(state)

    def free_one(self) -> None:
        with suppress(IndexError):
            self._states.popleft()
