"""Scores with intervals: of trials on new rows, and of the difference between two."""

import math
import secrets
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from cerebro.backend.frames import find_library
from cerebro.data.datasets import as_dataset, refuse_dataset
from cerebro.data.loading.reader import ArrowReader
from cerebro.data.loading.stacking import stacked
from cerebro.data.sources.drift import conform
from cerebro.data.sources.opening import Rows, measure, open_rows
from cerebro.data.sources.source import ColumnRequest, PrepareOptions
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.errors import ConfigError, DataError
from cerebro.layout import Split, column_names
from cerebro.models.artifact import ModelArtifact
from cerebro.models.card import ModelCard
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.open_store import OpenStore
from cerebro.training import datasets
from cerebro.training.evaluation.bootstrap import Interval, intervals
from cerebro.training.evaluation.samples import Sample, Sampler
from cerebro.training.spec import build_again
from cerebro.tune.judging.units import Dependence
from cerebro.tune.stored_search import StoredSearch
from cerebro.usercode.scorer import Scorer

_CLUSTER_FILES = 8

_Paired = tuple[list[list[Sample]], Array | None]
"""Two trials' samples for each fold, and each row's unit unless the rows are independent."""


@dataclass(frozen=True)
class Comparison:
    """How two trials differ in the search's metric, on the same rows.

    Attributes:
        difference: The first trial's value less the second's.
        low: The lower end of its 95% interval. If that holds 0, the rows cannot tell them apart.
        high: The upper end.
        metric: The metric's name.
        rows: How many rows they were compared on.
    """

    difference: float
    low: float
    high: float
    metric: str
    rows: int


@dataclass(frozen=True)
class _Table:
    """A user's table, with the types that hold all of its rows."""

    rows: Rows
    schema: pa.Schema

    def tables(self) -> Iterator[pa.Table]:
        return (conform(table, self.schema) for table in stacked(self.rows.tables()))


@dataclass(frozen=True)
class _Items:
    """Rows of a data set, in place of a `_Table`. They come as arrays, and have no columns."""

    rows: list[Array]
    card: ModelCard
    schema = pa.schema([])

    def tables(self, view: View | None = None) -> Iterator[list[Array]]:
        return datasets.read_in_blocks(self.rows, self.card)


def evaluate(
    search: StoredSearch, state: SearchState, artifacts: list[ModelArtifact], data: Any
) -> list[dict[str, Any]]:
    """A record for each model and metric."""
    records = []
    dependence, scorer = Dependence.of(state), search.scorer
    with _open_table(search, data, artifacts, dependence) as table:
        lack = _describe_lack(table, dependence)
        if lack:
            warnings.warn(f"The values have no intervals. {lack}", stacklevel=3)

        def find_intervals(sample: Sample, scorer: Scorer | None) -> dict[str, Interval]:
            def statistic(rows: Sequence[Array]) -> dict[str, float]:
                values = sample.measure(rows[0])
                return values | (
                    {str(scorer.name): sample.score(scorer, rows[0])} if scorer else {}
                )

            if lack:
                values = statistic([np.arange(sample.predicted.rows)])
                return {name: Interval(v, math.nan, math.nan) for name, v in values.items()}
            units = dependence.number_units(table.tables(), sample.kept) if dependence else None
            return intervals(statistic, [sample.predicted.rows], state.settings.seed, units)

        for artifact in artifacts:
            sampler = Sampler(artifact, lambda view: table.tables())
            of_outputs = None if scorer and scorer.predict else scorer
            sample = sampler.predict(keeps_outputs=of_outputs is not None)
            _warn_of_dropped_rows(artifact, sample)
            found = find_intervals(sample, of_outputs)
            if scorer and scorer.predict:
                found |= find_intervals(sampler.answer(scorer, state.layout.labels), scorer)
            if not found:
                raise ConfigError(
                    f"Trial {artifact.trial} computes its loss in a step of its own, and has no "
                    "compiled metric. Give the search a Scorer, or score the result of transform."
                )
            if not sample.measures_loss:
                found["loss"] = Interval(found["loss"].value, math.nan, math.nan)
            records += [
                {"trial": artifact.trial, "metric": name, **each._asdict()}
                for name, each in found.items()
            ]
    return records


def compare(
    search: StoredSearch,
    state: SearchState,
    trials: tuple[TrialRecord, TrialRecord],
    data: Any,
) -> Comparison:
    """Without `data`, each fold's model is judged on its own validation rows, as its score was."""
    if state.settings.has_scorer:
        search.require_scorer("compare")
    if any(trial.logged_score for trial in trials):
        raise ConfigError(
            f'A callback logs "{state.settings.metric}", so it cannot be measured again on other '
            "rows. Give the search a Scorer."
        )
    artifacts = [search.artifact(state, trial) for trial in trials]
    if data is None and state.layout.indexing and trials[0].row_set != trials[1].row_set:
        raise ConfigError(
            f"Trials {trials[0].id} and {trials[1].id} were validated on different rows, so they "
            "cannot be paired. Pass data that both can take."
        )
    if data is None:
        pairs, units = _pair_validation_rows(search, state, artifacts)
    else:
        pairs, units = _pair_new_rows(search, state, artifacts, data)
    for one, other in pairs:
        if one.predicted.rows != other.predicted.rows or not np.array_equal(one.kept, other.kept):
            raise ConfigError(
                f"Trials {trials[0].id} and {trials[1].id} keep different rows, so they cannot be "
                "paired. Pass data that both keep whole."
            )
    if units is not None and not units.any():
        raise DataError(
            "All these rows are of one group or time, so nothing shows how much the difference "
            "varies. Pass data that has several."
        )
    name = state.settings.metric.removeprefix("val_")

    def measure(sample: Sample, rows: Array) -> float:
        if search.scorer:
            return sample.score(search.scorer, rows)
        found = sample.measure(rows)
        if name not in found or (name == "loss" and not sample.measures_loss):
            raise ConfigError(
                f'"{name}" comes from a callback or from the model\'s own step, so it cannot be '
                "measured again on other rows. Give the search a Scorer."
            )
        return found[name]

    def difference(drawn: Sequence[Array]) -> dict[str, float]:
        gaps, shares = [], []  # a pair counts by the share of its rows that were drawn
        for (one, other), rows in zip(pairs, drawn, strict=True):
            if len(rows):
                gaps.append(measure(one, rows) - measure(other, rows))
                shares.append(len(rows) / one.predicted.rows)
        return {name: float(np.average(gaps, weights=shares))}

    sizes = [one.predicted.rows for one, _ in pairs]
    found = intervals(difference, sizes, state.settings.seed, units)
    return Comparison(*found[name], name, sum(sizes))


def _make_sample(search: StoredSearch, state: SearchState, sampler: Sampler) -> Sample:
    """Makes the sample on which the search's metric is measured."""
    if search.scorer and search.scorer.predict:
        return sampler.answer(search.scorer, state.layout.labels)
    return sampler.predict(keeps_outputs=search.scorer is not None)


def _reads_all_columns(search: StoredSearch) -> bool:
    return bool(search.scorer and search.scorer.predict)


def _pair_validation_rows(
    search: StoredSearch, state: SearchState, artifacts: list[ModelArtifact]
) -> _Paired:
    store = search.folder.store
    splits = [state.layout.of_fold(n).val for n in range(state.num_folds or 1)]
    by_fold = zip(*(list_validation_samplers(search, state, a) for a in artifacts), strict=True)
    pairs = [[_make_sample(search, state, sampler) for sampler in pair] for pair in by_fold]
    dependence = Dependence.of(state)
    if dependence is None:
        return pairs, None
    read = partial(_read_split, store, names=[str(dependence.column)])
    dependence = dependence.learn_spelling(chain(read(state.layout.train), read(state.layout.val)))
    units, first = [], 0
    for split, (one, _) in zip(splits, pairs, strict=True):
        units.append(first + dependence.number_units(read(split), one.kept))
        first = units[-1].max() + 1
    return pairs, np.concatenate(units)


def list_validation_samplers(
    search: StoredSearch, state: SearchState, artifact: ModelArtifact
) -> Iterator[Sampler]:
    """Yields a sampler for each of a trial's models, on the rows that it was validated on."""
    for number, member in enumerate(artifact.members):
        own, split = ModelArtifact.weigh_equally([member]), state.layout.of_fold(number).val
        tables: Any = partial(_read_view, search.folder.store, split, _reads_all_columns(search))
        if state.layout.indexing:
            tables = _find_validation_items(search, state, own, number).tables
        yield Sampler(own, tables, are_new=False)


def _find_validation_items(
    search: StoredSearch, state: SearchState, artifact: ModelArtifact, fold: int
) -> _Items:
    given = search.require_datasets(state.layout, "compare")
    built = None if given else build_again(artifact.members[0], "its Trainer has the rows")
    sources = datasets.find_sources(built, state.layout, given)
    loader = datasets.open_loader(search.folder.store, state.layout, sources, state.settings, fold)
    return _Items(loader.list_rows("val"), artifact.card)


def _pair_new_rows(
    search: StoredSearch, state: SearchState, artifacts: list[ModelArtifact], data: Any
) -> _Paired:
    dependence = Dependence.of(state)
    with _open_table(search, data, artifacts, dependence) as table:
        if lack := _describe_lack(table, dependence):
            raise DataError(lack)
        samplers = (Sampler(artifact, lambda view: table.tables()) for artifact in artifacts)
        pair = [_make_sample(search, state, sampler) for sampler in samplers]
        for artifact, sample in zip(artifacts, pair, strict=True):
            _warn_of_dropped_rows(artifact, sample)
        units = dependence.number_units(table.tables(), pair[0].kept) if dependence else None
    return [pair], units


def _describe_lack(table: _Table | _Items, dependence: Dependence | None) -> str | None:
    """What is wrong, if the table does not tell which of its rows are alike."""
    if not dependence or dependence.column in (None, *table.schema.names):
        return None
    return (
        f'The search has {dependence.kind}="{dependence.column}", so an interval must know which '
        "rows are alike, and this table has no such column. Add it."
    )


def _warn_of_dropped_rows(artifact: ModelArtifact, sample: Sample) -> None:
    if len(sample.kept) < sample.offered and not artifact.card.filtered:
        warnings.warn(
            f"{sample.offered - len(sample.kept):,} of {sample.offered:,} rows are left out, since "
            'they lack a label, or a value under missing="drop".',
            stacklevel=1,
        )


def _read_view(store: OpenStore, split: Split, everything: bool, view: View) -> Iterator[pa.Table]:
    schema = ArrowReader.of(store, split).schema(split.partitions[0][0].file)
    others = schema.names if everything else view.filter_names(schema)
    return _read_split(store, split, list(dict.fromkeys([*view.wanted, *others])))


def _read_split(store: OpenStore, split: Split, names: list[str]) -> Iterator[pa.Table]:
    reader = ArrowReader.of(store, split)
    for piece in (piece for partition in split.partitions for piece in partition):
        for span in reader.spans(piece):
            yield from reader.read(span, names)


@contextmanager
def _open_table(
    search: StoredSearch, data: Any, artifacts: list[ModelArtifact], dependence: Dependence | None
) -> Iterator[_Table | _Items]:
    """The user's table. A cluster's first writes the columns that are needed into the store."""
    store, signatures = search.folder.store, [artifact.card.signature for artifact in artifacts]
    if signatures[0].items:
        yield _Items(datasets.list_rows(as_dataset(store, data)), artifacts[0].card)
        return
    refuse_dataset(data)
    names = tuple(column_names(*(wire.columns for each in signatures for wire in each.wires)))
    trained = {name: c.raw for each in signatures for name, c in each.columns.items()}
    reads_others = any(a.card.filtered or a.card.signature.naming_columns for a in artifacts)
    reads_others |= _reads_all_columns(search)
    in_order = dependence == Dependence("order") or any(a.card.stateful for a in artifacts)
    optional = (dependence.column,) if dependence and dependence.column else ()
    request = ColumnRequest(names, reads_others, names, optional, in_order)
    with ExitStack() as stack:
        if library := find_library(data):
            for artifact in artifacts:
                artifact.card.require_stateless("a Spark or Dask DataFrame")
            folder = store.absolute(f"data/_evaluating-{secrets.token_hex(4)}")
            stack.callback(store.delete, folder)
            with closing(library.source(store, data, request)) as source:
                source.write(PrepareOptions(None, 0, _CLUSTER_FILES), *[f"{folder}/rows"] * 2)
            data = f"{folder}/rows"
        rows = stack.enter_context(closing(open_rows(store, data, request, trained)))
        yield _Table(rows, measure(rows, request).schema)
