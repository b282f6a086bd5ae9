"""What a search needs of its table, and the one pass over the rows that checks it."""

import copy
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from cerebro.checks import listed, suggestion
from cerebro.data.loading.reader import ArrowReader
from cerebro.data.prepare.partitions import Map
from cerebro.data.profiling import profiles
from cerebro.data.profiling.imputing import learn_fills
from cerebro.data.profiling.missing import Missing
from cerebro.data.profiling.stored import profile_once
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import require_columns
from cerebro.data.splitting.folds import Sections
from cerebro.data.splitting.splitters import KFold, Validation, list_split_columns
from cerebro.errors import DataError
from cerebro.layout import Fold, Layout, Selection, Split, column_names
from cerebro.storage.open_store import OpenStore

_DEFAULT_NAMES = ("features", "label")
_MUCH_BYTES = 256 << 20

_log = logging.getLogger("cerebro")


@dataclass(frozen=True)
class DataRequirements:
    """The search's own columns, and how to treat them.

    Only a trial's Estimator says which columns and rows it uses, and a trial may be added at any
    time. So all columns are kept, and each trial is left to find the faults that it meets.
    """

    features: Selection
    labels: Selection
    missing: Missing = field(default_factory=Missing)
    summary: bool = False

    def column_request(self, validation: Validation | None) -> ColumnRequest:
        """The columns to take from the table.

        A default name that the table lacks is no mistake until a trial falls back on it.
        """
        own, marks = column_names(self.features, self.labels), list(list_split_columns(validation))
        defaults = tuple(name for name in own if name in _DEFAULT_NAMES and name not in marks)
        required = [name for name in own if name not in defaults]
        return ColumnRequest(tuple(dict.fromkeys(required + marks)), True, tuple(own), defaults)


def lay_out(
    store: OpenStore, splits: tuple[Split, Split], requirements: DataRequirements, map_tasks: Map
) -> Layout:
    """The layout of these splits. It reads every row, to find each column's shape and range."""
    tasks = [
        (split, number, requirements.summary and split is splits[0])
        for split in splits
        for number in range(len(split.partitions))
    ]
    tallies = profile_once(store, map_tasks, partial(_profile, store), tasks)
    return _conclude(store, splits, tallies, requirements, map_tasks)


def lay_out_folds(
    store: OpenStore, sections: Sections, val: Split, requirements: DataRequirements, map_tasks: Map
) -> Layout:
    """The layout of a cross-validation. Each row is profiled once, for all folds.

    All folds have the whole table's shapes and classes, so that their models' outputs agree.
    """
    numbers, count = range(len(sections.partitions)), len(sections.partitions[0])
    tasks = [(sections.split([n]), p, requirements.summary) for n in numbers for p in range(count)]
    tallies = profile_once(store, map_tasks, partial(_profile, store), tasks)

    def lay_out_fold(trained: list[int]) -> Layout:
        others = [number for number in numbers if number not in trained]
        own = copy.deepcopy(
            [tallies[n * count + p] for n in trained + others for p in range(count)]
        )
        for profile in own[len(trained) * count :]:
            for tally in profile.values():
                tally.gatherer = None
        splits = sections.split(trained), sections.split(others)
        return _conclude(store, splits, own, requirements, map_tasks)

    layouts = [lay_out_fold(trained) for trained, _ in sections.folds]
    unusable = {name: why for each in layouts for name, why in each.unusable.items()}
    columns = {name: c for name, c in layouts[-1].columns.items() if name not in unusable}
    folds = tuple(
        Fold(
            each.train.partitions,
            sections.partitions[own],
            {name: each.columns[name] for name, c in columns.items() if each.columns[name] != c},
            each.statistics,
        )
        for each, (_, own) in zip(layouts, sections.folds, strict=True)
    )
    own_columns = requirements.features, requirements.labels
    return Layout(sections.split(numbers), val, *own_columns, columns, unusable, {}, folds)


def describe_withheld(
    store: OpenStore, layout: Layout, in_order: bool, requirements: DataRequirements, map_tasks: Map
) -> Layout:
    """A journal's layout, with the columns that it withholds. Their rows are read again for it."""
    if not layout.withheld:
        return layout
    if layout.folds:
        splitter = KFold(len(layout.folds), time=layout.split_by.time)
        sections = Sections.of(splitter, layout.train, len(layout.train.partitions), in_order)
        found = lay_out_folds(store, sections, layout.val, requirements, map_tasks)
    else:
        found = lay_out(store, (layout.train, layout.val), requirements, map_tasks)
    described = layout.describing(found.keeping(layout.withheld).profiles)
    return replace(described, unusable=found.unusable, withheld=())


def _conclude(
    store: OpenStore,
    splits: tuple[Split, Split],
    tallies: Iterable[dict[str, profiles.Tally]],
    requirements: DataRequirements,
    map_tasks: Map,
) -> Layout:
    bare = Layout(*splits, requirements.features, requirements.labels, {})
    labels = frozenset(column_names(bare.labels)).difference(column_names(bare.features))
    missing = replace(requirements.missing, labels=labels)
    learn = partial(learn_fills, store, bare.train, missing=missing, run=map_tasks)
    return profiles.conclude(bare, tallies, missing, learn)


def check_columns(store: OpenStore, layout: Layout, requirements: DataRequirements) -> None:
    """Refuses a new search whose table lacks one of its columns."""
    first = ArrowReader.of(store, layout.train).schema(layout.train.partitions[0][0].file)
    present = list(dict.fromkeys([*first.names, *layout.columns, *layout.unusable]))
    require_columns(requirements.column_request(None).required, present)
    _warn_of_likely_mistakes(layout, requirements)


def fault_in_own_columns(layout: Layout) -> str | None:
    """What would stop a trial that takes the search's own columns, and all of their rows."""
    present, layout = {*layout.columns, *layout.unusable}, layout.of_fold(-1)
    try:
        own = filter(present.__contains__, column_names(layout.features, layout.labels))
        profiles.usable_columns(layout, own, filtered=False)
    except DataError as error:
        return str(error)
    return None


def warn_of_unused_bulk(layout: Layout) -> None:
    """Warn if the prepared data is large, and mostly columns that the search does not name."""
    own, rows = column_names(layout.features, layout.labels), layout.rows
    sizes = {name: column.row_bytes * rows for name, column in layout.columns.items()}
    others = sorted(sizes.keys() - own, key=sizes.__getitem__, reverse=True)
    if (size := sum(sizes[name] for name in others)) > max(_MUCH_BYTES, sum(sizes.values()) / 2):
        _log.warning(
            "%d MiB of the prepared data are columns that the search does not name (%s). Unless "
            "trials choose them, leave them out of the table, and it is prepared sooner.",
            *(size >> 20, listed(others, 3)),
        )


def _warn_of_likely_mistakes(layout: Layout, requirements: DataRequirements) -> None:
    for name in dict(requirements.missing.by_column).keys() - {*layout.columns, *layout.unusable}:
        hint = suggestion(name, layout.columns)
        _log.warning('missing names "%s", which no trial uses.%s', name, hint)


def _profile(store: OpenStore, task: tuple[Split, int, bool]) -> dict[str, profiles.Tally]:
    return profiles.profile_partition(store, *task)


def check_epochs_per_pass(layout: Layout, epochs: int) -> None:
    """Refuses more epochs in a pass than there are rows to give each one some."""
    if layout.indexing and layout.indexing.own:  # only its trials know their rows
        return
    folds = (layout.sliced(epochs).of_fold(number) for number in range(len(layout.folds or [0])))
    if epochs > layout.train.rows or not all(e.rows for fold in folds for e in fold.train.epochs):
        raise DataError(
            f"epochs_per_pass is {epochs:,}, which leaves an epoch with none of the "
            f"{layout.train.rows:,} rows. Use fewer."
        )
