"""Cutting a folder of Parquet files into partitions of equal size."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Protocol, TypeVar

from cerebro.checks import listed
from cerebro.data.loading import hive
from cerebro.data.loading.reader import ArrowReader
from cerebro.data.prepare.versions import changed, read_ends, read_stored_version
from cerebro.errors import DamagedData, DataError
from cerebro.layout import FileVersion, Layout, Partition, Piece, Split
from cerebro.storage.checksums import checksum
from cerebro.storage.open_store import OpenStore
from cerebro.storage.volumes.local import broken_links

T = TypeVar("T")
R = TypeVar("R")

_UNFINISHED = ("._COPYING_", ".tmp", ".inprogress", ".partial", ".part", ".filepart", ".crdownload")
_FOLDERS = r"([^._/][^/]*/)*"
_IN_PROGRESS = re.compile(  # as Spark writes a folder, and as rsync copies a file
    rf"{_FOLDERS}(_temporary/.*|\.spark-staging-.*|\.[^/]+\.(parquet|csv|jsonl?)\.[A-Za-z0-9]{{6}})"
)
_STARTED = re.compile(rf"{_FOLDERS}_started_\d+")  # by Databricks


class Map(Protocol):
    """Applies a function that reads the store, wherever that is best done."""

    def __call__(self, function: Callable[[T], R], items: Sequence[T], /) -> list[R]: ...


def even_cuts(rows: int, parts: int) -> list[int]:
    """Boundaries of at most `parts` runs of rows, none empty, that differ by one row at most."""
    parts = min(parts, rows)
    size, longer = divmod(rows, parts)
    return [part * size + min(part, longer) for part in range(parts + 1)]


def balance(rows: dict[str, int], parts: int) -> tuple[Partition, ...]:
    """Partitions over files with these row counts, in the order given."""
    rows = {file: count for file, count in rows.items() if count}
    if len(rows) == parts and max(rows.values()) <= 1.05 * min(rows.values()) + 1:
        return tuple((Piece(file, 0, count),) for file, count in rows.items())
    spans = list(zip(rows, pairwise(accumulate(rows.values(), initial=0)), strict=True))
    return tuple(
        tuple(
            Piece(file, max(start, first) - first, min(stop, last) - first)
            for file, (first, last) in spans
            if first < stop and start < last
        )
        for start, stop in pairwise(even_cuts(sum(rows.values()), parts))
    )


def data_files(store: OpenStore, folder: str) -> list[str]:
    """The files under a folder that hold its table's rows, in name order."""
    return list(filter(is_data, store.files(folder)))


def is_data(file: str) -> bool:
    return not (hive.is_hidden(file) or is_unfinished(file) or is_stray(file))


def is_unfinished(file: str) -> bool:
    """Whether a file is named as Hadoop, Flume, browsers and FTP clients name one in progress."""
    return file.endswith(_UNFINISHED) and not hive.is_hidden(file)


def require_complete(
    store: OpenStore, folder: str, files: list[str], counts: Callable[[str], bool] = is_data
) -> None:
    """Refuses a folder that lacks some of its rows. `counts` says whether a file would hold any."""
    names = set(files)
    unfinished = [
        file
        for file in files
        if is_unfinished(file)
        or _IN_PROGRESS.fullmatch(file)
        or (_STARTED.fullmatch(file) and file.replace("_started_", "_committed_") not in names)
    ]
    if unfinished:
        raise DataError(
            f"{folder} is still being written or copied, or that broke off: it holds "
            f"{listed(unfinished, 3)}. Wait for its end, or remove what is unfinished."
        )
    if store.is_folder and (links := sorted(filter(counts, broken_links(folder)))):
        raise DataError(
            f"{folder} holds links to nothing: {listed(links, 3)}. Mount the disk that they lead "
            "to, or remove them."
        )


def is_stray(file: str) -> bool:
    """Whether this is a file that Windows, Excel or Hadoop's S3 clients leave in a folder."""
    name = file.rpartition("/")[2].lower()
    return (
        name in ("thumbs.db", "desktop.ini") or name.startswith("~$") or name.endswith("$folder$")
    )


def scan(store: OpenStore, folder: str, parts: int) -> Split:
    """The folder's files as a `Split` of at most `parts` partitions.

    It reads each file's footer, and its two ends for the digest, but not the rows between.
    """
    files, reader = data_files(store, folder), ArrowReader(store, folder, {}, versions={})

    def inspect(file: str) -> tuple[int, bytes, FileVersion]:
        entry, stored = store.entry(f"{folder}/{file}"), store.open(f"{folder}/{file}")
        rows, ends = reader.whole(file).stop, read_ends(stored.read, stored.size)
        version = FileVersion(stored.size, checksum(ends), None, entry.modified if entry else 0)
        return rows, hashlib.sha256(ends + repr(hive.keys_in(file)).encode()).digest(), version

    with ThreadPoolExecutor(16) as threads:
        found = dict(zip(files, threads.map(inspect, files), strict=True))
    rows = {file: count for file, (count, _, _) in found.items()}
    if not any(rows.values()):
        raise DataError(
            f"There are no rows of Parquet in {folder}. Write them with "
            "backend.prepare_data(store, data, validation), or call search.fit(data)."
        )
    digest = hashlib.sha256(b"".join(sample for _, sample, _ in found.values())).hexdigest()[:16]
    versions = {file: version for file, (_, _, version) in found.items()}
    partitions, keys = balance(rows, parts), hive.key_types(files)
    groups = {file: reader.row_groups(file) for file in files}
    return Split(store.relative(folder), digest, partitions, keys, versions, row_groups=groups)


def identified(store: OpenStore, split: Split, known: Mapping[str, FileVersion], run: Map) -> Split:
    """`split`, with every file's checksum. A file that is unchanged since `known` is not read."""
    folder, versions, unread = store.absolute(split.folder), dict(split.files or {}), []
    for file, now in versions.items():
        then = known.get(file)
        if then and (then.size, then.ends, then.modified) == (now.size, now.ends, now.modified):
            versions[file] = then
        else:
            unread.append(file)
    paths = [f"{folder}/{file}" for file in unread]
    read = run(partial(read_stored_version, store), paths) if paths else []
    for file, path, version in zip(unread, paths, read, strict=True):
        if replace(version, checksum=None) != versions[file]:
            raise changed(path)
        versions[file] = version
    return replace(split, files=versions)


def require_unchanged(store: OpenStore, layout: Layout, run: Map, by_times: bool = True) -> Layout:
    """Refuses files that have changed, and returns `layout` with the times that they have now.

    With `by_times`, a file whose size, ends and time are the same is not read whole.
    """
    if layout.indexing:
        return layout

    def check(split: Split) -> Split:
        folder, then = store.absolute(split.folder), split.files or {}
        needed = {*then, *(piece.file for pieces in split.partitions for piece in pieces)}
        for file in sorted(needed.difference(data_files(store, folder))):
            raise _no_longer(folder, f"{folder}/{file} is missing")
        now = identified(store, scan(store, folder, 1), then if by_times else {}, run)
        for file in (file for file in then if then[file] != (now.files or {})[file]):
            raise _no_longer(folder, f"{folder}/{file} is damaged, or has been replaced")
        if now.digest != split.digest:
            raise _no_longer(folder, "some have been added, replaced or damaged")
        return replace(split, files=now.files, row_groups=now.row_groups)

    return replace(layout, train=check(layout.train), val=check(layout.val))


def _no_longer(folder: str, how: str) -> DamagedData:
    return DamagedData(
        f"The files in {folder} are no longer those that this search trained on: {how}.",
        "Put those back, prepare the same rows again, or start a search under another name.",
    )


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """A `Map` on this machine."""
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(function, items))
