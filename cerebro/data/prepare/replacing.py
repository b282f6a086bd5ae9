"""Comparing prepared files by their rows, and moving a search to those of a changed table."""

import hashlib
import posixpath
from dataclasses import replace
from functools import partial

from cerebro.data.loading.reader import ArrowReader
from cerebro.data.prepare.partitions import Map
from cerebro.data.sources.hashing import column_hashes
from cerebro.data.splitting.rules import File
from cerebro.errors import DataError
from cerebro.layout import Layout, Split, column_names
from cerebro.storage.open_store import OpenStore


def row_groups(layout: Layout) -> dict[str, tuple[int, ...]]:
    """The rows in each group of each file, by its path in the folder that holds both splits.

    An epoch's order and a trial's `row_set` go by them, so the new files must have the same.
    """
    return {
        f"{split.folder}/{file}".removeprefix(f"{_root(layout)}/"): sizes
        for split in (layout.train, layout.val)
        for file, sizes in (split.row_groups or {}).items()
    }


def move(store: OpenStore, layout: Layout, train: Split, val: Split) -> Layout:
    """The layout with the same partitions in these files. It withholds all that no trial used."""
    used = [*column_names(layout.features, layout.labels), *layout.other_columns]
    schemas = (ArrowReader.of(store, s).schema(s.partitions[0][0].file) for s in (train, val))
    present = column_names(*(tuple(schema.names) for schema in schemas))
    return replace(
        layout.keeping(used),
        train=replace(train, partitions=layout.train.partitions),
        val=replace(val, partitions=layout.val.partitions),
        withheld=tuple(name for name in present if name not in used),
    )


def changed_columns(store: OpenStore, old: Layout, new: Layout, run: Map) -> list[str]:
    """The columns in use that do not have the same values in the same places.

    The table's digest vouches for the search's own, so files are read only if trials used others.
    """
    names, files = [*new.columns], list(row_groups(old))
    if row_groups(old) != row_groups(new):
        return names
    if not old.other_columns:
        return []
    paths = [store.absolute(f"{_root(each)}/{file}") for each in (old, new) for file in files]
    digests = run(partial(_digest_columns, names), [File(store, path) for path in paths])
    pairs = list(zip(digests[: len(files)], digests[len(files) :], strict=True))
    return [name for name in names if any(then[name] != now[name] for then, now in pairs)]


def hold_same_rows(store: OpenStore, old: str, new: str) -> bool:
    """Whether two files have the same columns, with the same values in the same places."""
    then, now = File(store, old), File(store, new)
    try:
        if (then.rows, then.schema()) != (now.rows, now.schema()):
            return False
        if _hash_first_row(then) != _hash_first_row(now):  # spares reading most changed tables
            return False
        names = now.schema().names
        return _digest_columns(names, then) == _digest_columns(names, now)
    except DataError:
        return False


def _hash_first_row(file: File) -> list[bytes]:
    return [column_hashes(column[:1]).tobytes() for column in next(file.tables()).columns]


def _root(layout: Layout) -> str:
    return posixpath.dirname(layout.val.folder)


def _digest_columns(names: list[str], file: File) -> dict[str, bytes]:
    digests = {name: hashlib.sha256() for name in names}
    for table in file.tables(names):
        for name, digest in digests.items():
            digest.update(column_hashes(table[name]).tobytes())
    return {name: digest.digest() for name, digest in digests.items()}
