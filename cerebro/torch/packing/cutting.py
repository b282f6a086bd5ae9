"""Cutting a visit's rows into batches that have little padding."""

from dataclasses import replace
from functools import partial

import numpy as np

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.models.signature import Signature
from cerebro.torch.estimator import Estimator
from cerebro.torch.internals import is_batch_norm
from cerebro.torch.packing.lengths import Lengths, count_steps, pick_extremes, sort_rows
from cerebro.training.evaluation.predicted import Predicted, joined
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.visit import Visit

_MOST_SORTED = 50  # batches that are sorted together in training, as in transformers
_SENSITIVE = "the model's outputs were not seen to be the same with less padding"


class Cutter:
    """Makes one trial's batches. It decides for each window, from its rows and the model's state.

    Attributes:
        trims: Whether the open window's batches are padded only to their own longest rows.
        reasons: For training and for validation, why its batches are left as they are from now
            on. They are part of the trial's state.
    """

    def __init__(
        self, estimator: Estimator, signature: Signature, sharing: Sharing, keeps_outputs: bool
    ) -> None:
        self._estimator, self._sharing, self._keeps_outputs = estimator, sharing, keeps_outputs
        self._lengths = Lengths(estimator, signature)
        self.trims = False
        self.reasons: dict[bool, str] = {}
        self._places: list[Array] = []

    def open(self, visit: Visit, may_sort: bool, wants_outputs: bool) -> Visit:
        """Give the visit with its rows in the order to take them.

        Args:
            visit: A hop's.
            may_sort: Whether the loss and the metrics are the same over any batches of the rows.
            wants_outputs: Whether its predictions are kept, and so must not vary in shape.
        """
        self.trims, self._places = False, []
        if visit.training and self._estimator.group_by_length:
            return replace(visit, arrange=partial(self._group, visit))
        if self._keeps_outputs or not (self._lengths.can_trim or self._estimator.collate_fn):
            return visit
        may_sort &= visit.hop.kind == "validate" and bool(self._sharing.settings.fuse)
        return replace(visit, arrange=partial(self._arrange, visit, may_sort, wants_outputs))

    def trim(self, arrays: list[Array]) -> list[Array]:
        """Cut what a batch of the open window can do without."""
        return self._lengths.trim(arrays) if self.trims else arrays

    def restore_order(self, parts: list[Predicted]) -> list[Predicted]:
        """Put the predictions for all batches of the last visit back in the order of its rows."""
        if not (parts and self._places):
            return parts
        places = np.concatenate(self._places)
        return [joined(parts).take(places.argsort())] if (np.diff(places) < 0).any() else parts

    def _group(self, visit: Visit, window: Window) -> Window:
        lengths = self._lengths.measure(window.arrays, must_know=True)
        if lengths is None:
            raise ConfigError(
                "group_by_length needs rows that have a length, such as a column of text or of "
                "ragged arrays. These have none, so leave it out."
            )
        places = group_rows(lengths[window.order], visit.batch_size, visit.loader.layout.train.rows)
        window = replace(window, order=window.order[places])
        self.trims = self._may_trim(visit, window, lengths)
        return window

    def _arrange(self, visit: Visit, may_sort: bool, wants_outputs: bool, window: Window) -> Window:
        places, self.trims = np.arange(len(window.order)), False
        is_open = (self._lengths.can_trim or may_sort) and visit.training not in self.reasons
        lengths = self._lengths.measure(window.arrays) if is_open else None
        if lengths is not None:
            order = sort_rows(lengths[window.order], visit.batch_size) if may_sort else None
            arranged = window if order is None else replace(window, order=window.order[order])
            self.trims = self._may_trim(visit, arranged, lengths)
            if order is not None and (self.trims or self._may_sort(window, lengths, wants_outputs)):
                places, window = order, arranged
        self._places.append(places + sum(map(len, self._places)))
        return window

    def _may_sort(self, window: Window, lengths: Array, wants_outputs: bool) -> bool:
        """Whether a `collate_fn`'s batches give each row the same score in any company."""
        if not self._estimator.collate_fn:
            return False
        pair = pick_extremes(window.arrays, window.order, lengths)
        draws = self._lengths.collating_draws(pair)
        if draws or not self._lengths.is_padding_harmless(pair, is_scored=not wants_outputs):
            self.reasons[False] = _SENSITIVE
        return False not in self.reasons

    def _may_trim(self, visit: Visit, window: Window, lengths: Array) -> bool:
        estimator, training, rows = self._estimator, visit.training, window.order
        if not self._lengths.can_trim or self._keeps_outputs or training in self.reasons:
            return False
        steps = count_steps(lengths[rows], visit.batch_size)
        if len(rows) < 2 or steps == len(rows) * self._lengths.width:
            return False
        has_norm = any(map(is_batch_norm, estimator.model.modules()))
        if training and (estimator.augment_fn or has_norm):
            reason = "an augment_fn or batch norm sees their padding"
        elif self._lengths.is_padding_harmless(pick_extremes(window.arrays, rows, lengths)):
            return True
        else:
            reason = _SENSITIVE
        self.reasons[training] = reason
        self._sharing.say(f"Ragged rows are padded to the table's longest, because {reason}.")
        return False


def group_rows(lengths: Array, batch_size: int, all_rows: int) -> Array:
    """Order shuffled rows as transformers' `LengthGroupedSampler` does, for a table of `all_rows`.

    Each run of batches is sorted, and the longest row comes first, to run out of memory early.
    """
    run = batch_size * min(max(1, all_rows // (4 * batch_size)), _MOST_SORTED)
    places = np.lexsort((-lengths, np.arange(len(lengths)) // run))
    longest = int(lengths[places].argmax())
    places[[0, longest]] = places[[longest, 0]]
    return places
