"""S3, Google Cloud Storage and Azure, through Arrow's file systems."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import IO, Any, cast

import pyarrow as pa
from pyarrow import fs

from cerebro.errors import ConfigError
from cerebro.storage.volumes.base import CHUNK, Entry, Handle, Volume, partial_beside
from cerebro.storage.volumes.local import list_entries, make_entry

_CLASSES = {"s3": "S3FileSystem", "gs": "GcsFileSystem", "abfs": "AzureFileSystem"}
LARGEST_COPY = 5 * 10**9  # that S3 makes in one request


class CloudVolume(Volume):
    """The `Volume` for s3://, gs:// and abfs://."""

    def __init__(self, kind: str, example: str, options: dict[str, Any]) -> None:
        """`example` is any path on it."""
        self._kind = kind
        self._bucket = _name_bucket(example)
        account = example.split("/")[2].partition("@")[2]
        self._options = dict(options)
        self._clients: dict[str, Any] = {}
        if account:
            self._options.setdefault("account_name", account.partition(".")[0])
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        if kind == "s3" and endpoint:  # read here, because executors have another environment
            self._options.setdefault("endpoint_override", endpoint)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_clients": {}}

    def entry(self, path: str) -> Entry | None:
        return make_entry(self._connect(path).get_file_info(_key(path)), path)

    def entries(self, folder: str, recursive: bool) -> list[Entry]:
        if self._kind == "gs" and not recursive:  # Arrow would leave out the folders
            return _list_top_level(self.entries(folder, recursive=True))
        return list_entries(self._connect(folder), _key(folder), recursive)

    def open(self, path: str) -> Handle:
        file = self._connect(path).open_input_file(_key(path))
        if file.closed:  # on Google Cloud, Arrow found the object, and then failed to read it
            raise OSError(f"{path} did not open") if self.entry(path) else FileNotFoundError(path)
        return cast(Handle, file)

    def write(self, path: str, content: IO[bytes]) -> None:
        if self._kind == "abfs":  # a blob can be seen, empty, from the moment that it is opened
            partial = partial_beside(path)
            self._upload(partial, content)
            self.move(partial, path)
        else:
            self._upload(path, content)

    def make_folder(self, folder: str) -> None:
        """A folder comes with its first file. Arrow would also make a misspelt container."""

    def move(self, source: str, target: str) -> None:
        if self._kind == "s3" and self.open(source).size() > LARGEST_COPY:
            with self._connect(source).open_input_stream(_key(source), compression=None) as content:
                self._upload(target, content)
        else:
            self._connect(target).copy_file(_key(source), _key(target))
        self._connect(source).delete_file(_key(source))

    def publish(self, staged: str, target: str) -> None:
        """Copy with one request, where a move takes five. The staged file stays."""
        self._connect(target).copy_file(_key(staged), _key(target))

    def delete(self, path: str) -> None:
        if entry := self.entry(path):
            client = self._connect(path)
            (client.delete_file if entry.is_file else client.delete_dir)(_key(path))

    def _upload(self, path: str, content: IO[bytes]) -> None:
        """Uploads a file, in a thread that no signal can interrupt.

        Arrow cannot abort an upload: an exception closes it, and stores the part that was sent.
        Signals raise only in the main thread, so that hands the upload to another, and lets it end.
        """

        def upload() -> None:
            with self._connect(path).open_output_stream(_key(path), compression=None) as stream:
                shutil.copyfileobj(content, stream, CHUNK)

        if threading.current_thread() is not threading.main_thread():
            return upload()
        with ThreadPoolExecutor(1, "cerebro-upload") as thread:
            return thread.submit(upload).result()

    def find_region(self, path: str) -> str | None:
        """Asks S3 where a path's bucket is, unless the options or the environment say."""
        if self._kind != "s3" or "endpoint_override" in self._options:
            return None
        bucket = _name_bucket(path)
        if "region" not in self._options and "AWS_REGION" not in os.environ:
            return str(fs.resolve_s3_region(bucket))
        if bucket != self._bucket:
            with suppress(OSError):  # GovCloud and private networks do not answer
                return str(fs.resolve_s3_region(bucket))
        return None

    def _connect(self, path: str) -> Any:
        """Gives the client for a path's bucket, since one of S3's serves a single region."""
        bucket = _name_bucket(path)
        if bucket not in self._clients:
            self._clients[bucket] = self._make_client(path)
        return self._clients[bucket]

    def _make_client(self, path: str) -> Any:
        options, name = dict(self._options), _CLASSES[self._kind]
        if self._kind == "abfs" and int(pa.__version__.partition(".")[0]) < 19:
            raise ConfigError(
                f"Azure needs pyarrow 19 or later; {pa.__version__} copies no file over 256 MiB."
            )
        if self._kind == "gs":  # or each of our own tries could last a quarter of an hour
            options.setdefault("retry_time_limit", timedelta(seconds=30))
        if region := self.find_region(path):
            options["region"] = region
        try:
            return getattr(fs, name)(**options)
        except (AttributeError, ImportError):
            raise ConfigError(f"This pyarrow has no {name}. Install a later one.") from None
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"The store's options ({', '.join(sorted(self._options))}) do not suit "
                f"pyarrow.fs.{name}: {error}"
            ) from None


def _list_top_level(entries: list[Entry]) -> list[Entry]:
    """What is directly in a folder, given all that is under it."""
    folders = {entry.name.partition("/")[0] for entry in entries if "/" in entry.name}
    direct = [entry for entry in entries if "/" not in entry.name and entry.name not in folders]
    return direct + [Entry(name, False, 0, 0) for name in folders]


def _name_bucket(path: str) -> str:
    return _key(path).partition("/")[0]


def _key(path: str) -> str:
    """The bucket or container, then the path inside it."""
    authority, slash, rest = path.partition("://")[2].partition("/")
    return authority.partition("@")[0] + slash + rest
