"""A `transformation_fn` on each row alone, as in `transform`, and the checks of what it does."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError, DataError
from cerebro.keras.backends.tensorflow import internals
from cerebro.models.signature import Signature

_RANDOM = (
    "transformation_fn draws random numbers, and it also runs in validation and in transform, so "
    "scores and predictions vary by chance. Move its random part to augment_fn, which runs in "
    "training only."
)
_CHECKED_ROWS = 32


class RowByRow:
    """A user's function that meets each row alone, so that it cannot move one.

    A table to predict need not have labels, so the function then gets zeros for those.
    """

    def __init__(self, function: Callable[[Any], Any], signature: Signature) -> None:
        self._function = function
        self._signature = signature

    def inputs_row_by_row(self, features: list[Array]) -> Any:
        """The model's inputs for these rows, in their order."""
        try:
            numbers, inputs = self._run_alone(self._add_labels(features, 0))
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise _refuse(f"fails on one row at a time ({error})") from error
        if not np.array_equal(numbers, np.arange(len(features[0]))):
            raise _refuse("drops or adds rows")
        return inputs

    def inputs_in_graph(self, features: list[Any]) -> Any:
        """Makes the model's inputs within a graph, which fails if a row is dropped or added."""
        count, wires = tf.shape(features[0], tf.int64)[0], self._signature.wires
        labels = [tf.zeros((count, *wire.shape), wire.dtype) for wire in wires[len(features) :]]
        with internals.autograph_as_when_eager():
            dataset = self._number([*features, *labels])
        numbers, inputs = dataset.batch(count + 1).take(1).get_single_element()
        kept = tf.size(numbers, tf.int64) == count
        tf.raw_ops.Assert(
            condition=kept & tf.reduce_all(numbers == tf.range(tf.size(numbers, tf.int64))),
            data=["transformation_fn drops or adds rows, so a prediction would lose its row."],
        )
        return inputs

    def check_row_by_row(self, features: list[Array]) -> None:
        """Refuses to predict if the result for a row depends on its label or on other rows."""
        alone, rows = self.inputs_row_by_row(features), self._add_labels(features, 0)
        if self._is_random(rows):
            warnings.warn(_RANDOM, stacklevel=1)
        elif _differ(alone, self._run_alone(self._add_labels(features, 1))[1]):
            raise _refuse("uses the labels to make the inputs")
        elif _differ(alone, self._run_together(rows, 0)[0], in_any_order=True):
            raise _refuse("combines several rows")

    def check_scoring(self, rows: list[Array]) -> None:
        """Refuses a function that is random, or shows the model its labels, on these real rows.

        A model that reconstructs its features may get noise, and a decoder the steps of its labels.
        """
        signature, first = self._signature, len(self._signature.input_wires)
        places = range(len(rows))[first : signature.weights]
        labels = {name for place in places for name in signature.wires[place].columns}
        if labels.issubset(signature.input_columns):
            return
        if self._is_random([array[:_CHECKED_ROWS] for array in rows]):
            raise ConfigError(_RANDOM)
        has_steps = {output.labels for output in signature.outputs if len(output.shape) > 1}
        for place in places:
            if signature.wires[place].columns not in has_steps and self._is_shown(rows, place):
                raise ConfigError(
                    "transformation_fn uses the labels to make the inputs, so the model would be "
                    "shown the answer. If it only augments the rows, make it the augment_fn."
                )

    def _is_random(self, rows: list[Array]) -> bool:
        """Whether two seeds give other rows. Another order of the same rows does not count."""
        return _differ(self._run_together(rows, 0), self._run_together(rows, 1), in_any_order=True)

    def _is_shown(self, rows: list[Array], place: int) -> bool:
        """Whether both inputs and labels change when rows swap their values of that wire."""
        unlike = {repr(label): number for number, label in enumerate(rows[place].tolist())}
        chosen = np.resize([*unlike.values(), *range(len(rows[place]))], _CHECKED_ROWS)
        rows = [array[chosen] for array in rows]
        swapped = [*rows[:place], np.roll(rows[place], 1, axis=0), *rows[place + 1 :]]

        def changes(part: int) -> bool:
            (numbers, one), (others, other) = (self._run_alone(r, part) for r in (rows, swapped))
            _, ours, theirs = np.intersect1d(numbers, others, return_indices=True)  # it may filter
            pairs = zip(keras.tree.flatten(one), keras.tree.flatten(other), strict=True)
            return any(_differ(a[ours], b[theirs]) for a, b in pairs if a is not None)

        try:
            return changes(0) and changes(1)
        except Exception:  # it gives no labels; or needs its rows together, as transform will say
            return False

    def _slice(self, arrays: Sequence[Any]) -> Any:
        return tf.data.Dataset.from_tensor_slices(self._signature.nest(arrays))

    def _apply(self, rows: Any, seed: int) -> Any:
        internals.seed_datasets(seed)
        return self._function(rows)

    def _add_labels(self, features: list[Array], value: int) -> list[Array]:
        labels = [
            np.full((len(features[0]), *w.shape), value).astype(w.dtype.replace("string", "bytes"))
            for w in self._signature.wires[len(features) :]
        ]
        return [*features, *labels]

    def _number(self, arrays: list[Any], part: int = 0) -> Any:
        """Makes a dataset of each row's number and its inputs; or, as `part` 1, its labels."""
        function = self._function

        def one(number: Any, row: Any) -> Any:
            return function(tf.data.Dataset.from_tensors(row)).map(lambda *out: (number, out[part]))

        return self._slice(arrays).enumerate().flat_map(one)

    def _run_alone(self, rows: list[Array], part: int = 0) -> Any:
        internals.seed_datasets(0)
        return _gather(self._number(rows, part), 0) or ([], None)

    def _run_together(self, rows: list[Array], seed: int) -> Any:
        return _gather(self._apply(self._slice(rows), seed).map(lambda *row: row), seed) or [None]


def _gather(dataset: Any, seed: int) -> Any:
    """Reads a dataset into arrays; None if it has no rows."""
    internals.seed_layers_in(dataset, seed, set())
    parts = list(dataset.batch(4096).as_numpy_iterator())
    if len(parts) < 2:
        return parts[0] if parts else None
    return keras.tree.map_structure(lambda *each: np.concatenate(each), *parts)


def _differ(one: Any, other: Any, in_any_order: bool = False) -> bool:
    """Whether two nests of arrays differ by more than rounding."""
    ours, theirs = (
        [a for a in keras.tree.flatten(n) if type(a) is np.ndarray] for n in (one, other)
    )
    if [array.shape for array in ours] != [array.shape for array in theirs]:
        return True
    if in_any_order:
        ours, theirs = ([np.sort(array, axis=0) for array in each] for each in (ours, theirs))
    return not all(map(_are_close, ours, theirs))


def _are_close(one: Array, other: Array) -> bool:
    if one.dtype.kind != "f":
        return bool(np.array_equal(one, other))
    return bool(np.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True))


def _refuse(why: str) -> DataError:
    return DataError(
        f"transform cannot keep each prediction with its row, because transformation_fn {why}. "
        "Prepare the inputs yourself, and call .keras().predict on them."
    )
