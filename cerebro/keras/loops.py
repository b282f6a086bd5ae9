"""A model's own step, traced once and looped inside the graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from cerebro.keras import internals
from cerebro.keras.graphs import Graphs, graphs_for, length
from cerebro.keras.likeness import Likeness


class Loop:
    """Runs `train_step` or `test_step` over batches of any length.

    Keras's own step reports its metrics, which are read once at the end. A user's step may
    report anything, so for such a step the loop keeps a `tally`: each value's last report, and
    its sum over rows.
    """

    def __init__(
        self,
        model: Any,
        name: Literal["train_step", "test_step"],
        batch: Any,
        jit: bool,
        likeness: Likeness | None,
        weighting: Callable[[Any], Any] | None = None,
    ) -> None:
        method = getattr(model, name)

        def step(batch: Any) -> dict[str, Any]:
            with _losses_weighted_by_rows(model, length(batch)):
                logs = method(weighting(batch) if weighting else batch)
            return {key: tf.convert_to_tensor(value) for key, value in (logs or {}).items()}

        def trace() -> Graphs:
            custom = getattr(method, "__func__", None) is not getattr(keras.Model, name)
            traced = tf.function(step, jit_compile=jit).get_concrete_function(batch)
            return Graphs(traced, batch, custom)

        self._model = model
        self._graphs, own = graphs_for(name, likeness, trace)
        self._traced = list(self._graphs.step.variables)  # the graphs need them to live
        self._handles = {id(v.handle): own[id(v)].handle for v in self._traced if own}
        self._tallied = self._graphs.tallied
        self.variables = [own.get(id(variable), variable) for variable in self._traced]
        self.shapes = self._graphs.shapes

    def new_tally(self) -> Any:
        zeros = {key: np.zeros(shape) for key, shape in self._tallied.items()}
        return {"rows": np.zeros(()), "last": zeros, "sum": dict(zeros)}

    def over_rows(self, rows: Any, order: Any, batch_size: int, tally: Any) -> Any:
        """Step through `rows`, a nest of tensors, in this order."""
        arguments = rows, tf.constant(order), tf.constant(batch_size), _tensors(tally)
        return internals.call_with(self._graphs.over_rows, arguments, self._handles)

    def over_batches(self, dataset: Any, tally: Any) -> Any:
        iterator = iter(dataset)
        loop = self._graphs.over_batches(iterator)
        return internals.call_with(loop, (iterator, _tensors(tally)), self._handles)

    def one(self, batch: Any, tally: Any) -> tuple[Any, Any]:
        logs = internals.call_with(self._graphs.step, (batch,), self._handles)
        return logs, self._graphs.counted(batch, logs, tally)

    def logs(self, tally: Any) -> dict[str, Any]:
        """The results so far. A value that no metric tracks is its mean over rows."""
        tracked = {key: _plain(value) for key, value in self._model.get_metrics_result().items()}
        if not self._tallied:
            return tracked
        logs = {}
        for key in self._tallied:
            last, mean = _plain(tally["last"][key]), tally["sum"][key] / max(tally["rows"], 1)
            running = any(last == tracked[name] for name in self._updated(tracked))
            logs[key] = last if running else _plain(mean)
        return logs

    def _updated(self, tracked: dict[str, Any]) -> list[str]:
        """A step that reports a "loss" of its own may never touch Keras's tracker of that name."""
        used, metrics = set(map(id, self.variables)), internals.reported_metrics(self._model)
        return [
            name
            for name in tracked
            if name not in metrics
            or any(id(internals.raw(variable)) in used for variable in metrics[name].variables)
        ]


def _tensors(tally: Any) -> Any:
    return keras.tree.map_structure(tf.convert_to_tensor, tally)


def _plain(value: Any) -> Any:
    return keras.ops.convert_to_numpy(value).astype("float64").tolist()


@contextmanager
def _losses_weighted_by_rows(model: Any, rows: Any) -> Iterator[None]:
    """Keras weights each output's loss by the static batch length, which is unknown here."""
    trackers = internals.loss_trackers(model)
    for tracker in trackers:
        update = tracker.update_state
        vars(tracker)["update_state"] = lambda value, sample_weight, f=update: f(value, rows)
    try:
        yield
    finally:
        for tracker in trackers:
            del vars(tracker)["update_state"]
