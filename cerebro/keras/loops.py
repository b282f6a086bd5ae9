"""A model's own step, traced once and looped inside the graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from cerebro.keras import internals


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
        weighting: Callable[[Any], Any] | None = None,
    ) -> None:
        self._weighting = weighting
        self._model = model
        self._method = getattr(model, name)
        custom = getattr(self._method, "__func__", None) is not getattr(keras.Model, name)
        self.step = tf.function(self._step, jit_compile=jit).get_concrete_function(batch)
        self.variables = list(self.step.variables)
        self.shapes = {key: value.shape for key, value in self.step.structured_outputs.items()}
        self._tallied = self.shapes if custom else {}
        self._over_rows = tf.function(self._loop_rows, autograph=False, reduce_retracing=True)
        self._over_batches = tf.function(self._loop_batches, autograph=False)

    def new_tally(self) -> Any:
        zeros = {key: np.zeros(shape) for key, shape in self._tallied.items()}
        return {"rows": np.zeros(()), "last": zeros, "sum": dict(zeros)}

    def over_rows(self, rows: Any, order: Any, batch_size: int, tally: Any) -> Any:
        """Step through `rows`, a nest of tensors, in this order."""
        return self._over_rows(rows, tf.constant(order), tf.constant(batch_size), _tensors(tally))

    def over_batches(self, dataset: Any, tally: Any) -> Any:
        return self._over_batches(iter(dataset), _tensors(tally))

    def one(self, batch: Any, tally: Any) -> tuple[Any, Any]:
        logs = self.step(batch)
        rows = tf.cast(_length(batch), "float64")
        last = {key: tf.cast(logs[key], "float64") for key in self._tallied}
        sums = {key: tally["sum"][key] + rows * last[key] for key in last}
        return logs, {"rows": tally["rows"] + rows, "last": last, "sum": sums}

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

    def _step(self, batch: Any) -> dict[str, Any]:
        with _losses_weighted_by_rows(self._model, _length(batch)):
            logs = self._method(self._weighting(batch) if self._weighting else batch)
        return {key: tf.convert_to_tensor(value) for key, value in (logs or {}).items()}

    def _loop_rows(self, rows: Any, order: Any, batch_size: Any, tally: Any) -> Any:
        def body(start: Any, tally: Any) -> Any:
            batch = take(rows, order[start : start + batch_size])
            return start + batch_size, self.one(batch, tally)[1]

        end = tf.size(order)
        return tf.while_loop(lambda at, _: at < end, body, (0, tally), parallel_iterations=1)[1]

    def _loop_batches(self, iterator: Any, tally: Any) -> Any:
        def body(upcoming: Any, tally: Any) -> Any:
            tally = self.one(upcoming.get_value(), tally)[1]
            return iterator.get_next_as_optional(), tally

        start = (iterator.get_next_as_optional(), tally)
        return tf.while_loop(lambda up, _: up.has_value(), body, start, parallel_iterations=1)[1]


def take(rows: Any, indices: Any) -> Any:
    with tf.device("/CPU:0"):  # a whole partition may not fit on the GPU
        return keras.tree.map_structure(
            lambda tensor: None if tensor is None else tf.gather(tensor, indices), rows
        )


def _length(batch: Any) -> Any:
    return tf.shape(next(tensor for tensor in keras.tree.flatten(batch) if tensor is not None))[0]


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
