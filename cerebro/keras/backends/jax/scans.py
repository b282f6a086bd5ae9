"""A step's compiled scans, which trials that are alike can share."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

from cerebro.keras.backends.jax.stepping import Changes, PureStep

MAX_SHARED = 32
EXACT_COUNTS = 3  # a large partition has a first, a usual and a last size of window
_BASE = 8

shared: OrderedDict[tuple[str, bytes], "Scans"] = OrderedDict()


@dataclass
class Scans:
    """One step's programs, by their number of batches and their batch size. It holds no model.

    The number is fixed in each, because on a GPU a loop of open length asks the host after every
    step whether to go on.
    """

    shapes: dict[str, tuple[int | None, ...]]
    written: list[int]
    compiled: dict[tuple[int, int], Any] = field(default_factory=dict)

    def counts(self, batches: int, size: int) -> Iterator[int]:
        """Lengths of scans that add up to `batches`. After the first few, only powers of 8."""
        while batches:
            exact = {n for n, rows in self.compiled if rows == size and n != _power_within(n)}
            whole = batches in exact or len(exact) < EXACT_COUNTS
            count = batches if whole else _power_within(batches)
            yield count
            batches -= count


def share(key: tuple[str, bytes], scans: Scans) -> None:
    shared[key] = scans
    shared.move_to_end(key)
    if len(shared) > MAX_SHARED:
        shared.popitem(last=False)


def compile_scan(step: PureStep, batches: Any, logged: bool) -> Any:
    """Compiles a scan from the values and stacked batches to the logs and the changes.

    The logs are stacked, and empty unless `logged`. Only what the step changes is carried, so
    frozen weights are never copied.
    """
    values, function = step.values(), step.function
    batch = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), batches)
    written = list(jax.eval_shape(function, values, batch)[1])

    def scan(values: list[Any], batches: Any) -> tuple[Any, Changes]:
        def body(changes: Changes, batch: Any) -> tuple[Changes, Any]:
            logs, changes = function([changes.get(n, v) for n, v in enumerate(values)], batch)
            return changes, logs if logged else {}

        changes, logs = jax.lax.scan(body, {place: values[place] for place in written}, batches)
        return logs, changes

    return jax.jit(scan).lower(values, batches).compile()


def _power_within(count: int) -> int:
    power = 1
    while power * _BASE <= count:
        power *= _BASE
    return power
