"""Telling whether two trials were scored on the same labels, however those were batched."""

from typing import Any, NamedTuple

_ONE = 0x3F80  # the upper half of 1.0 as a float32


class LabelCount(NamedTuple):
    """Sums over the labels that a loss counts. Two counts add up field by field.

    Attributes:
        weighty: How many of them have a weight other than zero.
        labels: A digest of their values, of which the lowest 32 bits hold.
        weights: Likewise of their weights. It is 0 if all are 1.
    """

    weighty: int
    labels: int
    weights: int


def digest_terms(label_bits: Any, weight_bits: Any) -> tuple[Any, Any]:
    """What each label adds to the two digests, in the tensors of any library.

    The arguments are float32 values viewed as int32. Only the upper half of each is used, so that
    a difference in rounding is seldom one in the digest.
    """
    labels, weights = label_bits // 65536, weight_bits // 65536
    mixed = (labels * 40503 + 1) * (labels * 30011 + 7)
    return mixed, mixed * (weights - _ONE)
