"""A `transformation_fn` in `transform`, where each prediction must stay with its row."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cerebro.errors import DataError
from cerebro.keras.backends.tensorflow import internals
from cerebro.keras.backends.tensorflow.datasets import Function, transformed
from cerebro.models.signature import Signature

_RANDOM = (
    "transformation_fn draws random numbers, and it also runs in validation and in transform, so "
    "scores and predictions vary by chance. Move its random part to augment_fn, which runs in "
    "training only."
)


def inputs_row_by_row(function: Function, signature: Signature, tensors: list[Any]) -> Any:
    """The model's inputs for these rows, in their order, whatever order `function` would leave.

    `tensors` holds the inputs' wires only. The function meets each row alone, so it cannot move
    one; labels are zeros, since a table to predict need not have any.
    """
    count = len(tensors[0])
    try:
        numbers, inputs = _each_alone(function, _with_labels(signature, tensors, 0), 0)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise _refusal(f"fails on one row at a time ({error})") from error
    if not np.array_equal(numbers, np.arange(count)):
        raise _refusal("drops or adds rows")
    return inputs


def inputs_in_graph(function: Function, signature: Signature, tensors: list[Any]) -> Any:
    """As `inputs_row_by_row`, within a graph. That fails if `function` drops or adds a row."""
    count = tf.shape(tensors[0], tf.int64)[0]
    labels = [tf.zeros((count, *w.shape), w.dtype) for w in signature.wires[len(tensors) :]]
    with internals.autograph_as_when_eager():
        dataset = _numbered(function, signature.nest([*tensors, *labels]))
    numbers, inputs = dataset.batch(count + 1).take(1).get_single_element()
    kept = tf.size(numbers, tf.int64) == count
    tf.raw_ops.Assert(
        condition=kept & tf.reduce_all(numbers == tf.range(tf.size(numbers, tf.int64))),
        data=["transformation_fn drops or adds rows, so a prediction would lose its row."],
    )
    return inputs


def check_row_by_row(function: Function, signature: Signature, tensors: list[Any]) -> None:
    """Refuse a function whose result for a row depends on its label or on other rows."""
    alone = keras.tree.flatten(inputs_row_by_row(function, signature, tensors))
    rows = _with_labels(signature, tensors, 0)

    def differs(others: Any, order: Callable[[Any], Any] = np.asarray) -> bool:
        pairs = zip(map(order, alone), map(order, keras.tree.flatten(others)), strict=True)
        return not all(a.shape == b.shape and _close(a, b) for a, b in pairs)

    if differs(_each_alone(function, rows, 1)[1]):
        warnings.warn(_RANDOM, stacklevel=1)
        return  # since two results cannot be compared
    if differs(_each_alone(function, _with_labels(signature, tensors, 1), 0)[1]):
        raise _refusal("uses the labels to make the inputs")
    together = _gathered(transformed(function, rows, 0).map(lambda *row: row[0]))
    if differs(together, lambda values: np.sort(values, axis=0)):
        raise _refusal("combines several rows")


def warn_if_random(function: Function, signature: Signature, tensors: list[Any]) -> None:
    """Warns if two seeds give other inputs. Another order of the same rows does not count."""

    def inputs(seed: int) -> list[Any]:
        dataset = transformed(function, signature.nest(tensors), seed)
        internals.seed_layers_in(dataset, seed, set())
        batch = next(dataset.batch(4096).as_numpy_iterator(), ())
        first = batch[0] if batch and isinstance(batch, tuple) else batch
        return [np.sort(leaf, axis=0) for leaf in keras.tree.flatten(first)]

    one, other = inputs(0), inputs(1)
    pairs = zip(one, other, strict=False)
    if len(one) != len(other) or not all(a.shape == b.shape and _close(a, b) for a, b in pairs):
        warnings.warn(_RANDOM, stacklevel=1)


def _close(one: Any, other: Any) -> bool:
    if one.dtype.kind != "f":
        return bool(np.array_equal(one, other))
    return bool(np.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True))


def _with_labels(signature: Signature, tensors: list[Any], value: int) -> Any:
    wires = signature.wires[len(tensors) :]
    labels = [np.full((len(tensors[0]), *wire.shape), value) for wire in wires]
    labels = [
        a.astype(w.dtype.replace("string", "bytes")) for a, w in zip(labels, wires, strict=True)
    ]
    return signature.nest([*tensors, *labels])


def _numbered(function: Function, rows: Any) -> Any:
    """A dataset of each row's number and its inputs, from `function` on that row alone."""

    def one(number: Any, row: Any) -> Any:
        return function(tf.data.Dataset.from_tensors(row)).map(lambda *out: (number, out[0]))

    return tf.data.Dataset.from_tensor_slices(rows).enumerate().flat_map(one)


def _each_alone(function: Function, rows: Any, seed: int) -> Any:
    internals.seed_datasets(seed)
    dataset = _numbered(function, rows)
    internals.seed_layers_in(dataset, seed, set())
    return _gathered(dataset)


def _gathered(dataset: Any) -> Any:
    whole = list(dataset.batch(4096).as_numpy_iterator())
    if not whole:
        raise _refusal("drops rows")
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *whole)


def _refusal(why: str) -> DataError:
    return DataError(
        f"transform cannot keep each prediction with its row, because transformation_fn {why}. "
        "Prepare the inputs yourself, and call .keras().predict on them."
    )
