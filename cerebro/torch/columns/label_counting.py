"""Counting the labels of a validation partition that a PyTorch trial is scored on."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from cerebro.data.loading.loader import window_rows
from cerebro.data.prepare.shuffling import scramble
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import PADDING
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches
from cerebro.torch.binding import find_task
from cerebro.torch.columns.collate_check import CollateCheck
from cerebro.torch.columns.padding import Padding
from cerebro.torch.estimator import Estimator
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import to_numbers
from cerebro.training.evaluation.label_digests import LabelCount, add_counts, count_array
from cerebro.training.visit import Visit

_MOST_ROWS, _REPEATED_ROWS = 4096, 4


def count_labels(estimator: Estimator, signature: Signature, visit: Visit) -> tuple[int, ...]:
    """Gives the fields of a `LabelCount`, or none if the batches have no labels. No model runs.

    Where a `collate_fn` may pad the labels or draw them at random, it gets one row at a time, so
    that the batch size changes nothing. If it draws from a generator of its own, the labels are
    others in every pass, and have no digest. If it draws at all, every batch is checked.
    """
    estimator.model.eval()
    counter = _Counter(estimator, signature, visit.seed("generators"))
    if signature.items:
        return _count_items(counter, visit)
    counts = _count_visit(counter, visit, estimator.collate_fn is not None)
    if counter.has_drawn:
        check = CollateCheck(estimator, signature)
        for rows in visit.batches():
            check.check_draws(rows)
    return counts


def _count_items(counter: "_Counter", visit: Visit) -> tuple[int, ...]:
    """Counts a data set's labels row by row, so that the digest tells which row has which.

    A Trainer's own rows may differ between trials, so those with no labels count by their inputs.
    """
    indexing = visit.loader.layout.indexing
    with suppress(Exception):  # a collate_fn may need a row's neighbours
        rows, is_own = replace(visit, batch_size=1), bool(indexing and indexing.own)
        counts = counter.count(rows.batches(), by_row=True, or_inputs=is_own)
        first = list(islice(rows.batches(), _REPEATED_ROWS))
        return counts if counter.count(first) == counter.count(first) else (counts[0], 0, 0)
    return counter.count(visit.batches())


def _count_visit(counter: "_Counter", visit: Visit, collates: bool) -> tuple[int, ...]:
    if not collates:  # then the batches make no difference, and large ones are quicker
        size = min(window_rows(visit.view, visit.batch_size), _MOST_ROWS)
        return counter.count(replace(visit, batch_size=size).batches())
    first = list(islice(visit.batches(), 1))
    if first and counter.count(first) != counter.count(first):
        return counter.count(visit.batches())[0], 0, 0
    if first and counter.depends_on_batch(first[0]):
        with suppress(Exception):  # it may need a row's neighbours
            return counter.count(replace(visit, batch_size=1).batches())
    return counter.count(visit.batches())


def label_tensors(inputs: Any, labels: Any) -> list[Any]:
    """A batch's labels. With none of their own, they are where Hugging Face's models take them."""
    if labels is None and isinstance(inputs, Mapping):
        labels = inputs.get("labels")
    if isinstance(labels, Mapping):
        labels = list(labels.values())
    if isinstance(labels, list | tuple):
        return [tensor for each in labels for tensor in label_tensors(None, each)]
    return [labels] if isinstance(labels, torch.Tensor) else []


class _Counter:
    """Collates batches for their labels. Every call meets the same random numbers."""

    def __init__(self, estimator: Estimator, signature: Signature, seed: int) -> None:
        self._loss, self._wires, self._seed = estimator.loss, signature.wires, seed
        self._batches, self._padding = Batches(signature, estimator.collate_fn), Padding(signature)
        self.has_drawn = False

    def count(
        self, batches: Iterable[list[Array]], by_row: bool = False, or_inputs: bool = False
    ) -> tuple[int, ...]:
        """With `by_row`, each batch is one item, whose index goes into the digest."""
        counts, generators = [], Generators.seeded(self._seed)
        with generators.in_use():
            for arrays in batches:
                inputs, labels, weights = self._collate(arrays)
                if self._padding and weights is not None:
                    weights = self._padding.by_step(weights, labels)
                tensors = label_tensors(inputs, labels)
                if or_inputs and not tensors:
                    tensors = label_tensors(None, inputs)
                factor = int(scramble(arrays[0])[0]) | 1 if by_row else 1
                for each in (_count(self._loss, tensor, weights) for tensor in tensors):
                    counts.append(each._replace(labels=each.labels * factor % 2**32))
            self.has_drawn |= not generators.are_current()
        return add_counts(counts)

    def depends_on_batch(self, arrays: list[Array]) -> bool:
        """Whether collating these rows draws at random, or gives labels that may be padded."""
        generators = Generators.seeded(self._seed)
        with generators.in_use():
            inputs, labels, _ = self._collate(arrays)
            drew = not generators.are_current()
        is_ragged = any(wire.lengths or wire.dtype == "string" for wire in self._wires)
        several = [t for t in label_tensors(inputs, labels) if t.numel() != len(arrays[0])]
        return drew or any(is_ragged or not tensor.is_floating_point() for tensor in several)

    def _collate(self, arrays: list[Array]) -> tuple[Any, Any, Any]:
        return self._batches.on_host([array.copy() for array in arrays])


def _count(loss: Any, tensor: Any, weights: Any) -> LabelCount:
    labels = to_numbers(tensor)
    is_soft = find_task(loss)[0] == "sparse" and tensor.is_floating_point() and labels.ndim == 2
    if is_soft and np.allclose(labels.sum(1), 1):
        labels = labels.argmax(1)
    weights = None if weights is None else to_numbers(weights)
    return count_array(labels, weights, getattr(loss, "ignore_index", PADDING))
