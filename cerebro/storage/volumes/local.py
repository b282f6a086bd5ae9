"""A local or mounted file system."""

import errno
import fcntl
import os
import shutil
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from pyarrow import fs

from cerebro.storage.retry import with_retries
from cerebro.storage.volumes import direct, mounts
from cerebro.storage.volumes.base import CHUNK, Entry, Handle, Volume
from cerebro.storage.volumes.pieces import Pieces

_lock_files: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
_forking = threading.RLock()  # so that no fork comes between opening a lock's file and listing it


class NoLocks(Exception):
    """The file system has no `flock`."""


class LocalVolume(Volume):
    """The `Volume` for folders. Unlike the others, it can append and lock, on most mounts."""

    def entry(self, path: str) -> Entry | None:
        return make_entry(fs.LocalFileSystem().get_file_info(path), path)

    def entries(self, folder: str, recursive: bool) -> list[Entry]:
        return list_entries(fs.LocalFileSystem(), folder, recursive)

    def open(self, path: str) -> Handle:
        return _Handle(Path(path))

    def write(self, path: str, content: IO[bytes]) -> None:
        target = Path(path)
        partial = target.with_name(f".{target.name}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if _is_in_bucket(path):
                mounts.write(target, partial, content)
            else:
                _write_to_disk(target, partial, content)
        finally:
            partial.unlink(missing_ok=True)

    def append(self, path: str, size: int, content: bytes) -> None:
        """Make `content` durable after the first `size` bytes of an existing file."""
        with Path(path).open("r+b") as file:
            file.seek(size)
            file.write(content)
            file.truncate()
            _sync_file(file)

    def make_folder(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)

    def move(self, source: str, target: str) -> None:
        if _is_in_bucket(target):
            mounts.move(Path(source), Path(target))
        else:
            shutil.move(source, target)
            _sync_folder(Path(target).parent)

    def delete(self, path: str) -> None:
        if not Path(path).is_dir():
            Path(path).unlink()
        elif _is_in_bucket(path):
            mounts.delete_folder(Path(path))
        else:
            shutil.rmtree(path)

    @contextmanager
    def lock(self, path: str, wait: bool) -> Iterator[str | None]:
        """Locks a file with `flock`. Yields None, or else who has it.

        The system releases it when its process dies, so nobody waits for a dead holder. Raises
        `NoLocks` where there is no `flock`, as on Lustre or NFS that is mounted without.
        """

        def open_file() -> IO[bytes]:
            self.make_folder(str(Path(path).parent))
            return _open_lock_file(path, "r+b", os.O_RDWR | os.O_CREAT)

        with with_retries(f"open {path}", open_file) as file:
            holder = None
            try:
                with _unsupported_as_no_locks():
                    _take(file, wait)
            except BlockingIOError:
                holder = Path(path).read_text() or "another process"
            else:
                if not os.fstat(file.fileno()).st_nlink:  # its last holder has deleted it
                    with self.lock(path, wait) as holder:
                        yield holder
                    return
                with suppress(OSError):  # the name is a courtesy, and the disk may be full
                    file.truncate(0)
                    file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
            try:
                yield holder
            finally:
                with suppress(OSError, ValueError):  # in a fork, it is closed
                    fcntl.flock(file, fcntl.LOCK_UN)  # also for a fork that Python did not make

    def is_locked(self, path: str) -> bool:
        try:
            with _unsupported_as_no_locks(), _open_lock_file(path, "rb", os.O_RDONLY) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


class _Handle:
    """A file that is opened for each read, since a partition may have thousands of files."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def size(self) -> int:
        return self._path.stat().st_size

    def read_at(self, length: int, offset: int, /) -> bytes:
        try:
            with self._path.open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except PermissionError as error:
            if error.errno == errno.EPERM and _is_in_bucket(str(self._path)):
                raise OSError(f"{error}; it may still be being written") from error  # so, retried
            raise


def make_entry(info: Any, name: str) -> Entry | None:
    if info.type == fs.FileType.NotFound:
        return None
    return Entry(name, info.is_file, (info.mtime_ns or 0) / 1e9, info.size or 0)


def list_entries(filesystem: Any, folder: str, recursive: bool) -> list[Entry]:
    selector = fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
    start = len(folder.rstrip("/")) + 1
    found = (make_entry(info, info.path[start:]) for info in filesystem.get_file_info(selector))
    return [entry for entry in found if entry]


def broken_links(folder: str) -> Iterator[str]:
    """The symbolic links under a folder that lead to nothing. Arrow's listings pass over them."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from (f"{entry.name}/{link}" for link in broken_links(entry.path))
            elif entry.is_symlink() and not entry.is_file():
                yield entry.name


def _is_in_bucket(path: str) -> bool:
    return mounts.is_bucket(path.rpartition("/")[0])


def _write_to_disk(target: Path, partial: Path, content: IO[bytes]) -> None:
    with partial.open("wb") as file:
        if isinstance(content, Pieces):
            direct.write(file.fileno(), content)
        else:
            shutil.copyfileobj(content, file, CHUNK)
        _sync_file(file)
    partial.replace(target)
    _sync_folder(target.parent)


@contextmanager
def _unsupported_as_no_locks() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in mounts.UNSUPPORTED:
            raise NoLocks from error
        raise


def _open_lock_file(path: str, mode: str, flags: int) -> IO[bytes]:
    """Open a file for `flock`, which no fork of this process keeps open."""
    with _forking, _unsupported_as_no_locks():
        file = os.fdopen(os.open(path, flags, 0o666), mode, buffering=0)
        _lock_files.add(file)
    return file


def _close_lock_files() -> None:
    """Close a new fork's copies, each of which would hold its lock after the parent had died."""
    for file in list(_lock_files):
        file.close()
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_close_lock_files
)


def _take(file: IO[bytes], wait: bool) -> None:
    mode = fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)
    try:
        fcntl.flock(file, mode)
    except BlockingIOError:  # `is_locked` holds it for an instant
        time.sleep(0.05)
        fcntl.flock(file, mode)


def _sync_file(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some mounted file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
