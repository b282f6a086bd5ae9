"""Rows as a `tf.data.Dataset`, on their way through a `transformation_fn` to batches."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from cerebro.data.loading.loader import Window
from cerebro.errors import ConfigError
from cerebro.keras.backends.tensorflow import graphs, internals
from cerebro.models.signature import Signature

Function = Callable[[Any], Any]


def zeros(signature: Signature, rows: int) -> Any:
    return signature.nest([tf.zeros((rows, *wire.shape), wire.dtype) for wire in signature.wires])


def rows_of(
    signature: Signature, windows: Iterator[Window], small: bool, failures: list[Exception]
) -> Any:
    """The rows, one by one. Errors in reading go to `failures`: TensorFlow would wrap them."""
    if small:  # a generator takes longer to set up than such a partition takes to train on
        found = [
            graphs.take(
                signature.nest(graphs.tensors(window.arrays, signature.wires)), window.order
            )
            for window in windows
        ]
        return tf.data.Dataset.from_tensor_slices(found[0] if found else zeros(signature, 0))

    def generate() -> Iterator[tuple[Any, ...]]:
        try:
            for window in windows:
                yield tuple(array[window.order] for array in window.arrays)
        except Exception as error:
            failures.append(error)

    specs = tuple(tf.TensorSpec((None, *wire.shape), wire.dtype) for wire in signature.wires)
    return tf.data.Dataset.from_generator(generate, output_signature=specs).flat_map(
        lambda *parts: tf.data.Dataset.from_tensor_slices(signature.nest(parts))
    )


def transformed(function: Function, rows: Any, seed: int) -> Any:
    """The dataset that `function` makes of `rows`, a nest of tensors or a dataset."""
    internals.seed_datasets(seed)
    if not isinstance(rows, tf.data.Dataset):
        rows = tf.data.Dataset.from_tensor_slices(rows)
    return checked("transformation_fn", function(rows))


def checked(name: str, dataset: Any) -> Any:
    """What the function of that name has returned, if it can be trained on."""
    if not isinstance(dataset, tf.data.Dataset):
        raise ConfigError(f"{name} must return a tf.data.Dataset; got {dataset!r}.")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ConfigError(
            f"{name} returned an endless dataset, so no epoch would end. Remove repeat()."
        )
    return dataset


def batches(dataset: Any, signature: Signature, batch_size: int) -> Any:
    """Batches of transformed rows, with each label in its output's shape where it fits that."""

    def conform(*row: Any) -> Any:
        labels = keras.tree.flatten(row[1]) if len(row) > 1 else []
        if len(labels) != len(signature.outputs):
            return row if len(row) > 1 else row[0]
        for number, (label, output) in enumerate(zip(labels, signature.outputs, strict=True)):
            if label is None or label.shape.rank != 1 or len(output.shape) != 1:
                continue
            if output.shape == (1,):
                labels[number] = tf.cast(label[:, None], keras.config.floatx())
            elif output.task == "categorical":
                labels[number] = _one_hot(label, output.shape[0])
        return row[0], keras.tree.pack_sequence_as(row[1], labels), *row[2:]

    options = tf.data.Options()
    options.deterministic = True
    options.autotune.enabled = False  # its thread outlives the iterator, and slows short hops
    return dataset.batch(batch_size).map(conform).with_options(options)


def _one_hot(labels: Any, classes: Any) -> Any:
    """Unlike `tf.one_hot` alone, it fails on a label that is no class."""
    rows = tf.one_hot(tf.cast(labels, "int64"), classes, dtype=keras.config.floatx())
    fitting = tf.cast(tf.argmax(rows, axis=1), labels.dtype) == labels
    tf.debugging.Assert(
        tf.reduce_all(fitting), [f"Labels must be from 0 to {classes - 1}:", labels]
    )
    return rows
