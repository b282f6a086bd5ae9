"""A step's compiled scans, which trials that are alike can share."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

from cerebro.keras.backends.jax.stepping import Changes, PureStep
from cerebro.keras.backends.numbers import Shelf, Usage

EXACT_COUNTS = 3  # a large partition has a first, a usual and a last size of window
_BASE = 8

shared: Shelf["Scans"] = Shelf()
_programs: Shelf[Any] = Shelf()


@dataclass
class Scans:
    """One step's programs, by their number of batches and their batch size. It holds no model.

    The number is fixed in each, because on a GPU a loop of open length asks the host after every
    step whether to go on.
    """

    shapes: dict[str, tuple[int | None, ...]]
    written: list[int]
    compiled: dict[tuple[int, int], tuple[Any, Usage]] = field(default_factory=dict)

    def counts(self, batches: int, size: int) -> Iterator[int]:
        """Lengths of scans that add up to `batches`. After the first few, only powers of 8."""
        while batches:
            exact = {n for n, rows in self.compiled if rows == size and n != _power_within(n)}
            whole = batches in exact or len(exact) < EXACT_COUNTS
            count = batches if whole else _power_within(batches)
            yield count
            batches -= count


def compile_scan(step: PureStep, batches: Any, logged: bool) -> tuple[Any, Usage]:
    """Compiles a scan from the values, the inputs and stacked batches to the logs and the changes.

    The logs are stacked, and empty unless `logged`. Only what the step changes is carried, so
    frozen weights are never copied.
    """
    values, inputs, function = step.values(), step.fill_inputs(step.usage), step.function
    batch = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), batches)
    written = list(jax.eval_shape(function, values, inputs, batch)[1])

    def scan(values: list[Any], inputs: list[Any], batches: Any) -> tuple[Any, Changes]:
        def body(changes: Changes, batch: Any) -> tuple[Changes, Any]:
            now = [changes.get(place, value) for place, value in enumerate(values)]
            logs, changes = function(now, inputs, batch)
            return changes, logs if logged else {}

        changes, logs = jax.lax.scan(body, {place: values[place] for place in written}, batches)
        return logs, changes

    # With no argument left out, a program's text tells which of them each operation reads.
    lowered = jax.jit(scan, keep_unused=True).lower(values, inputs, batches)
    return _compile_once(lowered), step.usage.copy()


def _compile_once(lowered: Any) -> Any:
    """Compiles a program, unless another model has traced to the same, as subclasses may."""
    text = lowered.as_text()
    omits_constants = getattr(jax.config, "jax_use_simplified_jaxpr_constants", False)
    if omits_constants or "callback" in text:
        return lowered.compile()
    key = hashlib.sha256(text.encode()).digest(), lowered.in_tree, lowered.out_tree
    program = _programs.find(key)
    if program is None:
        program = lowered.compile()
        _programs.add(key, Usage(), program)
    return program


def _power_within(count: int) -> int:
    power = 1
    while power * _BASE <= count:
        power *= _BASE
    return power
