"""What a search needs of its table, and the one pass over the rows that checks it."""

import logging
from dataclasses import dataclass, field
from functools import partial

from cerebro.checks import listed, suggestion
from cerebro.data import survey
from cerebro.data.missing import Missing
from cerebro.data.partitions import Map
from cerebro.data.reader import ArrowReader
from cerebro.data.source import Wanted
from cerebro.data.tables import require_columns
from cerebro.errors import DataError
from cerebro.layout import Layout, Selection, Split, column_names
from cerebro.storage.open_store import OpenStore

_DEFAULT_NAMES = ("features", "label")
_MUCH_BYTES = 256 << 20

_log = logging.getLogger("cerebro")


@dataclass(frozen=True)
class Needs:
    """The search's own columns, and how to treat them.

    Only a trial's Estimator says which columns and rows it uses, and a trial may be added at any
    time. So all columns are kept, and each trial is left to find the faults that it meets.
    """

    features: Selection
    labels: Selection
    missing: Missing = field(default_factory=Missing)
    summary: bool = False

    def wanted(self, validation: float | str | None) -> Wanted:
        """A default name that the table lacks is no mistake until a trial falls back on it."""
        own = column_names(self.features, self.labels)
        defaults = tuple(name for name in own if name in _DEFAULT_NAMES and name != validation)
        required = [name for name in own if name not in defaults]
        marks = [validation] if isinstance(validation, str) else []
        return Wanted(tuple(dict.fromkeys(required + marks)), True, tuple(own), defaults)

    def wanted_in_format_1(self, validation: float | str) -> list[Wanted]:
        """Its own columns alone, and all."""
        wanted = self.wanted(validation)
        own = tuple(dict.fromkeys([*wanted.deciding, *wanted.required]))
        return [Wanted(own, False, wanted.deciding), Wanted(wanted.required, True, wanted.deciding)]


def lay_out(store: OpenStore, splits: tuple[Split, Split], needs: Needs, run: Map) -> Layout:
    """Reads every row, to find each column's shape and range."""
    tasks = [
        (split, number, needs.summary and split is splits[0])
        for split in splits
        for number in range(len(split.partitions))
    ]
    first = splits[0].partitions[0][0].file
    present = ArrowReader.of(store, splits[0]).schema(first).names
    surveys = run(partial(_survey, store), tasks)
    layout = survey.conclude(
        Layout(*splits, needs.features, needs.labels, {}), surveys, needs.missing
    )
    present = list(dict.fromkeys([*present, *layout.columns, *layout.unusable]))
    require_columns(needs.wanted(None).required, present)
    _warn_of_likely_mistakes(layout, needs)
    return layout


def fault_in_own_columns(layout: Layout) -> str | None:
    """What would stop a trial that takes the search's own columns, and all of their rows."""
    present = {*layout.columns, *layout.unusable}
    try:
        own = filter(present.__contains__, column_names(layout.features, layout.labels))
        survey.usable_columns(layout, own, filtered=False)
    except DataError as error:
        return str(error)
    return None


def warn_of_unused_bulk(layout: Layout) -> None:
    own, rows = column_names(layout.features, layout.labels), layout.train.rows + layout.val.rows
    sizes = {name: column.row_bytes * rows for name, column in layout.columns.items()}
    others = sorted(sizes.keys() - own, key=sizes.__getitem__, reverse=True)
    if (size := sum(sizes[name] for name in others)) > max(_MUCH_BYTES, sum(sizes.values()) / 2):
        _log.warning(
            "%d MiB of the prepared data are columns that the search does not name (%s). Unless "
            "trials choose them, leave them out of the table, and it is prepared sooner.",
            *(size >> 20, listed(others, 3)),
        )


def _warn_of_likely_mistakes(layout: Layout, needs: Needs) -> None:
    features, labels = column_names(needs.features), column_names(needs.labels)
    for name in dict(needs.missing.by_column).keys() - {*layout.columns, *layout.unusable}:
        hint = suggestion(name, layout.columns)
        _log.warning('missing names "%s", which no trial uses.%s', name, hint)
    if set(labels) & set(features) and set(features) - set(labels):  # not an autoencoder
        _log.warning(
            "%s is in both feature_columns and label_columns, so models are shown the answer.",
            listed(name for name in labels if name in features),
        )
    for name in set(labels).difference(features).intersection(layout.columns):
        if (column := layout.columns[name]).missing and column.fill is not None:
            _log.warning(
                'The label "%s" is missing in %d rows, which will be trained on as %r. To leave '
                'them out, give missing a dict with "drop" for it.',
                *(name, column.missing, column.fill),
            )


def _survey(store: OpenStore, task: tuple[Split, int, bool]) -> dict[str, survey.Tally]:
    return survey.survey_partition(store, *task)
