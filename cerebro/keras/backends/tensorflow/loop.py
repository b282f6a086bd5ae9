"""A step that is traced once, for batches of any length, and looped inside the graph."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cerebro.data.tensors.decoding import Array
from cerebro.keras.backends.loops import GraphKey, Loop, ModelStep, drop_totals
from cerebro.keras.backends.numbers import MOST_INPUTS, Usage
from cerebro.keras.backends.tensorflow.dropout import drawing_alike
from cerebro.keras.backends.tensorflow.graphs import Graphs, graphs_for, length, take
from cerebro.keras.backends.tensorflow.internals import call_with
from cerebro.keras.backends.tensorflow.numbers import GraphNumber, Inputs
from cerebro.keras.backends.tensorflow.programs import digest_step
from cerebro.keras.internals import flat_logs, loss_trackers, replacing

_LOOK_EVERY_S = 0.25
_WATCHER = ThreadPoolExecutor(1, "cerebro-gauges")


class GraphLoop(Loop):
    """The `Loop` for TensorFlow. It may call another trial's graphs on this model's variables."""

    def __init__(self, step: ModelStep) -> None:
        super().__init__(step)
        self._inputs = tf.Variable(np.zeros(MOST_INPUTS), trainable=False)
        self._graphs, own, usage = self._find_graphs(step)
        self.is_borrowed = bool(own)
        self._inputs.assign(usage.fill(step.numbers.values))
        self._traced = _order_by_use(self._graphs.step)  # the graphs need them to live
        self._handles = {id(v.handle): own[id(v)].handle for v in self._traced if own}
        used = [own.get(id(variable), variable) for variable in self._traced]
        self.variables = [variable for variable in used if variable is not self._inputs]
        self.shapes = {key: tuple(shape or ()) for key, shape in self._graphs.shapes.items()}
        self.obstacle = self._graphs.obstacle if step.jit_if_suited else None
        self._jit_loop = step.jit_loop or (step.jit_if_suited and not self.obstacle)

    def _find_graphs(self, step: ModelStep) -> tuple[Graphs, dict[int, Any], Usage]:
        """Finds the graphs and this model's variables, as `graphs_for`, and how to fill the inputs.

        A model with no key is traced. It may still share the loop, which XLA is slow to compile.
        """
        kind, key, usage = (step.name, step.jit_if_suited, step.custom), step.graph_key, Usage()
        if key:
            key = GraphKey(key.key, [*key.variables, self._inputs])
            trace = partial(self._trace, step, usage)
            graphs, own = graphs_for(kind, key, step.numbers.values, trace)
            return graphs, own, graphs.usage
        traced = self._trace(step, usage)
        if step.jit_if_suited and not traced.obstacle:
            traced.usage = Usage()  # the digest covers all that the numbers have decided
            variables = _order_by_use(traced.step)
            shapes = [(v.shape, v.dtype) for v in variables]
            key = GraphKey(digest_step(traced.step) + repr(shapes).encode(), variables)
        return *graphs_for(kind, key, (), lambda: traced), usage

    def _trace(self, step: ModelStep, usage: Usage) -> Graphs:
        model, adjusted, method = step.model, step.adjusted, getattr(step.model, step.name)
        inputs = self._inputs

        def run(batch: Any) -> dict[str, Any]:
            with (
                step.numbers.traced(GraphNumber, usage, Inputs(inputs)),
                drawing_alike() if step.jit_if_suited else nullcontext(),
                _weighting_losses(model, length(batch)),
                step.totals(batch) as totals,
                step.scope(batch),
            ):
                logs = flat_logs(method(adjusted(batch) if adjusted else batch))
            return {key: tf.convert_to_tensor(value) for key, value in (logs | totals).items()}

        traced = tf.function(run, jit_compile=step.jit).get_concrete_function(step.batch)
        return Graphs(traced, step.batch, step.custom, usage)

    def over_rows(self, rows: Any, order: Array, batch_size: int, tally: Any) -> Any:
        if self._jit_loop:
            order, tally = self._over_stacks(rows, order, batch_size, tally)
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

    @contextmanager
    def watched(self, look: Callable[[], None]) -> Iterator[None]:
        """Another thread looks, since one call of a graph may take a whole partition's steps."""
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(_LOOK_EVERY_S):
                look()

        watcher = _WATCHER.submit(watch)
        try:
            yield
        finally:
            ended.set()
            wait([watcher])

    def settled(self, tally: Any) -> Any:
        return keras.tree.map_structure(keras.ops.convert_to_numpy, tally)

    def _over_stacks(self, rows: Any, order: Array, size: int, tally: Any) -> tuple[Array, Any]:
        """Steps through the whole batches, and gives the rows that are left with the tally.

        Every stack is filled up to one depth, and a short batch is left, so XLA compiles once.
        """
        loop, depth = self._graphs.over_stack(size)
        while len(order) >= size:
            count = min(depth, len(order) // size)
            arguments = take(rows, np.resize(order, (depth, size))), tf.constant(count)
            try:
                tally = call_with(loop, (*arguments, _tensors(tally)), self._handles)
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                # As when a shape depends on the rows. No variable has changed.
                self._jit_loop, self.obstacle = False, "XLA cannot compile its step"
                break
            order = order[count * size :]
        return order, tally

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
