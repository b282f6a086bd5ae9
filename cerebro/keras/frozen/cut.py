"""Cutting a model in two: a frozen part that runs once for each row, and the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np

from cerebro.data.loading.loader import FixedBlock, Window
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.keras import backends, internals
from cerebro.keras.frozen.constants import Constant
from cerebro.keras.frozen.graph import Graph, Ref
from cerebro.models.signature import Signature
from cerebro.training.frozen.outputs import KeptOutputs, for_window, worth_keeping

_UNUSED = Wire((), (), "float32")


class Misjudged(Exception):
    """A layer that trains has changed Keras's call context for a frozen layer after it."""


class Cut:
    """The frozen calls whose outputs are kept, and a step that starts from those.

    The step is the model's own. Only its `call` is replaced, by the calls that remain.

    Args:
        window: The trial's `largest_window`.

    Attributes:
        kept: The numbers of the calls whose outputs are kept; empty if none is worth it.
        skipped: Those of all that a step does not make.
        relied_on: Those of all that the kept outputs depend on. A step may make some of them too.
        signature: Of the windows that `windows` gives. Its inputs are one flat tuple.
    """

    def __init__(
        self,
        graph: Graph,
        constants: dict[int, Constant],
        signature: Signature,
        outputs: KeptOutputs,
        window: int,
        training: bool,
    ) -> None:
        self._graph, self._constants, self._outputs = graph, constants, outputs
        self._training, self._wires = training, signature.input_wires
        worthwhile = _find_worthwhile(graph, constants, window)
        ends = [ref.call for ref in keras.tree.flatten(graph.outputs)]
        made = graph.list_needed(ends, worthwhile.__contains__)
        used = {*ends, *(source.call for number in made for source in graph.calls[number].sources)}
        self.kept = sorted(used & worthwhile)
        self.skipped = set(range(len(graph.calls))).difference(made)
        self.relied_on = set(graph.list_needed(self.kept, lambda _: False))
        self._raw = [number for number in made if number < len(self._wires)]
        added = [wire for number in self.kept for wire in constants[number].outputs]
        first = len(signature.wires)
        wires = [_UNUSED if self._is_unused(n) else w for n, w in enumerate(signature.wires)]
        inputs = (*self._raw, *range(first, first + len(added)))
        self.signature = replace(signature, wires=(*wires, *added), inputs=inputs)
        outputs.want(self, (constants[number].key for number in self.kept))

    def windows(self, windows: Iterator[Window]) -> Iterator[Window]:
        """The windows, which must have their blocks, with the kept outputs as further wires."""
        for window in windows:
            nothing = np.zeros(0, _UNUSED.dtype)
            arrays = [nothing if self._is_unused(n) else a for n, a in enumerate(window.arrays)]
            yield Window([*arrays, *for_window(window, self._get_outputs)], window.order)

    @contextmanager
    def stepping(self, batch: Any) -> Iterator[None]:
        """Within this, calling the model makes only the remaining calls, on this batch."""
        tensors = iter(batch if self._has_inputs_alone else batch[0])
        results = {number: [next(tensors)] for number in self._raw}
        results |= {n: [next(tensors) for _ in self._constants[n].outputs] for n in self.kept}

        def look_up(source: Ref) -> Any:
            return results[source.call][source.output]

        def remaining_calls() -> Any:
            for number, call in enumerate(self._graph.calls):
                if call.operation and number not in self.skipped:
                    results[number] = call.run(look_up)
                elif call.operation:
                    if internals.call_context() != self._constants[number].before:
                        raise Misjudged
                    internals.set_call_context(self._constants[number].after)
            return keras.tree.map_structure(look_up, self._graph.outputs)

        with internals.replacing_call(self._graph.model, remaining_calls):
            yield

    @property
    def _has_inputs_alone(self) -> bool:
        return self.signature.labels is None and self.signature.weights is None

    def _is_unused(self, wire: int) -> bool:
        return wire < len(self._wires) and wire not in self._raw

    def _get_outputs(self, block: FixedBlock) -> list[Array]:
        found: dict[int, list[Array]] = {}

        def is_kept(number: int) -> bool:
            if arrays := self._outputs.get(self._constants[number].key, block):
                found[number] = arrays
            return bool(arrays)

        if needed := self._graph.list_needed(self.kept, is_kept):
            compute = partial(self._compute, needed, found, block)
            internals.within_call(self._graph.model, self._training, compute)
        return [array for number in self.kept for array in found[number]]

    def _compute(self, needed: list[int], found: dict[int, list[Array]], block: FixedBlock) -> None:
        """Makes these calls on a block, and keeps, and adds to `found`, what any trial wants.

        Each call runs alone, and not in a graph that might fuse it with the next. So its outputs
        are the same to the bit whichever outputs before it were found kept.
        """
        calls, rows, wanted = self._graph.calls, len(block.arrays[0]), self._outputs.wanted()
        filled = np.arange(1 << (rows - 1).bit_length()).clip(max=rows - 1)  # so few shapes arise

        def tensors(number: int, arrays: list[Array]) -> list[Any]:
            wires = self._constants[number].outputs
            return backends.current().tensors([array[filled] for array in arrays], wires)

        results = {number: tensors(number, arrays) for number, arrays in found.items()}
        last_use = {source.call: number for number in needed for source in calls[number].sources}
        for number in needed:
            call, constant = calls[number], self._constants[number]
            if call.operation is None:
                results[number] = tensors(number, [block.arrays[number]])
                continue
            internals.set_call_context(constant.before)
            results[number] = call.run(lambda source: results[source.call][source.output])
            if constant.key in wanted:
                found[number] = [np.asarray(each)[:rows].copy() for each in results[number]]
                self._outputs.put(constant.key, block, found[number])
            for spent in {
                source.call for source in call.sources if last_use[source.call] == number
            }:
                del results[spent]


def _find_worthwhile(graph: Graph, constants: dict[int, Constant], window: int) -> set[int]:
    """The constant calls whose outputs can be kept, and cost less to keep than to compute.

    It leaves out one that has no weights and shrinks nothing, such as dropout in validation. Trials
    often differ there, and can share what comes before it.
    """
    upstream: dict[int, frozenset[int]] = {}
    chosen, passed_over = set[int](), set[int]()
    for number, constant in constants.items():
        call = graph.calls[number]
        sources = {source.call for source in call.sources}
        upstream[number] = frozenset([number]).union(*map(upstream.__getitem__, sources))
        operations = sum(constants[each].operations for each in upstream[number])
        if constant.masked or not worth_keeping(operations, constant.row_bytes, window):
            continue
        gains = call.weights or constant.row_bytes < sum(constants[s].row_bytes for s in sources)
        (chosen if gains or not sources <= chosen | passed_over else passed_over).add(number)
    return chosen
