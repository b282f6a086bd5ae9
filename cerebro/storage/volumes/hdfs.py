"""HDFS, through hdfs-native, which needs no JVM and none of Hadoop's libraries."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from typing import IO, Any

from cerebro.errors import ConfigError
from cerebro.storage.volumes.base import CHUNK, Entry, Handle, Volume, partial_beside

_users: dict[str, str] = {}


class HDFSVolume(Volume):
    """The `Volume` for hdfs://."""

    def __init__(
        self,
        example: str,
        user: str | None = None,
        kerb_ticket: str | None = None,
        extra_conf: Mapping[str, Any] | None = None,
    ) -> None:
        """`example` is any path on it."""
        if find_spec("hdfs_native") is None:
            raise ConfigError('HDFS needs an extra: pip install "cerebro-hopper[hdfs]"')
        self._name_node = example.split("/")[2]
        self._user = user
        self._ticket = kerb_ticket
        self._conf = {key: str(value) for key, value in (extra_conf or {}).items()}

    def entry(self, path: str) -> Entry | None:
        with suppress(FileNotFoundError), _as_os_errors():
            return _entry(self._client.get_file_info(_inner(path)), path)
        return None

    def entries(self, folder: str, recursive: bool) -> list[Entry]:
        start = len(_inner(folder).rstrip("/")) + 1
        while self.entry(folder):
            with suppress(FileNotFoundError), _as_os_errors():  # a folder inside it has just gone
                found = self._client.list_status(_inner(folder), recursive)
                return [_entry(status, status.path[start:]) for status in found]
        return []

    def open(self, path: str) -> Handle:
        with _as_os_errors():
            return _HDFSHandle(self._client.read(_inner(path)))

    def write(self, path: str, content: IO[bytes]) -> None:
        from hdfs_native import WriteOptions

        partial = partial_beside(path)
        with _as_os_errors():
            with self._client.create(_inner(partial), WriteOptions(create_parent=True)) as file:
                shutil.copyfileobj(content, file, CHUNK)
            self.move(partial, path)

    def make_folder(self, folder: str) -> None:
        with _as_os_errors():
            self._client.mkdirs(_inner(folder), create_parent=True)

    def move(self, source: str, target: str) -> None:
        with _as_os_errors():
            self._client.rename(_inner(source), _inner(target), overwrite=True)

    def delete(self, path: str) -> None:
        with _as_os_errors():
            self._client.delete(_inner(path), recursive=True)

    @cached_property
    def _client(self) -> Any:
        from hdfs_native import Client

        url = f"hdfs://{self._name_node}" if self._name_node else None
        if self._user:  # the client has no other way to be told, and asks whenever it reconnects
            if _users.setdefault("user", self._user) != self._user:
                raise ConfigError(
                    f'This process reaches HDFS as "{_users["user"]}", so it cannot also as '
                    f'"{self._user}". Give its stores one user.'
                )
            os.putenv("HADOOP_USER_NAME", self._user)
        try:
            return Client(url, self._conf, kerberos_cache=self._ticket)
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"There is no name node for {url or 'hdfs://'}: {error}. Give it in the path, as "
                'in "hdfs://master:9000/data", or set HADOOP_CONF_DIR.'
            ) from None


class _HDFSHandle:
    """An open HDFS file."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def size(self) -> int:
        return int(self._reader.size)

    def read_at(self, length: int, offset: int, /) -> bytes:
        length = min(length, self.size() - offset)
        with _as_os_errors():
            return bytes(self._reader.read_range(offset, length)) if length > 0 else b""


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = str(error).partition("\n")[0]  # the rest is the name node's stack
        if "FileNotFoundException" in text:
            raise FileNotFoundError(text) from None
        raise (PermissionError if "AccessControlException" in text else OSError)(text) from None


def _inner(path: str) -> str:
    return "/" + path.partition("://")[2].partition("/")[2]


def _entry(status: Any, name: str) -> Entry:
    return Entry(name, not status.isdir, status.modification_time / 1000, status.length)
