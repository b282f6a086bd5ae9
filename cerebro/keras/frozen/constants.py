"""Finding the calls in a model whose outputs depend on their own row, and on nothing else.

Nothing is taken on trust from a layer's class. Each call is tried on a few made-up rows, and one
with code that is not Keras's own is traced as well.
"""

import hashlib
import math
import random
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.keras import backends, internals
from cerebro.keras.backends.graph_key import make_graph_key
from cerebro.keras.frozen.graph import Conversion, Graph, LayerCall, Ref
from cerebro.layout import Column

_SCALES = 1, 1e-5, 0.5  # of the made-up rows, so that what goes by a batch's range shows
_ROWS = len(_SCALES)
_VARIES = "draws random numbers, or has state that changes"
_DROPS_OUT = "draws random numbers; calling a base with training=False turns its dropout off"


@dataclass(frozen=True)
class Constant:
    """A call whose outputs for a row never change.

    Attributes:
        key: Covers its code, its settings and its weights, and those of all calls before it.
        outputs: The shape and the type of each, for one row.
        masked: Whether one has a mask, which could not be kept.
        operations: About how many multiplications a row takes.
        before, after: Keras's call context, such as `training`, which a layer may leave changed.
    """

    key: Hashable
    outputs: tuple[Wire, ...]
    masked: bool = False
    operations: float = 0
    before: internals.Context = ()
    after: internals.Context = ()

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(wire.shape) * np.dtype(wire.dtype).itemsize for wire in self.outputs)


class Constants:
    """Examines a model's calls, in training or in validation.

    Args:
        digests: Those of the frozen weights, by the ids of their variables.
        findings: What earlier trials have found, by key.

    Attributes:
        found: The constant calls, by number.
        causes: For each other call, why it is not one.
    """

    def __init__(
        self,
        graph: Graph,
        columns: Mapping[str, Column],
        digests: Mapping[int, str],
        findings: dict[Hashable, Any],
        training: bool,
    ) -> None:
        self._graph, self._columns, self._digests = graph, columns, digests
        self._findings, self._backend = findings, backends.current()
        self._tried: dict[int, list[Any]] = {}
        self.found: dict[int, Constant] = {}
        self.causes: dict[int, str] = {}
        internals.within_call(graph.model, training, self._examine_all)

    def _examine_all(self) -> None:
        for number, call in enumerate(self._graph.calls):
            before = internals.call_context()
            verdict = self._examine(number, call)
            if isinstance(verdict, Constant):
                self.found[number] = verdict
                internals.set_call_context(verdict.after if call.operation else before)
            else:
                self.causes[number] = verdict
                internals.set_call_context(before, (call.kwargs or {}).get("training"))

    def _examine(self, number: int, call: LayerCall) -> Constant | str:
        if call.operation is None:
            wire = self._graph.wires[number]
            is_text = wire.dtype == "string"
            return f'"{wire.columns[0]}" is text' if is_text else Constant(wire, (wire,))
        if causes := [self.causes[s.call] for s in call.sources if s.call in self.causes]:
            return causes[0]
        name = f'"{getattr(call.operation, "name", "input")}"'
        if any(id(internals.raw(weight)) not in self._digests for weight in call.weights):
            return f"{name} has weights that train or have changed"
        before, generators = internals.call_context(), _generators()
        try:
            if (identity := self._identity(call)) is None:
                return f"{name} may draw random numbers, or use state from outside it"
            sources = [(self.found[source.call].key, source.output) for source in call.sources]
            key = hashlib.sha256(repr((identity, sources, before)).encode()).digest()
            if key not in self._findings:
                self._findings[key] = self._try_out(number, call, key)
            verdict = self._findings[key] if _generators() == generators else _VARIES
        except (
            Exception
        ) as error:  # training will meet it too, unless the made-up rows are at fault
            verdict = f"could not be tried on {_ROWS} rows ({type(error).__name__})"
        finally:
            random.setstate(generators[0])
            np.random.set_state(generators[1])
        return verdict if isinstance(verdict, Constant) else f"{name} {verdict}"

    def _identity(self, call: LayerCall) -> object:
        """What the call computes from its tensors; None if more than those may count."""
        if isinstance(call.operation, Conversion):
            return call.operation
        arguments = call.arguments(lambda source: f"tensor {call.sources.index(source)}")
        own = make_graph_key(call.operation, arguments, in_isolation=True)
        if own:
            known = set(map(id, map(internals.raw, getattr(call.operation, "variables", ()))))
            used = [id(variable) for variable in own.variables]
            return (own.key, *map(self._digests.get, used)) if known.issuperset(used) else None
        if any(self.found[source.call].masked for source in call.sources):
            return None
        weights, before = call.weights, internals.call_context()

        def function(values: list[Any], inputs: list[Any]) -> list[Any]:
            internals.set_call_context(before)
            with keras.StatelessScope(list(zip(weights, values, strict=True))):
                return call.run(lambda source: inputs[call.sources.index(source)])

        wires = [self.found[source.call].outputs[source.output] for source in call.sources]
        program = self._backend.digest_program(function, weights, wires)
        internals.set_call_context(before)
        return program and (program, [self._digests[id(internals.raw(w))] for w in weights])

    def _try_out(self, number: int, call: LayerCall, key: Hashable) -> Constant | str:
        before = internals.call_context()
        self._compute([source.call for source in call.sources])
        with keras.StatelessScope(collect_losses=True) as scope:
            alone = []
            for row in range(_ROWS):
                internals.set_call_context(before)
                alone.append(call.run(partial(self._one_row, row)))
            internals.set_call_context(before)
            outputs = self._tried[number] = call.run(self._value)
        if scope.state_mapping:
            is_dropout = isinstance(call.operation, keras.layers.Dropout)
            return _DROPS_OUT if is_dropout else _VARIES
        if scope.losses:
            return "adds to the loss"
        if not all(map(_agree, outputs, zip(*alone, strict=True))):
            return "gives outputs that depend on the other rows in a batch"
        wires = tuple(Wire((), a.shape[1:], a.dtype.name) for a in map(np.asarray, outputs))
        masked = any(internals.get_mask(output) is not None for output in outputs)
        inputs = [self.found[source.call].outputs[source.output] for source in call.sources]
        cost = _operations(call, inputs, wires)
        return Constant(key, wires, masked, cost, before, internals.call_context())

    def _compute(self, numbers: list[int]) -> None:
        """Runs, on the made-up rows, the constant calls that an earlier trial has tried."""
        for number in self._graph.list_needed(numbers, self._tried.__contains__):
            call = self._graph.calls[number]
            if call.operation is None:
                wire = self._graph.wires[number]
                rows = _make_up_rows(wire, [self._columns[name] for name in wire.columns])
                self._tried[number] = self._backend.tensors([rows], [wire])
            else:
                internals.set_call_context(self.found[number].before)
                self._tried[number] = call.run(self._value)

    def _value(self, source: Ref) -> Any:
        return self._tried[source.call][source.output]

    def _one_row(self, row: int, source: Ref) -> Any:
        def taken(rows: Any) -> Any:
            return None if rows is None else keras.ops.convert_to_tensor(np.asarray(rows)[[row]])

        tensor = self._value(source)
        return internals.attach_mask(taken(tensor), taken(internals.get_mask(tensor)))


def _make_up_rows(wire: Wire, columns: list[Column]) -> Array:
    """Rows of random values, within what all of the wire's columns have if that is a range."""
    low, high = max(column.low for column in columns), min(column.high for column in columns)
    low, high = (low, high) if low < high else (0, 255 if wire.image else 1)
    values = np.random.default_rng(0).uniform(low, high, (_ROWS, *wire.shape))
    least = np.clip(0, low, high)
    values = least + (values - least) * np.reshape(_SCALES, (-1,) + (1,) * len(wire.shape))
    return np.asarray(values.round() if all(c.whole for c in columns) else values, wire.dtype)


def _agree(together: Any, alone: tuple[Any, ...]) -> bool:
    """Whether each row got alone what it got among the others, but for rounding."""
    outputs, rows = np.asarray(together), list(map(np.asarray, alone))
    if outputs.shape[:1] != (_ROWS,) or any(r.shape != (1, *outputs.shape[1:]) for r in rows):
        return False
    tolerance = 3e-2 if outputs.itemsize == 2 else 1e-3
    return all(
        np.allclose(row.astype("float64"), own, 0, tolerance * np.abs(own).max(initial=0))
        for row, own in zip(rows, outputs.astype("float64"), strict=True)
    )


def _operations(call: LayerCall, inputs: list[Wire], outputs: tuple[Wire, ...]) -> float:
    """One for each output value, and one for each weight at each place in an image or sequence."""
    values = sum(math.prod(wire.shape) for wire in outputs)
    if isinstance(call.operation, keras.layers.Embedding):
        return values
    places = max(math.prod(wire.shape[:-1]) for wire in (*inputs, *outputs))
    return float(values + places * sum(math.prod(weight.shape) for weight in call.weights))


def _generators() -> tuple[Any, Any]:
    """The states of Python's and NumPy's generators, from which a traced step draws only once."""
    kind, words, *rest = np.random.get_state()
    return random.getstate(), (kind, tuple(words.tolist()), *rest)  # type: ignore[attr-defined]
