"""A store's folders, and the few file operations that the other rooms use."""

import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pyarrow import fs

from cerebro.errors import ConfigError
from cerebro.storage.retry import with_retries

PathLike = str | os.PathLike[str]


class LocalStore:
    """A store in a folder. On a cluster, every machine must see it at the same path.

    Args:
        prefix_path: The store's folder, made when first needed.
        train_path: Prepared training data; `<prefix_path>/train_data` by default.
        val_path: Prepared validation data; `<prefix_path>/val_data` by default.
        runs_path: One folder for each search; `<prefix_path>/runs` by default.
        temp_dir: Where models are staged while they are saved; the system's by default.

    >>> store = LocalStore("experiments")
    """

    def __init__(
        self,
        prefix_path: PathLike,
        train_path: PathLike | None = None,
        val_path: PathLike | None = None,
        runs_path: PathLike | None = None,
        temp_dir: PathLike | None = None,
    ) -> None:
        root = self.prefix_path = _folder("prefix_path", prefix_path)
        self.train_path = _folder("train_path", train_path or f"{root}/train_data")
        self.val_path = _folder("val_path", val_path or f"{root}/val_data")
        self.runs_path = _folder("runs_path", runs_path or f"{root}/runs")
        self.temp_dir = None if temp_dir is None else _folder("temp_dir", temp_dir)
        train, val = Path(self.train_path), Path(self.val_path)
        if train.is_relative_to(val) or val.is_relative_to(train):
            raise ConfigError(
                f"train_path ({train}) and val_path ({val}) overlap. Give two separate folders."
            )

    def __repr__(self) -> str:
        return f"LocalStore({self.prefix_path!r})"

    @property
    def filesystem(self) -> Any:
        return fs.LocalFileSystem()

    def uri(self, path: str) -> str:
        """`path` as Spark names it. Hadoop does not decode percent escapes, so none are made."""
        return f"file://{path}"

    def relative(self, path: str) -> str:
        """A name for `path` that survives a move of the store, if it lies in the store."""
        return path.removeprefix(f"{self.prefix_path}/")

    def absolute(self, path: str) -> str:
        return str(Path(self.prefix_path, path))

    def exists(self, path: str) -> bool:
        info = with_retries(f"look for {path}", lambda: self.filesystem.get_file_info(path))
        return bool(info.type != fs.FileType.NotFound)

    def files(self, folder: str) -> list[str]:
        """The files under `folder`, relative to it, in name order."""
        return [i.path[len(folder) + 1 :] for i in self._list(folder, True) if i.is_file]

    def folders(self, folder: str) -> list[str]:
        return [info.base_name for info in self._list(folder, False) if not info.is_file]

    def read(self, path: str) -> bytes:
        return with_retries(f"read {path}", Path(path).read_bytes)

    def write(self, path: str, content: bytes) -> None:
        """Make `content` durable at `path`. A reader sees all of it or none."""

        def attempt() -> None:
            target = Path(path)
            partial = target.with_name(f".{target.name}.partial")
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                _write_at(partial, 0, content)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
            _sync(target.parent)

        with_retries(f"write {path}", attempt)

    def append(self, path: str, size: int, content: bytes) -> None:
        """Make `content` durable after the first `size` bytes of an existing file."""
        with_retries(f"append to {path}", lambda: _write_at(Path(path), size, content))

    def make_folder(self, folder: str) -> None:
        with_retries(f"make {folder}", lambda: self.filesystem.create_dir(folder))

    def move(self, source: str, target: str) -> None:
        with_retries(f"move {source}", lambda: self.filesystem.move(source, target))

    def delete(self, path: str) -> None:
        """Delete a file or a whole folder, if it is there."""

        def attempt() -> None:
            with suppress(FileNotFoundError):
                if Path(path).is_dir():
                    self.filesystem.delete_dir(path)
                else:
                    self.filesystem.delete_file(path)

        with_retries(f"delete {path}", attempt)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder on this machine that is deleted afterwards."""
        if self.temp_dir:
            self.make_folder(self.temp_dir)
        with tempfile.TemporaryDirectory(prefix="cerebro-", dir=self.temp_dir) as folder:
            yield Path(folder)

    @contextmanager
    def lock(self, path: str, wait: bool = False) -> Iterator[str | None]:
        """Hold `path` and yield None, or yield who holds it.

        The system releases the lock when its process dies, so nobody waits for a dead holder.
        """
        self.make_folder(str(Path(path).parent))
        with with_retries(f"open {path}", lambda: Path(path).open("ab+", buffering=0)) as file:
            holder = None
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                holder = Path(path).read_text() or "another process"
            else:
                with suppress(OSError):  # the name is a courtesy, and the disk may be full
                    file.truncate(0)
                    file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield holder

    def _list(self, folder: str, recursive: bool) -> list[Any]:
        selector = fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
        infos = with_retries(f"list {folder}", lambda: self.filesystem.get_file_info(selector))
        return sorted(infos, key=lambda info: info.path)


def as_store(store: Any) -> LocalStore:
    if isinstance(store, LocalStore):
        return store
    if isinstance(store, str | os.PathLike):
        return LocalStore(store)
    raise ConfigError(f'store must be a store, such as LocalStore("experiments"); got {store!r}.')


def _folder(name: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"{name} must be the path of a folder; got {path!r}.")
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        raise ConfigError(f"LocalStore's {name} must be a local or mounted folder; got {text!r}.")
    folder = Path(text).expanduser().resolve()
    blocker = next((part for part in (folder, *folder.parents) if part.is_file()), None)
    if blocker:
        raise ConfigError(f"{name} must be a folder, but {blocker} is a file. Give another path.")
    return str(folder)


def _write_at(path: Path, offset: int, content: bytes) -> None:
    with path.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(content)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some mounted file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
