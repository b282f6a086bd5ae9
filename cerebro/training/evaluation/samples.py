"""A stored model's predictions for a table's rows, ready to be measured on any selection."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from cerebro.data.loading.loader import Rows
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.encodings import require_known_values
from cerebro.data.tensors.view import View
from cerebro.data.tensors.wiring import Wire
from cerebro.errors import DataError
from cerebro.layout import Selection
from cerebro.models.artifact import Member, ModelArtifact, average_outputs
from cerebro.models.logits import MOST_LOGITS
from cerebro.models.signature import Signature
from cerebro.training.evaluation.answers import answer, name_labels, score_answers, stack_answers
from cerebro.training.evaluation.evaluator import Evaluator, RowTerms
from cerebro.training.evaluation.predicted import Predicted, joined, mapped, prepare_for_scorer
from cerebro.training.evaluation.tallies import (
    RowTallies,
    count_row_logits,
    require_room_for_scorer,
)
from cerebro.training.serving.members import load_members
from cerebro.training.spec import build_again
from cerebro.usercode.scorer import Scorer

Tables = Callable[[View], Iterator[Rows]]
"""Gives the same rows on every call, with all columns that the view and its filter read."""


@dataclass(frozen=True)
class Sample:
    """One model's predictions. `kept` are the numbers of the table's rows that they are for.

    `offered` is how many rows the table has, if they were counted. With `tallies`, those are all
    that is left of the predictions.
    """

    predicted: Predicted
    kept: Array
    evaluator: Evaluator
    signature: Signature
    offered: int = 0
    tallies: RowTallies | None = None

    @property
    def measures_loss(self) -> bool:
        return self.evaluator.measures_loss or self.tallies is not None

    def measure(self, rows: Array) -> dict[str, float]:
        """The builder's loss and metrics on these rows."""
        if self.tallies:
            return self.tallies.measure(rows)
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
            return self._call(scorer, rows)
        except (ValueError, ArithmeticError):
            if np.array_equal(rows, np.arange(self.predicted.rows)):
                raise
            return math.nan

    def _call(self, scorer: Scorer, rows: Array) -> float:
        return scorer(*prepare_for_scorer(self.predicted.take(rows), self.signature))


@dataclass(frozen=True)
class AnsweredSample(Sample):
    """What a Scorer's `predict` has given. Text has no mean, so the members' scores are averaged.

    Attributes:
        answers: Each member's, as `stack_answers` gives them.
    """

    answers: Sequence[Predicted] = ()
    weights: Sequence[float] = ()

    def measure(self, rows: Array) -> dict[str, float]:
        return {}

    def _call(self, scorer: Scorer, rows: Array) -> float:
        scores = [score_answers(scorer, each.take(rows)) for each in self.answers]
        return float(np.average(scores, weights=self.weights))


class Sampler:
    """Predicts a table's rows with a stored model, which it loads once.

    Among rows that `are_new`, those with no label are left out, even if the search fills labels.
    """

    def __init__(self, artifact: ModelArtifact, tables: Tables, are_new: bool = True) -> None:
        self._artifact, self._signature, self._tables = artifact, artifact.card.signature, tables
        self._evaluators = [each.make_evaluator() for each in load_members(artifact)]
        self._views = [_make_view(member, are_new) for member in artifact.members]
        self._kept, self._offered = np.arange(0), 0
        self._are_new = are_new

    def predict(self, keeps_outputs: bool) -> Sample:
        """Averages the members' outputs as `transform` does.

        A language model's are tallied row by row, unless it `keeps_outputs`, as for a Scorer.
        """
        evaluator, parts, tallies = self._evaluators[0], list[Predicted](), None
        for number, (_, arrays) in enumerate(self._read()):
            if not number and self._needs_tallies(arrays[0], keeps_outputs):
                tallies = RowTallies(evaluator)
            if tallies:
                for row in range(len(arrays[0][0])):
                    tallies.add(self._predict([[a[row : row + 1] for a in own] for own in arrays]))
            else:
                parts.append(self._predict(arrays))
        predicted = Predicted(tallies.rows, None, None) if tallies else joined(parts)
        return Sample(predicted, self._kept, evaluator, self._signature, self._offered, tallies)

    def answer(self, scorer: Scorer, labels: Selection) -> Sample:
        """Calls the Scorer's `predict` with each member. `labels` are the search's."""
        names, answers = name_labels(self._signature, labels), []
        for evaluator in self._evaluators:
            rows = (part for part, _ in self._read())
            own = answer(scorer, evaluator, rows, self._artifact.card.batch_size, names)
            answers.append(stack_answers({0: own}))
        parts = Predicted(len(self._kept), None, None), self._kept, evaluator, self._signature
        return AnsweredSample(*parts, self._offered, None, answers, self._artifact.weights)

    def _needs_tallies(self, arrays: list[Array], keeps_outputs: bool) -> bool:
        evaluator = self._evaluators[0]
        logits = count_row_logits(self._signature, evaluator, arrays)
        rows = sum(map(_count_rows, self._tables(self._views[0]))) if logits else 0
        if keeps_outputs or self._artifact.card.stateful:
            require_room_for_scorer(logits * keeps_outputs, rows)
            return False
        return evaluator.has_row_losses or logits * rows > MOST_LOGITS

    def _predict(self, arrays: list[list[Array]]) -> Predicted:
        pairs = zip(self._evaluators, arrays, strict=True)
        return average_predictions(
            [each.predict(own) for each, own in pairs], self._artifact.weights
        )

    def _convert(self, table: pa.Table) -> Iterator[tuple[Array, list[list[Array]]]]:
        """Yields kept rows' numbers and each member's arrays. Long rows go apart, uncut."""
        for group in zip(*(view.by_length(table) for view in self._views), strict=True):
            rows = group[0][1]
            part = table if len(rows) == len(table) else table.take(rows)
            converted = [view.convert(part, view.filter_names(part.schema)) for view, _ in group]
            if len(kept := converted[0][1]):
                yield rows[kept], [arrays for arrays, _ in converted]

    def _read(self) -> Iterator[tuple[Rows, list[list[Array]]]]:
        """Yields the rows that are kept, a part at a time, with each member's arrays of them."""
        if self._are_new and self._signature.encodings:
            require_known_values(self._signature.encodings, self._tables(self._views[0]))
        kept, first, given = [], 0, self._tables(self._views[0])
        if self._artifact.card.stateful and (every := list(given)):  # its state runs through all
            given = iter([pa.concat_tables(every)])
        for table in given:
            if isinstance(table, list):  # all of a data set's rows count
                yield table, [table] * len(self._views)
                kept.append(np.arange(len(table[0])) + first)
            else:
                for numbers, arrays in self._convert(table):
                    yield table if len(numbers) == len(table) else table.take(numbers), arrays
                    kept.append(numbers + first)
            first += _count_rows(table)
        if not kept:
            why = "all lack a value, or fail its row_filter" if first else "the table is empty"
            raise DataError(f"Trial {self._artifact.trial} has no rows to be evaluated on: {why}.")
        self._kept, self._offered = np.concatenate(kept), first


def _count_rows(rows: Rows) -> int:
    return len(rows[0] if isinstance(rows, list) else rows)


def _make_view(member: Member, drops_unlabelled: bool) -> View:
    signature, row_filter = member.card.signature, None
    if member.card.filtered:
        row_filter = build_again(member, "a row_filter chooses its rows").row_filter
    labels = {name for output in signature.outputs for name in output.labels}
    columns = dict(signature.columns)
    for name in labels.difference(signature.input_columns) if drops_unlabelled else ():
        columns[name] = replace(columns[name], drop=True, fill=None)
    wires = signature.wires
    if member.card.stateful:
        wires = tuple(replace(wire, stretches=False) for wire in wires)
    elif signature.is_by_column or any(wire.stretches for wire in wires):
        inputs = signature.input_wires
        wires = (*inputs, *(_stretch(wire, signature) for wire in wires[len(inputs) :]))
    return View(wires, columns, row_filter, signature.pairs)


def _stretch(wire: Wire, signature: Signature) -> Wire:
    """Lets ragged labels or weights be longer than in training, as the inputs may be."""
    column = signature.columns[wire.columns[0]]
    if wire.lengths or len(wire.columns) > 1 or 0 not in column.ragged:
        return wire
    return replace(wire, stretches=True, padded_to=wire.padded_to or column.shape)


def average_predictions(parts: Sequence[Predicted], weights: Sequence[float]) -> Predicted:
    if len(parts) == 1:
        return parts[0]
    outputs = mapped(lambda *each: average_outputs(each, weights), *(p.outputs for p in parts))
    other_loss = average_outputs([part.other_loss for part in parts], weights)
    return replace(parts[0], outputs=outputs, logits=None, other_loss=other_loss)
