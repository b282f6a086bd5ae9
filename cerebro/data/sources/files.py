"""What lies at a user's path: which files hold the table, and in what format."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from cerebro.checks import listed
from cerebro.data.loading import hive
from cerebro.data.loading.reader import ArrowReader
from cerebro.data.prepare.partitions import in_threads, is_data, require_complete
from cerebro.data.sources.formats import CSV
from cerebro.data.sources.images import is_image
from cerebro.data.sources.json import parsing
from cerebro.data.sources.source import ColumnRequest, table_changed
from cerebro.errors import CerebroError, DataError
from cerebro.storage.open_store import OpenStore
from cerebro.storage.volumes.base import Entry

FileFormat = Literal["Parquet", "CSV", "JSON"]

_ENDINGS: dict[FileFormat, tuple[str, ...]] = {
    "Parquet": (".parquet",),
    "CSV": (".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    "JSON": parsing.ENDINGS,
}
_STREAM_LOG = "/_spark_metadata"
_TRAINING, _HELD_OUT = {"train", "training"}, {"val", "valid", "validation", "dev", "eval", "test"}


@dataclass(frozen=True)
class TableFiles:
    """The Parquet, CSV or JSON files at a user's path, which is one of them or their folder.

    Attributes:
        names: Their paths within `folder`, in name order.
        strays: Files that are left out, though a reader that is given the folder might take them.
    """

    store: OpenStore
    path: str
    folder: str
    names: list[str]
    format: FileFormat
    strays: tuple[str, ...] = ()

    @classmethod
    def at(cls, store: OpenStore, given: str | os.PathLike[str] | CSV) -> "TableFiles":
        is_csv = isinstance(given, CSV)
        store, path = store.reach(given.path if isinstance(given, CSV) else given)
        entry = store.entry(path)
        if entry is None:
            raise DataError(f"There is no file or folder at {path}. Check the data's path.")
        if entry.is_file:
            folder, _, name = path.rpartition("/")
            found = _find_file_format(store, path, is_csv)
            return cls(store, path, folder, [name], found)
        everything = store.files(path)
        _refuse_other_formats(store, path, everything)
        names = _list_committed(store, path, everything)
        require_complete(store, path, everything)
        if not names:
            raise DataError(f"{path} holds no Parquet, CSV or JSON files, so the table is empty.")
        _refuse_splits(path, names)
        taken = set(names)
        strays = (f for f in everything if f not in taken and not hive.is_hidden(f))
        return cls(
            store, path, path, names, _find_folder_format(path, names, is_csv), tuple(strays)
        )

    def in_natural_order(self) -> "TableFiles":
        """The files, sorted with numbers as numbers, so that `month=2` comes before `month=10`."""

        def key(name: str) -> list[int | str]:
            return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]

        return replace(self, names=sorted(self.names, key=key))

    def find_key_types(self, request: ColumnRequest) -> dict[str, str]:
        types = hive.key_types(self.names, request.requires)
        return types | dict.fromkeys(request.texts.intersection(types), "string")

    def reader(self, request: ColumnRequest) -> ArrowReader:
        return ArrowReader(self.store, self.folder or "/", self.find_key_types(request))

    def stamps(self) -> list[Entry | None]:
        """The size and time of each file."""
        return in_threads(self.store.entry, [f"{self.folder}/{name}" for name in self.names])

    @contextmanager
    def unchanged_since(self, stamps: list[Entry | None]) -> Iterator[None]:
        """Raises if the files have changed by the end of the block.

        A file that is rewritten while it is read gives mixed rows, or an error that misleads.
        """
        try:
            yield
        except CerebroError:
            if self.stamps() == stamps:
                raise
        else:
            if self.stamps() == stamps:
                return
        raise table_changed()


def _find_file_format(store: OpenStore, path: str, is_csv: bool) -> FileFormat:
    """Goes by a file's name, or by its first bytes where those are Parquet's or that says none."""
    file, found = store.open(path), _find_named_format(path)
    start = file.read(0, min(file.size, 64)) if file.size else b""
    if start.startswith(b"PAR1"):
        found = "Parquet"
    elif not (found or is_csv) and parsing.starts_like_json(start):
        found = "JSON"
    if is_csv and found not in (None, "CSV"):
        raise DataError(f"{path} is {found}, not CSV. Pass the path alone.")
    return found or "CSV"


def _find_folder_format(path: str, names: list[str], is_csv: bool) -> FileFormat:
    """Goes by the files' names. Those of Parquet need have no ending."""
    formats = list(map(_find_named_format, names))
    if is_csv and "JSON" in formats:
        raise DataError(f"{path} holds JSON, not CSV. Pass the path alone.")
    if is_csv:
        return "CSV"
    found = next((each for each in formats if each in ("CSV", "JSON")), None)
    if found is None:
        return "Parquet"
    if others := [name for name, own in zip(names, formats, strict=True) if own != found]:
        raise DataError(
            f"{path} holds {found}, and other files too: {listed(others, 3)}. Move those out, or "
            "pass the path of one file."
        )
    return found


def _find_named_format(name: str) -> FileFormat | None:
    return next((each for each, ends in _ENDINGS.items() if name.lower().endswith(ends)), None)


def has_delta_log(store: OpenStore, path: str) -> bool:
    return is_folder(store, path) and store.exists(f"{path}/_delta_log")


def is_folder(store: OpenStore, path: str) -> bool:
    entry = store.entry(path)
    return entry is not None and not entry.is_file


def _refuse_other_formats(store: OpenStore, path: str, files: list[str]) -> None:
    """Refuses a folder whose files are not simply the table's rows.

    Delta, Iceberg and Hudi keep replaced files, and only their logs say which still count.
    """
    root = _above_keys(path)
    if root != path and has_delta_log(store, root):
        raise DataError(
            f"{path} is a part of the Delta table at {root}, and may hold rows that were deleted. "
            "Pass the whole table, or a DataFrame of the rows that you want."
        )
    for file in files:
        if "/_delta_log/" in file:
            table = f"{path}/{file.partition('/_delta_log/')[0]}"
            raise DataError(f"{path} holds a Delta table. Pass that table's own path, {table}.")
    if any("/.hoodie/" in f"/{file}" for file in files) or store.exists(f"{root}/.hoodie"):
        raise _needs_its_reader(path, "a Hudi", 'spark.read.format("hudi").load(path)')
    metadata = f"{root.removesuffix('data')}metadata"  # where Iceberg has it, beside the data
    beside = store.files(metadata) if root.endswith("/data") and is_folder(store, metadata) else []
    if any(file.endswith((".metadata.json", ".metadata.json.gz")) for file in files + beside):
        reader = "spark.table(name), or PyIceberg's table.scan().to_arrow_batch_reader()"
        raise _needs_its_reader(path, "an Iceberg", reader)
    if 2 * sum(map(is_image, files)) > sum(map(is_data, files)):
        raise DataError(f"{path} holds images. Pass it as Images(path), from cerebro.data.")


def _refuse_splits(path: str, names: list[str]) -> None:
    """Refuses a folder whose files are named as a data set's splits, which must not be mixed."""
    words = [set(re.findall("[a-z=]+", name.lower())) for name in names]
    sides = {(bool(each & _TRAINING), bool(each & _HELD_OUT)) for each in words}
    if sides >= {(True, False), (False, True)}:
        raise DataError(
            f"{path} holds {listed(names, 3)}, which are splits, and not parts of one table. Pass "
            "each by its own path, as in fit(train_path, validation_data=val_path)."
        )


def _needs_its_reader(path: str, kind: str, reader: str) -> DataError:
    return DataError(
        f"{path} belongs to {kind} table, whose folder also holds rows that were replaced or "
        f"deleted. Read it with {reader}, and pass that DataFrame."
    )


def _above_keys(path: str) -> str:
    """The table's own folder, if `path` is that of a partition, such as `table/year=2026`."""
    while "=" in path.rpartition("/")[2]:
        path = path.rpartition("/")[0]
    return path


def _list_committed(store: OpenStore, path: str, files: list[str]) -> list[str]:
    """The data files. Where Spark's streaming wrote them, only those that its log has."""
    names = list(filter(is_data, files))
    outputs = {
        f"{path}/{file}".partition(_STREAM_LOG)[0] for file in files if _STREAM_LOG in f"/{file}"
    }
    root = _above_keys(path)
    if root != path and store.exists(root + _STREAM_LOG):
        outputs.add(root)
    for output in outputs:
        folder = output + _STREAM_LOG
        logs = (store.read(f"{folder}/{log}") for log in store.files(folder) if log[0].isdigit())
        records = (json.loads(line) for log in logs for line in log.splitlines()[1:])
        committed = {record["path"].rpartition("/")[2] for record in records}
        names = [
            name
            for name in names
            if name.rpartition("/")[2] in committed or not f"{path}/{name}".startswith(f"{output}/")
        ]
    return names
