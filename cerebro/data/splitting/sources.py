"""Sources that get their validation rows in another way than by a fraction or a marking column."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from cerebro.data.prepare.partitions import Map
from cerebro.data.prepare.spill import Spill
from cerebro.data.prepare.writing import gather_tables, write_parquet
from cerebro.data.sources.source import (
    ColumnRequest,
    Digests,
    PrepareOptions,
    Source,
    part_name,
    short_digest,
)
from cerebro.data.splitting.rules import File, Rule, rules_for
from cerebro.data.splitting.splitters import Holdout, KFold, count_sections
from cerebro.errors import DataError
from cerebro.layout import FileVersion
from cerebro.storage.open_store import OpenStore


class SplitSource(Source):
    """A table under a `Holdout` or a `KFold`.

    Its own library first shuffles it into partitions. Tasks then cut each into a file for each
    section, so one set of rules serves every kind of table. The last section is the validation
    folder's. `in_order` says that the library was asked not to shuffle.
    """

    def __init__(
        self,
        store: OpenStore,
        whole: Source,
        splitter: Holdout | KFold,
        run: Map,
        in_order: bool = False,
    ) -> None:
        self._store = store
        self._whole = whole
        self._splitter = splitter
        self._run = run
        self._in_order = in_order

    def _digests(self) -> Digests:
        return self._whole.digests

    def write(
        self, options: PrepareOptions, train_folder: str, val_folder: str
    ) -> dict[str, FileVersion]:
        unsplit, count = f"{train_folder}/_unsplit", count_sections(self._splitter)
        paths = self._whole.write(replace(options, validation=None), unsplit, unsplit)
        files = [File(self._store, path) for path in sorted(paths)]
        rules = rules_for(self._splitter, files, options.seed, self._run, self._in_order)
        if isinstance(self._splitter, KFold):  # so that a window mixes the rows of several sections
            options = replace(
                options, row_group_bytes=max(1, options.row_group_bytes // (count - 1))
            )
        folders = [*[train_folder] * (count - 1), val_folder]
        tasks = [
            (file, rule, [f"{to}/{part_name(part, n)}" for n, to in enumerate(folders)])
            for part, (file, rule) in enumerate(zip(files, rules, strict=True))
        ]
        return dict(chain.from_iterable(self._run(partial(_cut, options), tasks)))

    def close(self) -> None:
        self._whole.close()


def _cut(
    options: PrepareOptions, task: tuple[File, Rule, list[str]]
) -> list[tuple[str, FileVersion]]:
    """Writes a file's rows to their sections' files, in their order."""
    file, rule, targets = task
    with file.store.scratch_file() as scratch:
        spill, written = Spill(scratch), []
        for table in file.tables():
            sections = rule.sections(table)
            for section in range(len(targets)):
                spill.add(section, table.take(np.flatnonzero(sections == section)))
        for section, path in enumerate(targets):
            tables = gather_tables(spill.tables(section), options.row_group_bytes)
            written.append((path, write_parquet(file.store, path, tables, options)))
    return written


class TwoTables(Source):
    """A table to train on, and another to validate on."""

    def __init__(self, train: Source, val: Source) -> None:
        self._train = train
        self._val = val

    def _digests(self) -> Digests:
        train = self._train.digests
        with _in_validation_data():
            val = self._val.digests
        own, whole = short_digest(train.own, val.own), short_digest(train.whole, val.whole)
        return Digests(own, whole, train.versions + val.versions)

    def write(
        self, options: PrepareOptions, train_folder: str, val_folder: str
    ) -> dict[str, FileVersion]:
        written = self._train.write(options, train_folder, train_folder)
        with _in_validation_data():
            return written | self._val.write(options, val_folder, val_folder)

    def close(self) -> None:
        self._train.close()
        self._val.close()


def open_tables(
    open_one: Callable[[Any, ColumnRequest], Source],
    data: Any,
    validation_data: Any,
    columns: ColumnRequest,
) -> Source:
    """The source of a table, or of two if there is `validation_data`."""
    source = open_one(data, columns)
    if validation_data is None:
        return source
    with ExitStack() as on_error:
        on_error.callback(source.close)
        columns = replace(columns, texts=source.find_texts())
        with _in_validation_data():
            both = TwoTables(source, open_one(validation_data, columns))
        on_error.pop_all()
    return both


@contextmanager
def _in_validation_data() -> Iterator[None]:
    """Has an error say which of two tables it is about."""
    try:
        yield
    except DataError as error:
        raise DataError(f"In validation_data: {error}") from error
