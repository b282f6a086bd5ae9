"""A traced step and the loops around it, which trials that are alike can share."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.keras.backends.loops import GraphKey, select_tallied, weight_in_tally
from cerebro.keras.backends.numbers import Shelf, Usage
from cerebro.keras.backends.tensorflow import internals, programs

MAX_SHARED_BYTES = 16 << 20  # of the variables that a step uses, which outlive their trial
_STACK_BYTES, _MOST_STACKED = 4 << 20, 256

_shared: Shelf[tuple["Graphs", list[Any]]] = Shelf()


class Graphs:
    """A traced step, with the loops that run it over rows or over a dataset.

    It holds no model. `tallied` are the step's results that the loops keep count of.
    """

    def __init__(self, step: Any, batch: Any, custom: bool, usage: Usage) -> None:
        self.step, self.usage = step, usage
        self.shapes = {key: value.shape for key, value in step.structured_outputs.items()}
        self.tallied = select_tallied(self.shapes, custom)
        self._batch = batch
        self._over_batches = tf.function(self._loop_batches, autograph=False)
        self._over_stacks: dict[int, tuple[Any, int]] = {}

    @cached_property
    def obstacle(self) -> str | None:
        """Why XLA should not compile the loop."""
        operation = programs.find_unsuited(self.step)
        return operation and f"XLA does not suit the {operation} operation in its step"

    @cached_property
    def over_rows(self) -> Any:
        order, size = tf.TensorSpec((None,), "int32"), tf.TensorSpec((), "int32")
        loop = tf.function(self._loop_rows, autograph=False)
        return loop.get_concrete_function(self._batch, order, size, self._tally)

    def over_stack(self, size: int) -> tuple[Any, int]:
        """XLA's loop over a stack of batches of this size, and how many a stack has."""
        if size not in self._over_stacks:
            specs = [spec for spec in keras.tree.flatten(self._batch) if spec is not None]
            row_bytes = sum(math.prod(spec.shape[1:]) * spec.dtype.size for spec in specs)
            depth = min(max(1, _STACK_BYTES // (row_bytes * size)), _MOST_STACKED)
            stack = keras.tree.map_structure(
                lambda s: s and tf.TensorSpec((depth, size, *s.shape[1:]), s.dtype), self._batch
            )
            loop = tf.function(self._loop_stack, autograph=False, jit_compile=True)
            count = tf.TensorSpec((), "int32")
            self._over_stacks[size] = loop.get_concrete_function(stack, count, self._tally), depth
        return self._over_stacks[size]

    def over_batches(self, iterator: Any) -> Any:
        return self._over_batches.get_concrete_function(iterator, self._tally)

    def counted(self, batch: Any, logs: Any, tally: Any) -> Any:
        """The tally after one more batch."""
        rows = tf.cast(length(batch), "float64")
        last = {key: tf.cast(logs[key], "float64") for key in self.tallied}
        sums = {key: tally["sum"][key] + weight_in_tally(key, rows) * last[key] for key in last}
        return {"rows": tally["rows"] + rows, "last": last, "sum": sums}

    @property
    def _tally(self) -> Any:
        specs = {key: tf.TensorSpec(shape, "float64") for key, shape in self.tallied.items()}
        return {"rows": tf.TensorSpec((), "float64"), "last": specs, "sum": dict(specs)}

    def _loop_rows(self, rows: Any, order: Any, batch_size: Any, tally: Any) -> Any:
        def body(start: Any, tally: Any) -> Any:
            batch = take(rows, order[start : start + batch_size])
            return start + batch_size, self.counted(batch, self.step(batch), tally)

        end = tf.size(order)
        return tf.while_loop(lambda at, _: at < end, body, (0, tally), parallel_iterations=1)[1]

    def _loop_stack(self, stack: Any, count: Any, tally: Any) -> Any:
        def body(at: Any, tally: Any) -> Any:
            batch = keras.tree.map_structure(lambda t: None if t is None else t[at], stack)
            return at + 1, self.counted(batch, self.step(batch), tally)

        return tf.while_loop(lambda at, _: at < count, body, (0, tally), parallel_iterations=1)[1]

    def _loop_batches(self, iterator: Any, tally: Any) -> Any:
        def body(upcoming: Any, tally: Any) -> Any:
            batch = upcoming.get_value()
            tally = self.counted(batch, self.step(batch), tally)
            return iterator.get_next_as_optional(), tally

        start = (iterator.get_next_as_optional(), tally)
        return tf.while_loop(lambda up, _: up.has_value(), body, start, parallel_iterations=1)[1]


def graphs_for(
    kind: Hashable, graph_key: GraphKey | None, values: Sequence[Any], trace: Callable[[], Graphs]
) -> tuple[Graphs, dict[int, Any]]:
    """The graphs of a model with the same key that fit these numbers, or else newly traced ones.

    It also gives this model's variable for the id of each that shared graphs were traced with.
    """
    if graph_key is None:
        return trace(), {}
    key, own = (kind, graph_key.key), graph_key.variables
    found = _shared.find(key, values)
    if found:
        graphs, traced = found
        return graphs, dict(zip(map(id, traced), own, strict=True))
    graphs, handles = trace(), {id(variable.handle) for variable in own}
    captured = [
        tensor for tensor in graphs.step.captured_inputs if not internals.is_eager_tensor(tensor)
    ]
    handles &= {id(variable.handle) for variable in graphs.step.variables}
    used = [variable if id(variable.handle) in handles else None for variable in own]
    size = sum(math.prod(v.shape) * v.dtype.size for v in used if v is not None)
    if size <= MAX_SHARED_BYTES and handles.issuperset(map(id, captured)):
        _shared.add(key, graphs.usage, (graphs, used))
    return graphs, {}


def tensors(arrays: Sequence[Array], wires: Sequence[Wire]) -> list[Any]:
    with tf.device("/CPU:0"):
        return [tf.convert_to_tensor(a, wire.dtype) for a, wire in zip(arrays, wires, strict=True)]


def take(rows: Any, indices: Any) -> Any:
    with tf.device("/CPU:0"):  # a whole window may not fit on the GPU
        return keras.tree.map_structure(
            lambda tensor: None if tensor is None else tf.gather(tensor, indices), rows
        )


def length(batch: Any) -> Any:
    return tf.shape(next(tensor for tensor in keras.tree.flatten(batch) if tensor is not None))[0]
