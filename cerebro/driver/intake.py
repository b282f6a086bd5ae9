"""From the data that a search is given to the layout that it trains on."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from cerebro.backend.base import Backend
from cerebro.data import survey
from cerebro.data.partitions import scan
from cerebro.data.prepared import PreparedData
from cerebro.data.source import Recipe, Source
from cerebro.errors import DataError
from cerebro.layout import Layout, Selection, Split, column_names
from cerebro.storage.store import LocalStore


class Intake(Protocol):
    def fingerprint(self) -> dict[str, str]:
        """Says which rows these are, however many workers there will be."""

    def splits(self, workers: int) -> tuple[Split, Split]: ...

    def restore(self, layout: Layout) -> None:
        """Make sure that the files of a stored search are in place."""


@dataclass
class FromPrepared:
    store: LocalStore

    def fingerprint(self) -> dict[str, str]:
        return {"data": "-".join(split.digest for split in self.splits(1))}

    def splits(self, workers: int) -> tuple[Split, Split]:
        return PreparedData(self.store, self.store.train_path, self.store.val_path).splits(workers)

    def restore(self, layout: Layout) -> None:
        require_unchanged(self.store, layout)


class FromTable:
    """Prepared under `data/<digest>/`, where later searches on the same table find it."""

    def __init__(
        self, store: LocalStore, source: Source, validation: float | str, seed: int
    ) -> None:
        self._store = store
        self._source = source
        self._digest = source.digest()
        self._recipe = Recipe(validation, seed, 1)

    def fingerprint(self) -> dict[str, str]:
        return {"data": self._digest, "validation": repr(self._recipe.validation)}

    def splits(self, workers: int) -> tuple[Split, Split]:
        recipe = replace(self._recipe, partitions=workers)
        name = hashlib.sha256(f"{self._digest} {recipe}".encode()).hexdigest()[:16]
        splits = self._prepare(f"data/{name}/train_data", f"data/{name}/val_data", recipe)
        self._source.close()
        return splits

    def restore(self, layout: Layout) -> None:
        partitions = max(len(layout.train.partitions), len(layout.val.partitions))
        recipe = replace(self._recipe, partitions=partitions)
        self._prepare(layout.train.folder, layout.val.folder, recipe)
        self._source.close()
        require_unchanged(self._store, layout)

    def _prepare(self, train: str, val: str, recipe: Recipe) -> tuple[Split, Split]:
        prepared = PreparedData(self._store, self._store.absolute(train), self._store.absolute(val))
        prepared.write(self._source, recipe, replace=False)
        return prepared.splits(1)


def lay_out(
    backend: Backend,
    store: LocalStore,
    splits: tuple[Split, Split],
    features: Selection,
    labels: Selection,
) -> Layout:
    partitions = [(split, number) for split in splits for number in range(len(split.partitions))]
    look = partial(_survey, store, column_names(features, labels))
    return Layout(*splits, features, labels, survey.conclude(backend.map(look, partitions)))


def require_unchanged(store: LocalStore, layout: Layout) -> None:
    for split in (layout.train, layout.val):
        folder = store.absolute(split.folder)
        if scan(store, folder, 1).digest != split.digest:
            raise DataError(
                f"The files in {folder} are no longer those that this search trained on. Put those "
                "back, or start a search under another name."
            )


def _survey(
    store: LocalStore, names: list[str], partition: tuple[Split, int]
) -> dict[str, survey.Tally]:
    return survey.survey_partition(store, *partition, names)
