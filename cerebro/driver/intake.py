"""From the data that a search is given to the layout that it trains on."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from cerebro.backend.base import Backend
from cerebro.checks import listed, suggestion
from cerebro.data import survey
from cerebro.data.missing import Missing
from cerebro.data.partitions import scan
from cerebro.data.prepared import PreparedData
from cerebro.data.reader import ArrowReader
from cerebro.data.source import Recipe, Source, Wanted
from cerebro.data.tables import require_columns
from cerebro.errors import DataError, StoreError
from cerebro.layout import Layout, Selection, Split, column_names
from cerebro.storage.open_store import OpenStore

_log = logging.getLogger("cerebro")


class Intake(Protocol):
    def fingerprint(self) -> dict[str, str]:
        """Says which rows these are, however many workers there will be."""

    def splits(self, workers: int) -> tuple[Split, Split]: ...

    def restore(self, layout: Layout) -> None:
        """Make sure that the files of a stored search are in place."""


@dataclass
class FromPrepared:
    store: OpenStore

    def fingerprint(self) -> dict[str, str]:
        return {"data": "-".join(split.digest for split in self.splits(1))}

    def splits(self, workers: int) -> tuple[Split, Split]:
        return PreparedData(self.store, self.store.train_path, self.store.val_path).splits(workers)

    def restore(self, layout: Layout) -> None:
        require_unchanged(self.store, layout)


@dataclass
class FromStored:
    """For a search that has begun: the files that it trained on, whatever became of its table."""

    store: OpenStore

    def fingerprint(self) -> dict[str, str]:
        return {}

    def splits(self, workers: int) -> tuple[Split, Split]:
        raise StoreError(f"The search is no longer in {self.store.runs_path}. Start it again.")

    def restore(self, layout: Layout) -> None:
        require_unchanged(self.store, layout)


class FromTable:
    """Prepared under `data/<digest>/`, where later searches on the same table find it."""

    holds_out = True

    def __init__(
        self, store: OpenStore, source: Source, validation: float | str, seed: int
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


class FromWholeTable(FromTable):
    """Trains on the validation rows too. It shares its files with a search on the same table."""

    holds_out = False

    def splits(self, workers: int) -> tuple[Split, Split]:
        train, val = super().splits(workers)
        both = self._store.absolute(train.folder.rpartition("/")[0])
        return scan(self._store, both, workers), val

    def restore(self, layout: Layout) -> None:
        self.splits(len(layout.train.partitions))
        require_unchanged(self._store, layout)


@dataclass(frozen=True)
class Needs:
    """What a search needs of its table.

    If `open`, trials may use any column. If `deferred`, they may also avoid the search's own, or
    their bad rows, so each trial is left to find the faults that it meets.
    """

    features: Selection
    labels: Selection
    missing: Missing = field(default_factory=Missing)
    open: bool = False
    deferred: bool = False
    summary: bool = False

    def wanted(self, validation: float | str | None) -> Wanted:
        """A default name that the table lacks is no mistake until a trial falls back on it."""
        own = column_names(self.features, self.labels)
        required = [name for name in own if not (self.open and name in ("features", "label"))]
        marks = [validation] if isinstance(validation, str) else []
        return Wanted(tuple(dict.fromkeys(required + marks)), self.open, tuple(own))


def lay_out(
    backend: Backend, store: OpenStore, splits: tuple[Split, Split], needs: Needs
) -> Layout:
    """Reads every row, and refuses at once what no trial could use."""
    own, labels = column_names(needs.features, needs.labels), column_names(needs.labels)
    features = column_names(needs.features)
    asked = None if needs.open else tuple(own), None if needs.open else tuple(labels)
    tasks = [
        (survey.Questions(*asked, needs.summary and split is splits[0]), split, number)
        for split in splits
        for number in range(len(split.partitions))
    ]
    first = splits[0].partitions[0][0].file
    present = ArrowReader(store, splits[0].folder, splits[0].keys).schema(first).names
    surveys = backend._map(partial(_survey, store), tasks)
    layout = survey.conclude(
        Layout(*splits, needs.features, needs.labels, {}), surveys, needs.missing
    )
    present = list(dict.fromkeys([*present, *layout.columns, *layout.unusable]))
    require_columns(needs.wanted(None).required, present)
    for name in dict(needs.missing.by_column).keys() - {*layout.columns, *layout.unusable}:
        _log.warning('missing names "%s", which no trial uses.%s', name, suggestion(name, own))
    if set(labels) & set(features) and set(features) - set(labels):  # not an autoencoder
        _log.warning(
            "%s is in both feature_columns and label_columns, so models are shown the answer.",
            listed(name for name in labels if name in features),
        )
    if not needs.deferred:
        survey.usable_columns(layout, [name for name in own if name in present], filtered=False)
    for name in set(labels).difference(features).intersection(layout.columns):
        if (column := layout.columns[name]).missing and column.fill is not None:
            _log.warning(
                'The label "%s" is missing in %d rows, which will be trained on as %r. To leave '
                'them out, give missing a dict with "drop" for it.',
                *(name, column.missing, column.fill),
            )
    return layout


def require_unchanged(store: OpenStore, layout: Layout) -> None:
    for split in (layout.train, layout.val):
        folder = store.absolute(split.folder)
        if scan(store, folder, 1).digest != split.digest:
            raise DataError(
                f"The files in {folder} are no longer those that this search trained on. Put those "
                "back, or start a search under another name."
            )


def _survey(store: OpenStore, task: tuple[survey.Questions, Split, int]) -> dict[str, survey.Tally]:
    return survey.survey_partition(store, *task)
