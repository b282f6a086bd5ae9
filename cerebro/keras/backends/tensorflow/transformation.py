"""Running a user's `transformation_fn` and `augment_fn`, which map a `tf.data.Dataset` of rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from cerebro.checks import listed
from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Port
from cerebro.errors import ConfigError
from cerebro.keras.backends.tensorflow import graphs, internals
from cerebro.keras.backends.tensorflow.row_by_row import RowByRow


class Transformation(RowByRow):
    """A user's function, for rows of one signature, with its results in batches."""

    def refuse_batches(self, port: Port) -> None:
        """Raises a ConfigError if the function gives batches, where the port takes rows."""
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
        return self._batch(self._trace(), 2).element_spec

    @contextmanager
    def batches(
        self, windows: Iterator[Window], small: bool, size: int, seed: int, spare: set[int]
    ) -> Iterator[Any]:
        """The dataset of batches, for `Loop.over_batches`.

        It reseeds random layers, but for the variables in `spare`. `small` means one window.
        """
        failures: list[Exception] = []
        rows = self._read_small(windows) if small else self._stream(windows, failures)
        dataset = self._apply(rows, seed)
        internals.seed_layers_in(dataset, seed, spare)
        yield self._batch(dataset, size)
        if failures:
            raise failures[0]

    def first_batch(self, arrays: list[Array], rows: int) -> Any:
        """The first batch that it makes of these rows; None if no row is left."""
        return next(iter(self._batch(self._apply(self._slice(arrays), 0), rows)), None)

    def first_inputs(self, arrays: list[Array], rows: int) -> Any:
        """The model's inputs in the first batch; None if no row is left."""
        return keras.utils.unpack_x_y_sample_weight(self.first_batch(arrays, rows))[0]

    def then(self, augment_fn: Callable[[Any], Any]) -> "Transformation":
        """Chains an `augment_fn` to the function."""

        def both(rows: Any) -> Any:
            return _require_dataset("augment_fn", augment_fn(self._function(rows)))

        augmented = Transformation(both, self._signature)
        before, after = (keras.tree.flatten(each._input_specs()) for each in (self, augmented))
        if [spec.shape.rank for spec in before] != [spec.shape.rank for spec in after]:
            shapes = [listed(tuple(spec.shape) for spec in specs) for specs in (before, after)]
            raise ConfigError(
                f"augment_fn turns inputs of shape {shapes[0]} into {shapes[1]}, but validation "
                "skips it. Leave the rows unbatched, and reshape them in transformation_fn."
            )
        return augmented

    def _trace(self) -> Any:
        """Makes a dataset that tells its types and shapes, and is never run."""
        return _require_dataset("transformation_fn", self._apply(self._slice_zeros(1), 0))

    def _input_specs(self) -> Any:
        return keras.utils.unpack_x_y_sample_weight(self._trace().element_spec)[0]

    def _slice_zeros(self, rows: int) -> Any:
        return self._slice([tf.zeros((rows, *w.shape), w.dtype) for w in self._signature.wires])

    def _read_small(self, windows: Iterator[Window]) -> Any:
        """Takes one window's rows. A generator would take longer to set up than they to train."""
        wires = self._signature.wires
        found = [graphs.take(graphs.tensors(each.arrays, wires), each.order) for each in windows]
        return self._slice(found[0]) if found else self._slice_zeros(0)

    def _stream(self, windows: Iterator[Window], failures: list[Exception]) -> Any:
        """Streams the rows. Errors in reading go to `failures`: TensorFlow would wrap them."""

        def generate() -> Iterator[tuple[Any, ...]]:
            try:
                for window in windows:
                    yield tuple(array[window.order] for array in window.arrays)
            except Exception as error:
                failures.append(error)

        specs = tuple(tf.TensorSpec((None, *w.shape), w.dtype) for w in self._signature.wires)
        parts = tf.data.Dataset.from_generator(generate, output_signature=specs)
        return parts.flat_map(lambda *tensors: self._slice(tensors))

    def _batch(self, dataset: Any, size: int) -> Any:
        """Batches the function's rows, with each label in its output's shape where it fits that."""
        outputs = self._signature.outputs

        def conform(*row: Any) -> Any:
            labels = keras.tree.flatten(row[1]) if len(row) > 1 else []
            if len(labels) != len(outputs):
                return row if len(row) > 1 else row[0]
            for number, (label, output) in enumerate(zip(labels, outputs, strict=True)):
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
        return dataset.batch(size).map(conform).with_options(options)


def _require_dataset(name: str, dataset: Any) -> Any:
    """Passes on what the function of that name has returned, if it can be trained on."""
    if not isinstance(dataset, tf.data.Dataset):
        raise ConfigError(f"{name} must return a tf.data.Dataset; got {dataset!r}.")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ConfigError(
            f"{name} returned an endless dataset, so no epoch would end. Remove repeat()."
        )
    return dataset


def _one_hot(labels: Any, classes: Any) -> Any:
    """Encodes labels. Unlike `tf.one_hot` alone, it fails on one that is no class."""
    rows = tf.one_hot(tf.cast(labels, "int64"), classes, dtype=keras.config.floatx())
    fitting = tf.cast(tf.argmax(rows, axis=1), labels.dtype) == labels
    tf.debugging.Assert(
        tf.reduce_all(fitting), [f"Labels must be from 0 to {classes - 1}:", labels]
    )
    return rows
