"""What a store needs of a file system. A new kind of file system is one subclass."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import IO, Any, Protocol

CHUNK = 8 << 20


@dataclass(frozen=True)
class Entry:
    """A file or a folder.

    `name` is relative to the folder that was listed; `modified` is by the volume's clock.
    """

    name: str
    is_file: bool
    modified: float
    size: int


class Handle(Protocol):
    """An open file, which threads may share."""

    def size(self) -> int: ...
    def read_at(self, length: int, offset: int, /) -> bytes: ...


class Volume(ABC):
    """A kind of file system. Each method may raise OSError, and is safe to repeat."""

    @abstractmethod
    def entry(self, path: str) -> Entry | None: ...

    @abstractmethod
    def entries(self, folder: str, recursive: bool) -> list[Entry]:
        """What is in a folder; nothing if it does not exist."""

    @abstractmethod
    def open(self, path: str) -> Handle: ...

    @abstractmethod
    def write(self, path: str, content: IO[bytes]) -> None:
        """Writes a file durably, and any missing folders. A reader sees all of it or none."""

    @abstractmethod
    def make_folder(self, folder: str) -> None: ...

    @abstractmethod
    def move(self, source: str, target: str) -> None: ...

    def publish(self, staged: str, target: str) -> None:
        """Gives `target` a staged file's content in one step, which fails if that file has gone."""
        self.move(staged, target)

    @abstractmethod
    def delete(self, path: str) -> None:
        """Deletes a file or a folder. If it is not there, this may raise FileNotFoundError."""

    def __getstate__(self) -> dict[str, Any]:
        """All but the connection, since each process makes its own."""
        return {name: value for name, value in vars(self).items() if name != "_client"}


def partial_beside(path: str) -> str:
    """A hidden name under which to write a file before it takes its own.

    Each is new, because a dead writer's file stays leased to it for a while.
    """
    folder, _, name = path.rpartition("/")
    return f"{folder}/.{name}.{secrets.token_hex(4)}.partial"
