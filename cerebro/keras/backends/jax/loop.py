"""A step that runs as one compiled scan over a window's batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.keras.backends.jax import internals, scans
from cerebro.keras.backends.jax.stepping import PureStep
from cerebro.keras.backends.loops import Loop, ModelStep, drop_totals, weight_in_tally
from cerebro.keras.backends.numbers import Usage


class ScanLoop(Loop):
    """The `Loop` for JAX.

    The variables get the scan's results at once, as arrays that the device has yet to fill.
    """

    def __init__(self, step: ModelStep) -> None:
        super().__init__(step)
        self._batch = step.batch
        self._step = PureStep(step)
        self._scans = self._find_scans(step)
        self.variables = self._step.variables
        self.shapes = self._scans.shapes
        self._look: Callable[[], None] | None = None

    def over_rows(self, rows: Any, order: Array, batch_size: int, tally: Any) -> Any:
        start, short = 0, len(order) % batch_size
        for count in self._scans.counts(len(order) // batch_size, batch_size):
            indices = order[start : start + count * batch_size].reshape(count, batch_size)
            tally = self._run(take(rows, indices), tally)[1]
            start += indices.size
        return self._run(take(rows, order[None, start:]), tally)[1] if short else tally

    def one(self, batch: Any, tally: Any) -> tuple[dict[str, Any], Any]:
        logs, tally = self._run(jax.tree.map(lambda array: array[None], batch), tally)
        reports = drop_totals(jax.device_get(logs))
        return {key: value[0].tolist() for key, value in reports.items()}, tally

    def expect(self, lengths: Iterable[int]) -> None:
        for length in lengths:
            self._scan(1, length)

    @contextmanager
    def watched(self, look: Callable[[], None]) -> Iterator[None]:
        """It looks between two scans, since a scan changes the variables only as it ends."""
        self._look = look
        try:
            yield
        finally:
            self._look = None

    def settled(self, tally: Any) -> Any:
        jax.block_until_ready(self._step.values())
        return tally

    def _used(self) -> Iterable[Any]:
        return [self.variables[place] for place in self._scans.written]

    def _run(self, batches: Any, tally: Any) -> tuple[Any, Any]:
        count, size = jax.tree.leaves(batches)[0].shape[:2]
        (scan, usage), batches = self._scan(count, size), jax.device_put(batches)
        # With the next window on its way, wait: or all of them would pile up on the device.
        values = jax.block_until_ready(self._step.values())
        if self._look:
            self._look()
        logs, changes = scan(values, self._step.fill_inputs(usage), batches)
        for place, value in changes.items():
            internals.set_array(self.variables[place], value)
        reports = {key: np.asarray(logs[key], "float64") for key in self._tallied}
        return logs, {
            "rows": tally["rows"] + count * size,
            "last": {key: each[-1] for key, each in reports.items()},
            "sum": {
                key: tally["sum"][key] + weight_in_tally(key, size) * each.sum(0)
                for key, each in reports.items()
            },
        }

    def _scan(self, count: int, size: int) -> tuple[Any, Usage]:
        """The compiled scan over `count` batches of `size` rows, and how to fill its inputs."""
        found = self._scans.compiled.get((count, size))
        if not (found and found[1].fits(self._step.numbers)):
            logged = bool(self._tallied) or count == 1
            scan = scans.compile_scan(self._step, self._specs(count, size), logged)
            self._scans.compiled[count, size] = scan
        return self._scans.compiled[count, size]

    def _find_scans(self, step: ModelStep) -> scans.Scans:
        """Finds the scans of a model with the same key that fit its numbers, or else traces it."""
        key = (step.name, step.graph_key.key) if step.graph_key else None
        found = scans.shared.find(key, step.numbers.values)
        if found:
            self.is_borrowed = True
            return found
        logs, changes = self._step.discover(self._specs(step.batch_size))
        traced = scans.Scans({name: value.shape for name, value in logs.items()}, list(changes))
        if key and not self._step.extra_variables:
            scans.shared.add(key, self._step.usage.copy(), traced)
        return traced

    def _specs(self, *leading: int) -> Any:
        return jax.tree.map(
            lambda spec: jax.ShapeDtypeStruct((*leading, *spec.shape[1:]), spec.dtype), self._batch
        )


def take(rows: Any, indices: Array) -> Any:
    return jax.tree.map(lambda array: array.take(indices, axis=0), rows)
