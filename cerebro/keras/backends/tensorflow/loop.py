"""A step that is traced once, for batches of any length, and looped inside the graph."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cerebro.data.tensors.decoding import Array
from cerebro.keras.backends.loops import Loop, ModelStep, drop_totals
from cerebro.keras.backends.tensorflow.graphs import Graphs, graphs_for, length, take
from cerebro.keras.backends.tensorflow.internals import call_with
from cerebro.keras.internals import flat_logs, loss_trackers, replacing


class GraphLoop(Loop):
    """The `Loop` for TensorFlow. It may call another trial's graphs on this model's variables."""

    def __init__(self, step: ModelStep) -> None:
        super().__init__(step)
        model, adjusted, method = step.model, step.adjusted, getattr(step.model, step.name)

        def run(batch: Any) -> dict[str, Any]:
            by_rows = _weighting_losses(model, length(batch))
            with by_rows, step.totals(batch) as totals, step.scope(batch):
                logs = flat_logs(method(adjusted(batch) if adjusted else batch))
            return {key: tf.convert_to_tensor(value) for key, value in (logs | totals).items()}

        def trace() -> Graphs:
            traced = tf.function(run, jit_compile=step.jit).get_concrete_function(step.batch)
            return Graphs(traced, step.batch, step.custom)

        self._jit_loop = step.jit_loop
        self._graphs, own = graphs_for(step.name, step.graph_key, trace)
        self._traced = _order_by_use(self._graphs.step)  # the graphs need them to live
        self._handles = {id(v.handle): own[id(v)].handle for v in self._traced if own}
        self.variables = [own.get(id(variable), variable) for variable in self._traced]
        self.shapes = {key: tuple(shape or ()) for key, shape in self._graphs.shapes.items()}

    def over_rows(self, rows: Any, order: Array, batch_size: int, tally: Any) -> Any:
        if self._jit_loop:
            whole = len(order) - len(order) % batch_size
            tally = self._over_stacks(rows, order[:whole].reshape(-1, batch_size), tally)
            order = order[whole:]  # a short batch would be compiled anew
            if not len(order):
                return tally
        arguments = rows, tf.constant(order), tf.constant(batch_size), _tensors(tally)
        return call_with(self._graphs.over_rows, arguments, self._handles)

    def over_batches(self, batches: Any, tally: Any) -> Any:
        iterator = iter(batches)
        loop = self._graphs.over_batches(iterator)
        return call_with(loop, (iterator, _tensors(tally)), self._handles)

    def one(self, batch: Any, tally: Any) -> tuple[dict[str, Any], Any]:
        logs = call_with(self._graphs.step, (batch,), self._handles)
        plain = {key: value.numpy().tolist() for key, value in drop_totals(logs).items()}
        return plain, self._graphs.counted(batch, logs, tally)

    def settled(self, tally: Any) -> Any:
        return keras.tree.map_structure(keras.ops.convert_to_numpy, tally)

    def _over_stacks(self, rows: Any, batches: Array, tally: Any) -> Any:
        """Every stack is filled up to one depth, so that XLA compiles once."""
        loop, depth = self._graphs.over_stack(batches.shape[1])
        for start in range(0, len(batches), depth):
            part = batches[start : start + depth]
            stack = take(rows, np.resize(part, (depth, part.shape[1])))
            tally = call_with(loop, (stack, tf.constant(len(part)), _tensors(tally)), self._handles)
        return tally

    def _used(self) -> Iterable[Any]:
        return self.variables


def _order_by_use(step: Any) -> list[Any]:
    """A traced step's variables. TensorFlow's own order differs between processes."""
    places = {id(tensor): place for place, tensor in enumerate(step.captured_inputs)}
    return sorted(step.variables, key=lambda variable: places.get(id(variable.handle), len(places)))


def _tensors(tally: Any) -> Any:
    return keras.tree.map_structure(tf.convert_to_tensor, tally)


@contextmanager
def _weighting_losses(model: Any, rows: Any) -> Iterator[None]:
    """Within this, each output's mean loss counts a batch as `rows`.

    Keras weights each output's loss by the static batch length, which is unknown here.
    """

    def update(own: Any, value: Any, sample_weight: Any) -> None:
        own(value, rows)

    with ExitStack() as stack:
        for tracker in loss_trackers(model):
            own = partial(update, tracker.update_state)
            stack.enter_context(replacing(tracker, update_state=own))
        yield
