"""Comparing two batches that a `collate_fn` has made of the same rows."""

from collections import Counter
from typing import Any

import torch

from cerebro.torch import internals
from cerebro.torch.tensors import on_cpu, to_array


def rotate(rows: int) -> list[int]:
    """Gives another order for so many rows, in which even a reversal or a roll of them shows.

    That is why the last row stays where it is, and why two rows get a third.
    """
    return [1, 0, 0] if rows == 2 else [*range(1, rows - 1), 0, rows - 1]


def keeps_order(batch: Any, rotated: Any, rows: int) -> bool:
    """Whether every part of the batch has followed its rows into the order of `rotate`."""
    pairs = _pair_leaves(batch, rotated)
    return bool(pairs) and all(_is_shared(*pair) or _follows(*pair, rows) for pair in pairs)


def moves_rows(batch: Any, rotated: Any, rows: int) -> bool:
    """Whether a tensor has the same rows in an order of its own, and none shows otherwise.

    A tensor whose rows are all alike, or are drawn at random, shows nothing either way.
    """
    moved = False
    for one, other in _pair_leaves(batch, rotated):
        if isinstance(one, torch.Tensor) and one.shape[:1] == (rows,):
            distinct = set(_list_rows(one))
            if not _follows(one, other, rows):
                moved |= distinct == set(_list_rows(other))
            elif len(distinct) > 1:
                return False
    return moved


def is_reordered(tensor: Any, other: Any) -> bool:
    """Whether `other` is a tensor with the same rows in another order."""
    if not isinstance(other, torch.Tensor) or other.shape != tensor.shape:
        return False
    ones, others = _list_rows(tensor), _list_rows(other)
    return ones != others and sorted(ones) == sorted(others)


def have_same_rows(batch: Any, other: Any, rows: int) -> bool:
    """Whether the two batches' tensors are equal but for the order of their rows."""

    def count(tensor: Any) -> Counter[bytes]:
        return Counter(_list_rows(tensor if tensor.shape[:1] == (rows,) else tensor.flatten()))

    tensors = [pair for pair in _pair_leaves(batch, other) if isinstance(pair[0], torch.Tensor)]
    return all(torch.equal(one, two) or count(one) == count(two) for one, two in tensors)


def _pair_leaves(batch: Any, other: Any) -> list[tuple[Any, Any]]:
    """Pairs the leaves of two batches, with sparse tensors made dense; none if they nest apart."""
    (ones, nesting), (others, other_nesting) = (
        internals.flatten(on_cpu(each)) for each in (batch, other)
    )
    if nesting != other_nesting:
        return []
    return [(_densify(one), _densify(two)) for one, two in zip(ones, others, strict=True)]


def _densify(leaf: Any) -> Any:
    is_sparse = isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided
    return leaf.to_dense() if is_sparse else leaf


def _is_shared(one: Any, other: Any) -> bool:
    """Whether a leaf is the same in both batches, and is too small to tell of their rows."""
    if isinstance(one, torch.Tensor):
        return bool(one.numel() == 1 and torch.equal(one, other))
    return isinstance(one, bool | int | float | str | None) and bool(one == other)


def _follows(one: Any, other: Any, rows: int) -> bool:
    """Whether `other` is `one` with its rows rotated. They may lie along the second axis."""
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return False
    for axis in (axis for axis, size in enumerate(one.shape[:2]) if size == rows):
        expected = one.index_select(axis, torch.tensor(rotate(rows)))
        is_alike = (expected.shape, expected.dtype) == (other.shape, other.dtype)
        if is_alike and torch.allclose(expected, other, 1e-6, 1e-7, equal_nan=True):
            return True
    return False


def _list_rows(tensor: Any) -> list[bytes]:
    return [row.tobytes() for row in to_array(torch.atleast_1d(tensor))]
