"""Counting the labels of a validation partition that a PyTorch trial is scored on."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import PADDING
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches
from cerebro.torch.binding import task_of
from cerebro.torch.columns.padding import Padding
from cerebro.torch.estimator import Estimator
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import to_numbers
from cerebro.training.label_digests import digest_terms
from cerebro.training.visit import Visit


def count_labels(estimator: Estimator, signature: Signature, visit: Visit) -> tuple[int, ...]:
    """The fields of a `LabelCount`, or none if the batches have no labels. No model runs."""
    padding, counts = Padding(signature), []
    with Generators.seeded(visit.seed("generators")).in_use():
        for inputs, labels, weights in _batches(estimator, signature, visit):
            if padding and weights is not None:
                weights = padding.by_step(weights, labels)
            for tensor in label_tensors(inputs, labels):
                counts.append(_count(estimator.loss, tensor, weights))
    return tuple(map(sum, zip(*counts, strict=True)))


def label_tensors(inputs: Any, labels: Any) -> list[Any]:
    """A batch's labels. With none of their own, they are where Hugging Face's models take them."""
    if labels is None and isinstance(inputs, Mapping):
        labels = inputs.get("labels")
    if isinstance(labels, Mapping):
        labels = list(labels.values())
    if isinstance(labels, list | tuple):
        return [tensor for each in labels for tensor in label_tensors(None, each)]
    return [labels] if isinstance(labels, torch.Tensor) else []


def _batches(estimator: Estimator, signature: Signature, visit: Visit) -> Iterator[Any]:
    """A `collate_fn` may pad sequences with any value, so their rows are collated one by one."""
    batches = Batches(signature, estimator.collate_fn)
    is_ragged = any(wire.lengths or wire.dtype == "string" for wire in signature.wires)
    for arrays in visit.batches():
        rows, made = len(arrays[0]), [batches.on_host([array.copy() for array in arrays])]
        several = [each for each in label_tensors(*made[0][:2]) if each.numel() != rows]
        if estimator.collate_fn and any(is_ragged or not t.is_floating_point() for t in several):
            with suppress(Exception):  # it may need a row's neighbours
                made = [batches.on_host([array[[n]] for array in arrays]) for n in range(rows)]
        yield from made


def _count(loss: Any, tensor: Any, weights: Any) -> tuple[int, ...]:
    """One-hot labels count as their class numbers."""
    labels = np.atleast_1d(to_numbers(tensor).astype("float32"))
    is_soft = task_of(loss)[0] == "sparse" and tensor.is_floating_point() and labels.ndim == 2
    if is_soft and np.allclose(labels.sum(1), 1):
        labels = labels.argmax(1).astype("float32")
    counted = ~(
        np.isnan(labels) | np.isin(labels, (PADDING, getattr(loss, "ignore_index", PADDING)))
    )
    of_labels = _weights_of(labels, weights)[counted]
    terms = digest_terms(labels[counted].view("int32"), of_labels.view("int32"))
    return int(np.count_nonzero(of_labels)), *(int(each.sum()) for each in terms)


def _weights_of(labels: Array, weights: Any) -> Array:
    """A weight for each label, from those that span the labels' first axes."""
    ones = np.ones_like(labels)
    if weights is None:
        return ones
    given = to_numbers(weights).astype("float32")
    given = given[:, 0] if given.shape[1:] == (1,) else given
    if given.shape != labels.shape[: given.ndim]:
        return ones
    return np.asarray(ones * given.reshape(given.shape + (1,) * (labels.ndim - given.ndim)))
