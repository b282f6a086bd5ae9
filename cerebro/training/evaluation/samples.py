"""A stored model's predictions for a table's rows, ready to be measured on any selection."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from cerebro.data.tensors.decoding import Array, decode
from cerebro.data.tensors.view import View
from cerebro.errors import DataError
from cerebro.models.artifact import Member, ModelArtifact, average_outputs
from cerebro.models.signature import Signature
from cerebro.training.evaluation.evaluator import Evaluator, RowTerms
from cerebro.training.evaluation.predicted import Predicted, joined, mapped, prepare_for_scorer
from cerebro.training.serving.members import load_members
from cerebro.training.spec import build_again
from cerebro.usercode.scorer import Scorer

Tables = Callable[[View], Iterator[pa.Table]]
"""Gives the same rows on every call, with the columns that the view and its filter read."""


@dataclass(frozen=True)
class Sample:
    """One model's predictions. `kept` are the numbers of the table's rows that they are for.

    `offered` is how many rows the table has, if they were counted.
    """

    predicted: Predicted
    kept: Array
    evaluator: Evaluator
    signature: Signature
    offered: int = 0

    def measure(self, rows: Array) -> dict[str, float]:
        """The builder's loss and metrics on these rows."""
        if self._terms:
            return {name: terms.measure(rows) for name, terms in self._terms.items()}
        return self.evaluator.measure(self.predicted.take(rows))

    @cached_property
    def _terms(self) -> dict[str, RowTerms]:
        """Every value's terms, from which a resample is quick to measure; or else none."""
        values, rows = self.evaluator.measure(self.predicted), np.arange(self.predicted.rows)
        terms = self.evaluator.split_by_row(self.predicted)
        for name, value in values.items():
            if name not in terms or not math.isclose(
                terms[name].measure(rows), value, rel_tol=1e-5
            ):
                return {}
        return {name: terms[name] for name in values}

    def score(self, scorer: Scorer, rows: Array) -> float:
        """Calls the Scorer. A resample that it fails on gives NaN, and all rows give its error."""
        try:
            return scorer(*prepare_for_scorer(self.predicted.take(rows), self.signature))
        except (ValueError, ArithmeticError):
            if np.array_equal(rows, np.arange(self.predicted.rows)):
                raise
            return math.nan


def predict_sample(artifact: ModelArtifact, tables: Tables, are_new: bool = True) -> Sample:
    """Predicts the rows, and averages the members' outputs as `transform` does.

    Among rows that `are_new`, those with no label are left out, even if the search fills labels.
    """
    samples = []
    for member, loaded in zip(artifact.members, load_members(artifact), strict=True):
        view = _make_view(member, are_new)
        samples.append(_predict_member(member, loaded.make_evaluator(), view, tables))
    parts = [sample.predicted for sample in samples]
    return replace(samples[0], predicted=_average(parts, artifact.weights))


def _make_view(member: Member, drops_unlabelled: bool) -> View:
    signature, row_filter = member.card.signature, None
    if member.card.filtered:
        row_filter = build_again(member, "a row_filter chooses its rows").row_filter
    labels = {name for output in signature.outputs for name in output.labels}
    columns = dict(signature.columns)
    for name in labels.difference(signature.input_columns) if drops_unlabelled else ():
        columns[name] = replace(columns[name], drop=True, fill=None)
    return View(signature.wires, columns, row_filter)


def _predict_member(member: Member, evaluator: Evaluator, view: View, tables: Tables) -> Sample:
    parts, kept, first, given = [], [], 0, tables(view)
    unpaired = Counter[tuple[str, str]]()
    if member.card.stateful and (every := list(given)):  # its state runs on through all rows
        given = iter([pa.concat_tables(every)])
    for table in given:
        if member.card.signature.items:  # it comes as arrays, and all of its rows count
            arrays, numbers, table = table, np.arange(len(table[0])), table[0]
        else:
            arrays, numbers = view.convert(table, view.filter_names(table.schema))
        if len(numbers):
            parts.append(evaluator.predict(arrays))
            kept.append(numbers + first)
            unpaired.update(_count_unpaired(member.card.signature, table, numbers))
        first += len(table)
    if not parts:
        why = "all lack a value, or fail its row_filter" if first else "the table is empty"
        raise DataError(f"Trial {member.trial} has no rows to be evaluated on: {why}.")
    for (label, feature), rows in (+unpaired).items():  # which leaves out the zeros
        warnings.warn(
            f'In {rows:,} of {sum(map(len, kept)):,} rows, "{label}" is not as long as '
            f'"{feature}", so labels may be scored against the wrong steps. Give one label for '
            "each item.",
            stacklevel=1,
        )
    return Sample(joined(parts), np.concatenate(kept), evaluator, member.card.signature, first)


def _count_unpaired(
    signature: Signature, table: pa.Table, kept: Array
) -> dict[tuple[str, str], int]:
    """Counts the rows in which a ragged label is not as long as the feature that it follows."""
    counts = {}
    for pair in ((each.labels[0], each.steps_of) for each in signature.outputs if each.steps_of):
        labels, items = (decode(name, table[name]).axes for name in pair)
        if labels and items:
            counts[pair] = int((labels[0].lengths != items[0].lengths)[kept].sum())
    return counts


def _average(parts: Sequence[Predicted], weights: Sequence[float]) -> Predicted:
    if len(parts) == 1:
        return parts[0]
    outputs = mapped(lambda *each: average_outputs(each, weights), *(p.outputs for p in parts))
    other_loss = average_outputs([part.other_loss for part in parts], weights)
    return replace(parts[0], outputs=outputs, logits=None, other_loss=other_loss)
