"""A store's folders, and the few file operations that the other packages use."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from cerebro.checks import listed
from cerebro.errors import ConfigError
from cerebro.storage.addresses import Address, parse
from cerebro.storage.files import StoredFile
from cerebro.storage.lease import Lease
from cerebro.storage.retry import with_retries
from cerebro.storage.volumes import mounts
from cerebro.storage.volumes.base import Entry, Volume
from cerebro.storage.volumes.cloud import CloudVolume
from cerebro.storage.volumes.hdfs import HDFSVolume
from cerebro.storage.volumes.local import LocalVolume, NoLocks

PathLike = str | os.PathLike[str]


class OpenStore:
    """A store's paths and file operations.

    `Store` has the arguments. Every operation is retried, and takes a whole path.
    """

    def __init__(
        self,
        uri: PathLike,
        train_path: PathLike | None = None,
        val_path: PathLike | None = None,
        runs_path: PathLike | None = None,
        temp_dir: PathLike | None = None,
        **options: Any,
    ) -> None:
        self._address = parse("The store's path", uri)
        self._options = self._address.options | options
        self._leases: dict[Lease, str] = {}
        self.volume = _make_volume(self._address, self._options)
        root = self.prefix_path = self._check_folder("The store's path", self._address.path)
        self.train_path = self._check_folder("train_path", train_path or f"{root}/train_data")
        self.val_path = self._check_folder("val_path", val_path or f"{root}/val_data")
        self.runs_path = self._check_folder("runs_path", runs_path or f"{root}/runs")
        self.temp_dir = None if temp_dir is None else local_folder("temp_dir", temp_dir)
        train, val = f"{self.train_path}/", f"{self.val_path}/"
        if train.startswith(val) or val.startswith(train):
            raise ConfigError(
                f"train_path ({train}) and val_path ({val}) overlap. Give two separate folders."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.prefix_path!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_leases": {}}

    @property
    def is_folder(self) -> bool:
        """Whether its paths are the operating system's, and not URIs."""
        return self._address.kind == "file"

    @property
    def is_local(self) -> bool:
        """Whether it is on a real file system. A bucket is remote, even if it is mounted."""
        folders = self.prefix_path, self.train_path, self.val_path, self.runs_path
        return self.is_folder and not any(map(mounts.is_bucket, folders))

    def can_append(self, folder: str) -> bool:
        """Whether `append` works on the files in a folder. It tries that, so ask seldom."""
        if not self.is_local or self._find_leases(folder):  # `commit` takes only whole files
            return False
        return not mounts.refuses_appends(Path(folder))

    def reach(self, path: PathLike) -> tuple["OpenStore", str]:
        """A store through which to read a user's path, and the path as that store names it."""
        address = parse("The data's path", path)
        same = address.volume == self._address.volume
        if same and not address.options:
            return self, address.path
        options = (self._options if same else {}) | address.options
        root = "/" if address.kind == "file" else address.path
        return OpenStore(root, temp_dir=self.temp_dir, **options), address.path

    def nest(self, folder: str) -> "OpenStore":
        """A store of its own, in one of this one's folders."""
        return OpenStore(self.absolute(folder), temp_dir=self.temp_dir, **self._options)

    def find_options(self, path: str) -> dict[str, Any]:
        """What it reaches a path with, credentials included, for a library that reads alone."""
        region = self.volume.find_region(path) if isinstance(self.volume, CloudVolume) else None
        return self._options | ({"region": region} if region else {})

    def relative(self, path: str) -> str:
        """A name for `path` that survives a move of the store, if it lies in the store."""
        return path.removeprefix(f"{self.prefix_path}/")

    def absolute(self, path: str) -> str:
        return path if path.startswith("/") or "://" in path else f"{self.prefix_path}/{path}"

    def entry(self, path: str) -> Entry | None:
        return with_retries(f"look for {path}", lambda: self.volume.entry(path))

    def exists(self, path: str) -> bool:
        return self.entry(path) is not None

    def entries(self, folder: str, recursive: bool = False) -> list[Entry]:
        found = with_retries(f"list {folder}", lambda: self.volume.entries(folder, recursive))
        return sorted(found, key=lambda entry: entry.name)

    def files(self, folder: str) -> list[str]:
        """The files under `folder`, relative to it, in name order."""
        return [entry.name for entry in self.entries(folder, True) if entry.is_file]

    def folders(self, folder: str) -> list[str]:
        return [entry.name for entry in self.entries(folder) if not entry.is_file]

    def open(self, path: str) -> StoredFile:
        return StoredFile(self.volume, path)

    def read(self, path: str, start: int = 0) -> bytes:
        return with_retries(f"read {path}", lambda: self._read_rest(path, start), path)

    def read_if_present(self, path: str) -> bytes | None:
        def attempt() -> bytes | None:
            with suppress(FileNotFoundError):
                return self._read_rest(path)
            return None

        return with_retries(f"read {path}", attempt)

    def write(self, path: str, content: bytes | IO[bytes]) -> None:
        """Make `content` durable at `path`. A reader sees all of it or none."""
        file = io.BytesIO(content) if isinstance(content, bytes) else content

        def attempt() -> None:
            self._check_leases(path)
            file.seek(0)
            self.volume.write(path, file)

        with_retries(f"write {path}", attempt)

    def commit(self, path: str, content: bytes) -> None:
        """Write a file that must not land once another process has taken over its folder's lease.

        No check before a write can ensure that, since the writer may stall between the two. So the
        content is staged in the lease, and whoever takes the lease over deletes it there.
        """
        leases = self._find_leases(path)
        folder, _, name = path.rpartition("/")

        def attempt() -> None:
            staged = leases[0].stage(name, content)
            self.volume.make_folder(folder)
            self.volume.publish(staged, path)

        if leases:
            with_retries(f"write {path}", attempt)
        else:
            self.write(path, content)

    def append(self, path: str, size: int, content: bytes) -> None:
        """Make `content` durable after the first `size` bytes of a file, where that can be."""
        volume = self.volume
        assert isinstance(volume, LocalVolume)
        if size:
            with_retries(f"append to {path}", lambda: volume.append(path, size, content), path)
        else:
            self.write(path, content)

    def make_folder(self, folder: str) -> None:
        with_retries(f"make {folder}", lambda: self.volume.make_folder(folder))

    def move(self, source: str, target: str) -> None:
        def attempt() -> None:
            try:
                self.volume.move(source, target)
            except FileNotFoundError:  # an earlier try may have done it, and lost the reply
                if self.volume.entry(target) is None:
                    raise

        with_retries(f"move {source}", attempt, source)

    def delete(self, path: str) -> None:
        """Delete a file or a whole folder, if it is there."""

        def attempt() -> None:
            self._check_leases(path)
            with suppress(FileNotFoundError):
                self.volume.delete(path)

        with_retries(f"delete {path}", attempt)

    def prune(self, folder: str) -> None:
        """Delete the folders that hold no file, from this one down."""
        entries = self.entries(folder, recursive=True)
        files = [entry.name for entry in entries if entry.is_file]
        full = {str(parent) for file in files for parent in PurePosixPath(file).parents}
        if self.is_folder:  # where the system itself refuses one that has just gained a file
            empty = [e.name for e in reversed(entries) if not e.is_file and e.name not in full]
            for name in [*empty, ""]:
                with suppress(OSError):
                    Path(folder, name).rmdir()
        elif not files:
            self.delete(folder)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder on this machine that is deleted afterwards."""
        with tempfile.TemporaryDirectory(prefix="cerebro-", dir=self.temp_folder()) as folder:
            yield Path(folder)

    def scratch_file(self) -> IO[bytes]:
        """A file on this machine that has no name, so that not even a kill leaves it behind."""
        return tempfile.TemporaryFile(dir=self.temp_folder())

    @contextmanager
    def lock(self, path: str, wait: bool = False) -> Iterator[str | None]:
        """Locks `path`, and with it the folder that it is in. Yields None, or else who has it."""
        with ExitStack() as stack:
            try:
                holder = stack.enter_context(self._require_flock(path).lock(path, wait))
            except NoLocks:
                holder = stack.enter_context(self._hold_lease(self._find_lease_folder(path), wait))
            yield holder

    def delete_lock(self, path: str) -> None:
        """Delete the file of a lock that this process holds. A lease deletes its own."""
        entry = self.entry(path)
        if entry and entry.is_file:
            self.delete(path)

    def is_locked(self, path: str) -> bool:
        """Whether anyone has the lock.

        It writes nothing, so it needs no right to, and keeps no claimant out.
        """
        with suppress(NoLocks):
            return self._require_flock(path).is_locked(path)
        return Lease(self, self._find_lease_folder(path)).is_locked()

    def find_lock_time(self, path: str) -> float:
        """When a lock was last taken, by the store's clock."""
        entry = self.entry(path)
        times = [entry.modified] if entry and entry.is_file else []
        if not times or self.is_folder:
            claims = self.entries(self._find_lease_folder(path))
            times += [claim.modified for claim in claims if claim.name.endswith(".json")]
        return max(times, default=0)

    def _require_flock(self, path: str) -> LocalVolume:
        """The volume, if `flock` is the way to lock this path.

        A folder there is a lease's, in a store that has been copied from a bucket.
        """
        if (
            not isinstance(self.volume, LocalVolume)
            or mounts.is_bucket(path)
            or Path(path).is_dir()
        ):
            raise NoLocks
        return self.volume

    def _find_lease_folder(self, path: str) -> str:
        """`path`, unless that is a file that was made for `flock`."""
        return f"{path}.lease" if self.is_folder and Path(path).is_file() else path

    @contextmanager
    def _hold_lease(self, folder: str, wait: bool) -> Iterator[str | None]:
        lease = Lease(self, folder)
        try:
            holder = lease.acquire(wait)
            if holder is None:
                self._leases[lease] = folder
            yield holder
        finally:
            self._leases.pop(lease, None)
            lease.release()

    def _check_leases(self, path: str) -> None:
        for lease in self._find_leases(path):
            lease.check()

    def _find_leases(self, path: str) -> list[Lease]:
        """The leases that this store holds on folders which `path` is in."""
        return [
            lease
            for lease, own in list(self._leases.items())
            if path.startswith(own.rpartition("/")[0] + "/") and not path.startswith(f"{own}/")
        ]

    def _read_rest(self, path: str, start: int = 0) -> bytes:
        handle = self.volume.open(path)
        left = handle.size() - start
        return handle.read_at(left, start) if left > 0 else b""

    def temp_folder(self) -> str | None:
        if self.temp_dir:
            Path(self.temp_dir).mkdir(parents=True, exist_ok=True)
        return self.temp_dir

    def _check_folder(self, name: str, path: PathLike) -> str:
        if self.is_folder:
            return local_folder(name, path)
        if isinstance(path, str) and path.startswith("/") and self._address.kind == "hdfs":
            path = self._address.volume + path
        address = parse(name, path)
        if address.volume != self._address.volume or address.options:
            raise ConfigError(
                f"{name} must be a plain URI on the same file system as {self._address.path}; got "
                f"{address.path}."
            )
        return address.path


def _make_volume(address: Address, options: dict[str, Any]) -> Volume:
    if address.kind not in ("file", "hdfs"):
        return CloudVolume(address.kind, address.path, options)
    known = ("user", "kerb_ticket", "extra_conf") if address.kind == "hdfs" else ()
    if unknown := sorted(options.keys() - set(known)):
        raise ConfigError(
            f"A store at {address.path} has no option {listed(unknown)}. It has {listed(known)}."
        )
    return HDFSVolume(address.path, **options) if address.kind == "hdfs" else LocalVolume()


def local_folder(name: str, path: Any) -> str:
    address = parse(name, path)
    if address.kind != "file":
        raise ConfigError(
            f"{name} must be a local or mounted folder; got {address.path}. For a store there, "
            "give its URI to Store."
        )
    folder = Path(address.path)
    blocker = next((part for part in (folder, *folder.parents) if part.is_file()), None)
    if blocker:
        raise ConfigError(f"{name} must be a folder, but {blocker} is a file. Give another path.")
    return address.path
