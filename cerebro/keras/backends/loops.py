"""A model's own step, compiled and looped over many batches. Each Keras backend has its loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.keras import internals
from cerebro.keras.backends.numbers import Numbers

TOTAL = "#"
"""Begins the name of each of a step's `totals`, which a loop adds up and does not report."""


@dataclass(frozen=True)
class GraphKey:
    """The identity of the graph that a model traces to.

    Models with one `key` differ only in the values of their `Numbers` and of their `variables`,
    which correspond in order.
    """

    key: bytes
    variables: list[Any]


@dataclass(frozen=True)
class ModelStep:
    """What a loop repeats: one of a model's steps, on batches of one spec."""

    model: Any
    name: Literal["train_step", "test_step"]
    batch: Any  # a nest of specs
    batch_size: int
    jit: bool
    graph_key: GraphKey | None
    numbers: Numbers
    adjusted: Callable[[Any], Any] | None = None  # makes of a batch what the step is given
    scope: Callable[[Any], AbstractContextManager[Any]] = nullcontext  # around a call on a batch
    jit_loop: bool = False  # XLA compiles a loop of whole batches as one
    jit_if_suited: bool = False  # likewise, if that changes only rounding, and is quicker
    totals: Callable[[Any], AbstractContextManager[Any]] = lambda _: nullcontext({})  # around scope

    @property
    def custom(self) -> bool:
        """Whether the user has replaced Keras's own step."""
        method = getattr(self.model, self.name)
        return getattr(method, "__func__", None) is not getattr(keras.Model, self.name)


class Loop(ABC):
    """Runs `train_step` or `test_step` over batches of any length.

    Each call starts from the model's variables, and leaves its results in them.

    Keras's own step reports its metrics, which are read once at the end. A user's step may
    report anything, so for such a step the loop keeps a `tally`: each value's last report, and
    its sum over rows. It also has the sums of the step's totals.
    """

    variables: list[Any]
    """All that the step reads or writes."""
    shapes: dict[str, tuple[int | None, ...]]
    """The shapes of the values that the step reports, and of its totals."""
    is_borrowed = False
    """Whether it runs what was traced for another model."""
    obstacle: str | None = None
    """Why XLA does not compile it, despite `jit_if_suited`."""

    def __init__(self, step: ModelStep) -> None:
        self._model = step.model
        self._custom = step.custom

    @abstractmethod
    def over_rows(self, rows: Any, order: Array, batch_size: int, tally: Any) -> Any:
        """Steps through `rows`, a nest of the Keras backend's tensors, in this order."""

    @abstractmethod
    def one(self, batch: Any, tally: Any) -> tuple[dict[str, Any], Any]:
        """Steps on one batch. Gives its logs, as plain values, and the new tally."""

    def over_batches(self, batches: Any, tally: Any) -> Any:
        """Steps through a `Transformation`'s batches, on a backend that has those."""
        raise NotImplementedError

    def expect(self, lengths: Iterable[int]) -> None:  # noqa: B027
        """Gets ready for `one` with batches of these lengths, before a hook can edit the model."""

    @abstractmethod
    def watched(self, look: Callable[[], None]) -> AbstractContextManager[None]:
        """Within this, `look` is called often, and can read variables without holding up a step."""

    @abstractmethod
    def settled(self, tally: Any) -> Any:
        """The tally as arrays, once the device has done every step."""

    @abstractmethod
    def _used(self) -> Iterable[Any]:
        """Variables, among which are those of each metric that the step updates, and no other."""

    def new_tally(self) -> Any:
        zeros: dict[str, Any] = {key: np.zeros(shape) for key, shape in self._tallied.items()}
        return {"rows": np.zeros(()), "last": zeros, "sum": dict(zeros)}

    def logs(self, tally: Any) -> dict[str, Any]:
        """The results so far. A value that no metric tracks is its mean over rows."""
        results = internals.flat_logs(self._model.get_metrics_result())
        tracked = {key: _plain(value) for key, value in results.items()}
        if not (self._custom and drop_totals(self.shapes)):
            return tracked
        logs = {}
        for key in drop_totals(self.shapes):
            last, mean = _plain(tally["last"][key]), tally["sum"][key] / max(tally["rows"], 1)
            running = any(last == tracked[name] for name in self._list_updated(tracked))
            logs[key] = last if running else _plain(mean)
        return logs

    @property
    def _tallied(self) -> dict[str, Any]:
        return select_tallied(self.shapes, self._custom)

    def _list_updated(self, tracked: dict[str, Any]) -> list[str]:
        """The names of the tracked metrics that the step updates.

        A step that reports a "loss" of its own may never touch Keras's tracker of that name.
        """
        used, metrics = set(map(id, self._used())), internals.name_metrics(self._model)
        return [
            name
            for name in tracked
            if name not in metrics
            or any(id(internals.raw(variable)) in used for variable in metrics[name].variables)
        ]


def select_tallied(results: dict[str, Any], custom: bool) -> dict[str, Any]:
    """Selects the step's results that a loop keeps count of."""
    return {key: each for key, each in results.items() if custom or key.startswith(TOTAL)}


def drop_totals(results: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in results.items() if not key.startswith(TOTAL)}


def weight_in_tally(key: str, rows: Any) -> Any:
    """What a batch's result is multiplied by: a report is a mean over rows, and a total is not."""
    return 1 if key.startswith(TOTAL) else rows


def _plain(value: Any) -> Any:
    return keras.ops.convert_to_numpy(value).astype("float64").tolist()
