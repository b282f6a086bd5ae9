"""Telling whether two trials were scored on the same labels, however those were batched."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import PADDING

_ONE = 0x3F80  # the upper half of 1.0 as a float32


class LabelCount(NamedTuple):
    """Sums over the labels that a loss counts. One-hot labels count as their class numbers.

    Attributes:
        weighty: How many of them have a weight other than zero.
        labels: A digest of their values, of which the lowest 32 bits hold.
        weights: Likewise of their weights. It is 0 if all are 1.
    """

    weighty: int
    labels: int
    weights: int


def add_counts(counts: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    """The sums of these counts' fields, as a checkpoint keeps them. With no count it is empty."""
    return tuple(map(sum, zip(*filter(None, counts), strict=True)))


def count_array(labels: Array, weights: Array | None, ignored: int = PADDING) -> LabelCount:
    """Counts all labels but NaN, -100 and `ignored`. `weights` span their first axes."""
    labels = np.atleast_1d(labels.astype("float32"))
    of_labels = np.ones_like(labels)
    if weights is not None:
        weights = weights[:, 0] if weights.shape[1:] == (1,) else weights
        if weights.shape == labels.shape[: weights.ndim]:
            of_labels *= weights.reshape(weights.shape + (1,) * (labels.ndim - weights.ndim))
    counted = ~np.isnan(labels) & (labels != PADDING) & (labels != ignored)
    terms = digest_terms(labels[counted].view("int32"), of_labels[counted].view("int32"))
    return LabelCount(int(np.count_nonzero(of_labels[counted])), *(int(t.sum()) for t in terms))


def digest_terms(label_bits: Any, weight_bits: Any) -> tuple[Any, Any]:
    """What each label adds to the two digests, in the tensors of any library.

    The arguments are float32 values viewed as int32. Only the upper half of each is used, so that
    a difference in rounding is seldom one in the digest.
    """
    labels, weights = label_bits // 65536, weight_bits // 65536
    mixed = (labels * 40503 + 1) * (labels * 30011 + 7)
    return mixed, mixed * (weights - _ONE)
