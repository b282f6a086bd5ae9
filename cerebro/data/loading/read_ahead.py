"""Reading in other threads, ahead of the consumer, but never far and never out of order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import accumulate
from typing import Generic, Protocol, TypeVar


class Sized(Protocol):
    """An item that counts as `size` towards the limit on reading ahead."""

    @property
    def size(self) -> int: ...


T = TypeVar("T", bound=Sized)

Task = tuple[int, Callable[[], Iterator[T]]]
"""The sum of its items' sizes, and how to make them."""


def read_ahead(tasks: Sequence[Task[T]], ahead: int, threads: int) -> Generator[T, None, None]:
    """The items of all tasks, in order. An item is begun only within `ahead` of the consumer."""
    if not ahead:
        for _, items in tasks:
            yield from items()
        return
    readers = _Readers(tasks, ahead)
    started = [
        threading.Thread(target=readers.work, name="cerebro-reader", daemon=True)
        for _ in range(min(threads, len(tasks)))
    ]
    for thread in started:
        thread.start()
    try:
        yield from readers.items()
    finally:
        readers.stop()
        for thread in started:
            thread.join()


class _Readers(Generic[T]):
    """What the reading threads and the consumer share: a queue for each task, and the limit."""

    def __init__(self, tasks: Sequence[Task[T]], ahead: int) -> None:
        starts = accumulate((size for size, _ in tasks), initial=0)
        self._queues = [deque[T | BaseException | None]() for _ in tasks]
        self._waiting = deque(zip(starts, tasks, self._queues, strict=False))
        self._ahead = ahead
        self._consumed = 0
        self._stopped = False
        self._change = threading.Condition()

    def items(self) -> Iterator[T]:
        for queue in self._queues:
            while True:
                with self._change:
                    self._change.wait_for(queue.__len__)
                    item = queue.popleft()
                    if item is None:
                        break
                    if isinstance(item, BaseException):
                        raise item
                    self._consumed += item.size
                    self._change.notify_all()
                yield item

    def stop(self) -> None:
        with self._change:
            self._stopped = True
            self._change.notify_all()

    def work(self) -> None:
        while True:
            with self._change:
                if self._stopped or not self._waiting:
                    return
                position, (_, make), queue = self._waiting.popleft()
            item: T | BaseException | None
            items = None
            while self._may_read(position):
                try:
                    items = items or make()
                    item = next(items, None)
                except BaseException as error:
                    item = error
                with self._change:
                    queue.append(item)
                    self._change.notify_all()
                if item is None or isinstance(item, BaseException):
                    break
                position += item.size

    def _may_read(self, position: int) -> bool:
        with self._change:
            self._change.wait_for(lambda: self._stopped or position < self._consumed + self._ahead)
            return not self._stopped
