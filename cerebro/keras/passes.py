"""Running one partition's rows through a traced loop, in the quickest way that the trial allows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from cerebro.data.loading.loader import Window
from cerebro.keras import backends
from cerebro.keras.backends.loops import Loop
from cerebro.models.signature import Signature
from cerebro.training.sidecar import Progress
from cerebro.training.trial_model import Pace


@dataclass(frozen=True)
class Pass:
    """Steps through `windows`, or through the `dataset` that a `transformation_fn` made of them."""

    loop: Loop
    progress: Progress
    signature: Signature
    batch_size: int
    windows: Iterator[Window]
    dataset: Any

    def in_graph(self, pace: Pace | None) -> None:
        """Runs a window's batches in one call of the graph, or as many as `pace` has room for."""
        progress, size = self.progress, self.batch_size
        if self.dataset is not None and pace:
            self.batch_by_batch("train", lambda *_: None, lambda: False, pace)
            return
        if self.dataset is not None:
            progress.tally = self.loop.over_batches(self.dataset, progress.tally)
            return
        for window in self.windows:
            rows, order = self._nest(window), window.order
            while len(order):
                count = min(pace.room if pace else len(order), math.ceil(len(order) / size))
                taken, order = order[: count * size], order[count * size :]
                progress.tally = self.loop.over_rows(rows, taken, size, progress.tally)
                if pace:
                    pace.passed(count)

    def batch_by_batch(
        self, phase: str, call: Callable[..., None], stopped: Callable[[], bool], pace: Pace | None
    ) -> None:
        """Runs one batch at a time, with the hooks of the "train" or "test" phase around each."""
        progress = self.progress
        for batch in self._batches() if self.dataset is None else self.dataset:
            call(f"on_{phase}_batch_begin", progress.batches, {})
            logs, progress.tally = self.loop.one(batch, progress.tally)
            call(f"on_{phase}_batch_end", progress.batches, logs)
            progress.batches += 1
            if pace:
                pace.passed(1)
            if stopped():
                return

    def _nest(self, window: Window) -> Any:
        return self.signature.nest(backends.current().tensors(window.arrays, self.signature.wires))

    def _batches(self) -> Iterator[Any]:
        for window in self.windows:
            rows, size = self._nest(window), self.batch_size
            for start in range(0, len(window.order), size):
                yield backends.current().take(rows, window.order[start : start + size])
