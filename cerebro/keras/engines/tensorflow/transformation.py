"""Running a user's `transformation_fn`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cerebro.data.decoding import Array
from cerebro.data.feed import Window
from cerebro.data.wiring import Port
from cerebro.errors import ConfigError, DataError
from cerebro.keras.engines.tensorflow import graphs, internals
from cerebro.keras.signature import Signature

Function = Callable[[Any], Any]


class DatasetTransformation:
    def __init__(self, function: Function, signature: Signature) -> None:
        self._function = function
        self._signature = signature

    def refuse_batches(self, port: Port) -> None:
        shape = keras.tree.flatten(self._input_specs())[0].shape
        if port.shape is not None and shape.rank == len(port.shape) + 1 and shape[0] is None:
            raise ConfigError(
                f"transformation_fn gives inputs of shape {shape}, and the model takes rows of "
                f"{port.shape}. Leave the rows unbatched, and set the Estimator's batch_size."
            )

    def symbolic_inputs(self) -> Any:
        return keras.tree.map_structure(
            lambda spec: keras.KerasTensor((None, *spec.shape), spec.dtype.name),
            self._input_specs(),
        )

    def batch_spec(self) -> Any:
        return batches(self._of_one_row(), self._signature, 2).element_spec

    @contextmanager
    def batches(
        self, windows: Iterator[Window], small: bool, size: int, seed: int, spare: set[int]
    ) -> Iterator[Any]:
        failures: list[Exception] = []
        rows = _rows(self._signature, windows, small, failures)
        dataset = transformed(self._function, rows, seed)
        internals.seed_layers_in(dataset, seed, spare)
        yield batches(dataset, self._signature, size)
        if failures:
            raise failures[0]

    def first_inputs(self, arrays: list[Array], rows: int) -> Any:
        dataset = transformed(self._function, self._signature.nest(arrays), 0)
        batch = next(iter(batches(dataset, self._signature, rows)), None)
        return None if batch is None else keras.utils.unpack_x_y_sample_weight(batch)[0]

    def inputs_row_by_row(self, arrays: list[Array]) -> Any:
        return inputs_row_by_row(self._function, self._signature, arrays)

    def check_row_by_row(self, arrays: list[Array]) -> None:
        check_row_by_row(self._function, self._signature, arrays)

    def _of_one_row(self) -> Any:
        return transformed(self._function, _zeros(self._signature, 1), 0)

    def _input_specs(self) -> Any:
        return keras.utils.unpack_x_y_sample_weight(self._of_one_row().element_spec)[0]


def _zeros(signature: Signature, rows: int) -> Any:
    return signature.nest([tf.zeros((rows, *wire.shape), wire.dtype) for wire in signature.wires])


def _rows(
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
        return tf.data.Dataset.from_tensor_slices(found[0] if found else _zeros(signature, 0))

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
    dataset = function(rows)
    if not isinstance(dataset, tf.data.Dataset):
        raise ConfigError(f"transformation_fn must return a tf.data.Dataset; got {dataset!r}.")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ConfigError(
            "transformation_fn returned an endless dataset, so no epoch would end. Remove repeat()."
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


def check_row_by_row(function: Function, signature: Signature, tensors: list[Any]) -> None:
    """Refuse a function whose result for a row depends on its label or on other rows."""
    alone = keras.tree.flatten(inputs_row_by_row(function, signature, tensors))
    rows = _with_labels(signature, tensors, 0)

    def differs(others: Any, order: Callable[[Any], Any] = np.asarray) -> bool:
        pairs = zip(map(order, alone), map(order, keras.tree.flatten(others)), strict=True)
        return not all(a.shape == b.shape and _close(a, b) for a, b in pairs)

    if differs(_each_alone(function, rows, 1)[1]):
        return  # it draws random numbers, so two results cannot be compared
    if differs(_each_alone(function, _with_labels(signature, tensors, 1), 0)[1]):
        raise _refusal("uses the labels to make the inputs")
    together = _gathered(transformed(function, rows, 0).map(lambda *row: row[0]))
    if differs(together, lambda values: np.sort(values, axis=0)):
        raise _refusal("combines several rows")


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


def _each_alone(function: Function, rows: Any, seed: int) -> Any:
    def one(number: Any, row: Any) -> Any:
        return function(tf.data.Dataset.from_tensors(row)).map(lambda *out: (number, out[0]))

    internals.seed_datasets(seed)
    dataset = tf.data.Dataset.from_tensor_slices(rows).enumerate().flat_map(one)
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
