"""Ways to carry out one instruction for a whole group.

Calling the operator for each member in turn is always right. Each other way is only a proposal,
which is used once it has been seen to give the same bits. What might round otherwise only now and
then, as a sigmoid does at the end of a vector, is never proposed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from cerebro.torch.fused import internals
from cerebro.torch.fused.program import Instruction, Slot
from cerebro.torch.fused.recorder import list_results
from cerebro.torch.fused.stacks import Stacks

aten = torch.ops.aten

_PRODUCTS = {aten.mm.default: aten.bmm.default, aten.addmm.default: aten.baddbmm.default}
_DIRECT = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.mul.Tensor: torch.mul,
    aten.add.Tensor: torch.add,
}
"""The commonest operators' own functions, which take half as long to call."""

_BY_TENSOR = ("mul", "mul_", "div", "div_", "add", "add_", "sub", "sub_")
_ELEMENTWISE = ("copy_", "fill_", "zero_", "gelu", "gelu_backward", "masked_fill_")
_EXACT = (
    *_BY_TENSOR,
    *("rsub", "neg", "abs", "sgn", "reciprocal", "clamp", "clamp_min", "maximum", "minimum"),
    *("copy_", "fill_", "zero_", "where", "masked_fill", "masked_fill_"),
    *("relu_", "threshold_backward", "leaky_relu", "leaky_relu_backward"),
)
"""Elementwise operators that round once at most, and so alike at any place in a tensor."""

_ALONG_AN_AXIS = (
    *("sum", "mean", "amax", "argmax", "cumsum", "cat", "stack", "gather"),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
)
_WRITING_IN_PLACE = (
    *("mm", "addmm", "bmm", "nll_loss_forward", "nll_loss_backward"),
    *_ELEMENTWISE,
    *_ALONG_AN_AXIS,
)
"""Operators whose `out=` never grows. That of some others, such as `mse_loss`, is scratch."""

_FILLS = {"ones_like": 1, "zeros_like": 0, "ones": 1, "zeros": 0, "new_ones": 1, "new_zeros": 0}
_DOUBLE_BITS = 53


class Call(NamedTuple):
    """A part of an instruction's work. `member` is None if it is done for all."""

    run: Callable[[], Any]
    member: int | None


def call_in_turn(own: Sequence[Instruction], stacks: Stacks, generators: list[Any]) -> list[Call]:
    """Call the operator for each member as the plain loop does, and copy its results into place."""
    if "empty" in internals.name_operator(own[0].op):
        return []
    calls = []
    for member, instruction in enumerate(own):
        op = instruction.op
        args, kwargs, outputs = _resolve(instruction, lambda slot: stacks.view_rows(slot)[member])  # noqa: B023
        run: Callable[..., Any] = partial(internals.unwrap(op), *args, **kwargs)
        if "generator" in internals.list_parameters(op)[len(args) :]:
            run = partial(run, generator=generators[member])
        elif torch.Tag.nondeterministic_seeded in op.tags:
            run = partial(_draw_from, generators[member], run)
        if any(instruction.outputs):
            run = partial(_copy_results, run, outputs)
        calls.append(Call(run, member))
    return calls


def propose_calls(
    own: Sequence[Instruction], stacks: Stacks, generators: list[Any]
) -> Iterator[list[Call]]:
    """Propose quicker ways than `call_in_turn`, the quickest first."""
    if own[0].op is aten.bernoulli_.float:
        yield _draw_masks(own, stacks, generators)
    if torch.Tag.nondeterministic_seeded in own[0].op.tags:
        return
    own = [_simplify(instruction) for instruction in own]
    rules = [_stack_elementwise, _stack_along_axis, _stack_product]
    for rule in rules if stacks.count > 1 else rules[:1]:
        if run := rule(own, stacks):
            yield [Call(run, None)]
    if _is_elementwise(own[0].op) or internals.name_operator(own[0].op) in _WRITING_IN_PLACE:
        runs = [
            _bind(each.op, *_resolve(each, lambda slot: stacks.view_rows(slot)[member]))  # noqa: B023
            for member, each in enumerate(own)
        ]
        yield [Call(run, member) for member, run in enumerate(runs) if run]


def may_reorder_sums(instruction: Instruction, calls: list[Call]) -> bool:
    """Whether these proposed calls might add up a member's numbers in another order."""
    return calls[0].member is None and not _is_elementwise(_simplify(instruction).op)


def _simplify(instruction: Instruction) -> Instruction:
    """Restate an operation that would make a tensor, only for that to be copied into place."""
    op, args, _, outputs = instruction
    name = internals.name_operator(op)
    if name in _FILLS:
        return Instruction(aten.fill_.Scalar, (outputs[0], _FILLS[name]), (), (None,))
    if name in ("clone", "_to_copy"):
        return Instruction(aten.copy_.default, (outputs[0], args[0]), (), (None,))
    if name == "relu":
        return Instruction(aten.clamp_min.default, (args[0], 0), (), outputs)
    if op in (aten.mul.Scalar, aten.div.Scalar, aten.add.Scalar, aten.sub.Scalar):
        return instruction._replace(op=op.overloadpacket.Tensor)
    return instruction


def _is_elementwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or internals.name_operator(op) in _ELEMENTWISE


def _stack_elementwise(own: Sequence[Instruction], stacks: Stacks) -> Callable[[], Any] | None:
    """Broadcast over the members too. A factor or a term may differ between them."""
    first, inputs = own[0], own[0].list_inputs()
    if not (_is_elementwise(first.op) and inputs):
        return None
    result = first.outputs[0] or inputs[0]
    is_exact = internals.name_operator(first.op) in _EXACT and not first.kwargs
    if result.dtype.is_floating_point and not is_exact:
        return None
    if result.shape and any(not slot.shape and slot.dtype != result.dtype for slot in inputs):
        return None  # with an axis of members, it would have a say in the result's type
    op, axes = first.op, len(result.shape)
    args, kwargs, outputs = _resolve(first, lambda slot: _broadcast(stacks.view(slot), axes))
    is_factor = internals.name_operator(op) in _BY_TENSOR and type(args[1]) is float
    if is_factor and result.dtype in (torch.float32, torch.float64):
        column = torch.tensor([each.args[1] for each in own], dtype=result.dtype)
        op, args = op.overloadpacket.Tensor, (args[0], _broadcast(column, axes), *args[2:])
        own = [each._replace(args=(each.args[0], *each.args[2:])) for each in own]
    if not _are_equal(own):
        return None
    return _bind(op, args, kwargs, outputs)


def _stack_product(own: Sequence[Instruction], stacks: Stacks) -> Callable[[], Any] | None:
    if own[0].op not in _PRODUCTS or not _are_equal(own):
        return None
    args, kwargs, outputs = _resolve(own[0], lambda slot: _broadcast(stacks.view(slot), 2))
    if not outputs[0].is_contiguous():  # torch would loop over the members, and more slowly
        return None
    return _bind(_PRODUCTS[own[0].op], args, kwargs, outputs)


def _stack_along_axis(own: Sequence[Instruction], stacks: Stacks) -> Callable[[], Any] | None:
    """Move the `dim` of a reduction, or the like, past the axis of members."""
    first, names = own[0], internals.list_parameters(own[0].op)
    if internals.name_operator(first.op) not in _ALONG_AN_AXIS or "dim" not in names:
        return None
    position = names.index("dim")
    is_given = position < len(first.args) and first.args[position] not in (None, ())
    if not (is_given and _are_equal(own) and all(slot.shape for slot in first.list_inputs())):
        return None
    args, kwargs, outputs = _resolve(first, stacks.view)
    axes = np.array(args[position])
    args = (*args[:position], (axes + (axes >= 0)).tolist(), *args[position + 1 :])
    return _bind(first.op, args, kwargs, outputs)


def _draw_masks(own: Sequence[Instruction], stacks: Stacks, generators: list[Any]) -> list[Call]:
    """Draw dropout's masks in half the time, with the same bits from each member's generator.

    Torch takes the low 53 of 64 random bits for a fraction, and compares that with the chance.
    """
    slot = own[0].args[0]
    masks = stacks.view_bytes(slot.storage).view(slot.dtype).numpy()
    draws = torch.empty(masks.shape, dtype=torch.int64)
    chances = [each.args[1] if len(each.args) > 1 else 0.5 for each in own]
    limits = np.array([[math.ceil(chance * 2**_DOUBLE_BITS)] for chance in chances])
    bits = draws.numpy()
    calls = [
        Call(partial(row.random_, generator=generators[member]), member)
        for member, row in enumerate(draws)
    ]
    calls.append(Call(partial(np.bitwise_and, bits, 2**_DOUBLE_BITS - 1, out=bits), None))
    return [*calls, Call(partial(np.less, bits, limits, out=masks), None)]


def _are_equal(own: Sequence[Instruction]) -> bool:
    return all(instruction == own[0] for instruction in own[1:])


def _broadcast(stacked: Any, axes: int) -> Any:
    """Give each member's tensor so many axes, as broadcasting it alone would."""
    return stacked[(slice(None), *[None] * (axes + 1 - stacked.ndim))]


def _resolve(
    instruction: Instruction, view: Callable[[Slot], Any]
) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
    """Give an instruction's arguments, keywords and outputs, with a tensor for each slot."""
    resolved = instruction.map_arguments(Slot, view)
    outputs = [slot and view(slot) for slot in instruction.outputs]
    return resolved.args, dict(resolved.kwargs), outputs


def _bind(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[Any]
) -> Callable[[], Any] | None:
    """Make a call that writes straight to the outputs, if the operator can."""
    if op in _DIRECT:
        return partial(_DIRECT[op], *args, **kwargs, out=outputs[0])
    if any(output is not None for output in outputs):
        variant = internals.find_out_variant(op)
        if variant is None:
            return None
        op, kwargs = variant[0], kwargs | dict(zip(variant[1], outputs, strict=True))
    return partial(internals.unwrap(op), *args, **kwargs)


def _copy_results(run: Callable[[], Any], outputs: list[Any]) -> None:
    for output, result in zip(outputs, list_results(run()), strict=True):
        if output is not None:
            if output.shape != result.shape:
                raise ValueError("An operator's result has another shape than it had.")
            output.copy_(result)


def _draw_from(generator: Any, run: Callable[[], Any]) -> Any:
    """Call an operator that takes no generator, with a member's in the place of the global one."""
    outer = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return run()
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)
