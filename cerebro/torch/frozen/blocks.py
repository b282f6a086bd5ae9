"""Computing a `Frozen` part's outputs for fixed blocks, and proving that they may be kept.

All that is found depends on the call and the block alone, and never on what is cached.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from cerebro.data.loading.loader import FixedBlock, Window
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.torch import internals
from cerebro.torch.batches import Batches
from cerebro.torch.frozen.caches import LeftOut, leave_out
from cerebro.torch.frozen.calls import ArgumentSource, Call, make_key
from cerebro.torch.frozen.parts import NotKept
from cerebro.torch.memory import is_overflow
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import device, from_array, to_array
from cerebro.training.frozen.outputs import for_window, worth_keeping
from cerebro.training.frozen.sharing import Sharing

_MIXES_ROWS = "its output for a row depends on the other rows of the batch, or on their padding"


class Form(NamedTuple):
    """What a call returns, and what computing that takes for a row.

    `leaves` are the flattened outputs, with `torch.Tensor` in each tensor's place, and a `LeftOut`
    in each cache's.
    """

    leaves: list[Any]
    nesting: Any
    dtypes: list[Any]
    shapes: list[tuple[int, ...]]
    row_bytes: int
    operations: float

    def list_leaves(self, tensors: Iterable[Any]) -> list[Any]:
        given = iter(tensors)
        return [next(given) if leaf is torch.Tensor else leaf for leaf in self.leaves]

    def fill(self, tensors: list[Any], compute: Callable[[], Any]) -> Any:
        """Makes the outputs. `compute` makes them anew, and is called only if a cache is read."""
        leaves = self.list_leaves(tensors)
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, LeftOut):
                leaves[number] = leaf.defer(partial(_compute_leaf, compute, number))
        return internals.unflatten(leaves, self.nesting)


def _compute_leaf(compute: Callable[[], Any], number: int) -> Any:
    return internals.flatten(compute())[0][number]


class Blocks:
    """The outputs of calls for one window's rows. Its methods raise `NotKept`.

    Args:
        collates: Whether a `collate_fn` makes the inputs. Every block is then proved, since what
            padding does depends on the rows.
        most_rows: The trial's `largest_window`.
    """

    def __init__(
        self, window: Window, batches: Batches, collates: bool, most_rows: int, sharing: Sharing
    ) -> None:
        assert sharing.outputs is not None
        self._window, self._batches, self._collates = window, batches, collates
        self._most_rows, self._kept, self._findings = most_rows, sharing.outputs, sharing.findings
        self._fullest = max((block for block, _ in window.blocks), key=lambda b: len(b.arrays[0]))

    def find_form(self, call: Call) -> Form:
        """Proves the call on the window's fullest block."""
        key = call.key, self._fullest.id, "form"
        if key not in self._findings:
            self._findings[key] = self._probe(call)
        form: Form = self._findings[key]
        return form

    def is_worth_keeping(self, form: Form) -> bool:
        return worth_keeping(form.operations, form.row_bytes, self._most_rows)

    def for_window(self, call: Call) -> list[Any]:
        """Gathers each of the call's output tensors, for all rows, on the host."""
        arrays = for_window(self._window, partial(self._fetch, call))
        dtypes = self.find_form(call).dtypes
        return [torch.from_numpy(a).view(dtype) for a, dtype in zip(arrays, dtypes, strict=True)]

    def _probe(self, call: Call) -> Form:
        block = self._fullest
        rows = len(block.arrays[0])
        if rows < 2:
            raise NotKept("one row cannot show that it treats rows apart")
        like, kept = self._findings.get((call.key, "any form")), self._kept.get(call.key, block)
        with _leaving_unchanged(call):
            if like and kept:  # running the whole block again would give the same
                given = (
                    from_array(*each).to(device()) for each in zip(kept, like.dtypes, strict=True)
                )
                leaves, nesting = like.list_leaves(given), like.nesting
            else:
                leaves, nesting = self._run(call, block.arrays, block)
            tensors, before = _pick_tensors(leaves, rows), call.part.describe()
            operations = self._prove(call, block, tensors)
            if call.part.describe() != before:
                raise NotKept("running it changes its state")
        form = Form(
            [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves],
            nesting,
            [tensor.dtype for tensor in tensors],
            [tuple(tensor.shape[1:]) for tensor in tensors],
            sum(tensor.nbytes for tensor in tensors) // rows,
            operations,
        )
        self._findings[call.key, "any form"] = form
        if self.is_worth_keeping(form) and kept is None:
            self._kept.put(call.key, block, list(map(to_array, tensors)))
        return form

    def _fetch(self, call: Call, block: FixedBlock) -> list[Array]:
        form, arrays = self.find_form(call), self._kept.get(call.key, block)
        if arrays is None:
            with _leaving_unchanged(call):
                leaves, _ = self._run(call, block.arrays, block)
                tensors = _pick_tensors(leaves, len(block.arrays[0]))
                if self._collates:
                    self._prove(call, block, tensors)
            arrays = list(map(to_array, tensors))
            if self.is_worth_keeping(form):
                self._kept.put(call.key, block, arrays)
        if [array.shape[1:] for array in arrays] != form.shapes:
            raise NotKept(_MIXES_ROWS)
        return arrays

    def _prove(self, call: Call, block: FixedBlock, tensors: list[Any]) -> float:
        """Computes its shortest row alone, and two others in reverse, which a sort would undo.

        Returns the multiplications that the one row took.
        """
        last, counter = len(block.arrays[0]) - 1, FlopCounterMode(display=False)
        for rows in ([last, 0], [_find_shortest(self._batches.wires, block.arrays)]):
            arrays = [array[rows] for array in block.arrays]
            again = _pick_tensors(self._run(call, arrays, None, counter)[0], len(rows))
            if len(again) != len(tensors) or not all(
                _are_close(own, whole[rows], call.precision)
                for own, whole in zip(again, tensors, strict=True)
            ):
                raise NotKept(_MIXES_ROWS)
        layers = (m for m in call.part.frozen.modules() if isinstance(m, _UNCOUNTED))
        uncounted = sum(weight.numel() for layer in layers for weight in layer.parameters())
        return float(max(counter.get_total_flops() / 2, uncounted))

    def _run(
        self, call: Call, arrays: list[Array], block: FixedBlock | None, counter: Any = None
    ) -> tuple[list[Any], Any]:
        """The flattened outputs for some rows. If they are a `block`, earlier parts' are reused."""
        inputs = internals.flatten(self._batches([array.copy() for array in arrays])[0])[0]
        given = [self._resolve(leaf, inputs, arrays, block) for leaf in call.leaves]
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        versions = list(map(internals.version, tensors))
        autocast = torch.autocast(device().type, call.precision, enabled=bool(call.precision))
        with autocast, counter or nullcontext():
            outputs = call.part.run(*internals.unflatten(given, call.nesting))
        if versions != list(map(internals.version, tensors)):
            raise NotKept("it writes to its input")
        leaves, nesting = internals.flatten(outputs)
        return list(map(leave_out, leaves)), nesting

    def _resolve(
        self, leaf: Any, inputs: list[Any], arrays: list[Array], block: FixedBlock | None
    ) -> Any:
        """Gives the value that one of a call's leaves has for these rows."""
        if not isinstance(leaf, ArgumentSource):
            return leaf
        if leaf.call is None:
            return inputs[leaf.number]
        if block is None:
            return _pick_tensors(self._run(leaf.call, arrays, None)[0], len(arrays[0]))[leaf.number]
        dtype = self.find_form(leaf.call).dtypes[leaf.number]
        return from_array(self._fetch(leaf.call, block)[leaf.number], dtype).to(device())


_UNCOUNTED = torch.nn.RNNBase, torch.nn.TransformerEncoderLayer, torch.nn.MultiheadAttention
"""Layers whose fused kernels torch's counter misses. Each weight is used at least once."""


@contextmanager
def _leaving_unchanged(call: Call) -> Iterator[None]:
    """Runs a part on rows outside the batch, with no effect on the trial."""
    part, generators = call.part, Generators.current()
    places = part.save_attributes()
    try:
        with generators.in_use(), torch.no_grad():
            try:
                yield
            except NotKept:
                if generators.are_current():
                    raise
            if not generators.are_current():
                raise NotKept("it or the collate_fn draws random numbers")
        if part.weights_changed():
            raise NotKept("running it changes its state")
    except Exception as error:
        if is_overflow(error):
            raise
        part.put_back(places)
        if isinstance(error, NotKept):
            raise
        raise NotKept(f"it cannot be run on other rows ({type(error).__name__})") from error


def _find_shortest(wires: tuple[Wire, ...], arrays: list[Array]) -> int:
    """Finds the row that a `collate_fn` is likely to pad the most."""
    sizes = np.zeros(len(arrays[0]))
    for wire, array in zip(wires, arrays, strict=True):
        if wire.lengths:
            sizes += array
        elif array.dtype == object:
            sizes += [sum(map(len, row)) for row in array.reshape(len(array), -1)]
    return int(sizes.argmin())


def _pick_tensors(leaves: list[Any], rows: int) -> list[Any]:
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    try:
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor | LeftOut):
                make_key(leaf)
    except TypeError as kind:
        raise NotKept(f"it returns a {kind}, which is no tensor") from None
    if any(type(leaf) in (int, float, bool) for leaf in leaves) or not tensors:
        raise NotKept("it returns something other than tensors")
    if any(tensor.shape[:1] != (rows,) or tensor.layout != torch.strided for tensor in tensors):
        raise NotKept("it returns a tensor whose first axis is not the batch's rows")
    return tensors


def _are_close(one: Any, other: Any, precision: Any) -> bool:
    """Whether two tensors are equal but for rounding, which on a GPU may be TensorFloat-32's."""
    if one.shape != other.shape or not one.is_floating_point() or not one.numel():
        return one.shape == other.shape and bool(torch.equal(one, other))
    coarse = precision is not None or one.itemsize < 4
    tolerance = 4e-2 if coarse else 1e-4 if one.is_cpu else 4e-3
    one, other = one.double(), other.double()
    scale = other.nan_to_num(0, 0, 0).abs().max().item()
    return bool(torch.allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=True))
