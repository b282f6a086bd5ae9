"""Noting the operations on tensors that a block of code makes, as it runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cerebro.torch.fused import internals
from cerebro.torch.fused.program import (
    Instruction,
    NotFused,
    Program,
    Slot,
    find_leaves,
    map_leaves,
)
from cerebro.torch.internals import storage_id

MOST_BYTES = 32 << 20
"""The most memory that a recorded step reads and makes."""

TOO_LARGE = "its steps are so large that fusing would save nothing"
READS_VALUES = (
    "its step reads a tensor's values, as .item(), `if tensor:`, one_hot and "
    "BatchNorm(momentum=None) do"
)

_SIZED_BY_VALUES = ("_pack_padded_sequence", "_ctc_loss", "_nested_tensor_from_mask")
_MOVING_MEMORY = ("resize_", "resize_as_", "set_")
_ASKING_OF_SHAPES = ("is_same_size", "_fused_sdp_choice")


class Recorder(internals.DispatchMode):  # type: ignore[misc]
    """Lets each operation run as ever, and notes it. It raises nothing until `finish`.

    Args:
        known: The tensors that the block may read without having made them.

    Attributes:
        held: By storage, those of `known` that it has read, and copies of the constants it made.
        is_paused: Whether what runs now is no part of the block.
    """

    def __init__(self, known: list[Any]) -> None:
        super().__init__()
        self.held: dict[int, Any] = {}
        self.is_paused = False
        self._known = {storage_id(tensor): tensor for tensor in known if is_plain(tensor)}
        self._instructions: list[Instruction] = []
        self._numbers: dict[int, int] = {}
        self._storages: list[Any] = []  # held, so that no later one gets the same id
        self._bytes = 0
        self._given: set[int] = set()
        self._obstacle: str | None = None

    def refuse(self, reason: str) -> None:
        """Note why the block cannot be repeated. The first reason stands."""
        self._obstacle = self._obstacle or reason
        self._storages.clear()

    @property
    def has_refused(self) -> bool:
        return self._obstacle is not None

    def is_assertion(self, tensor: Any) -> bool:
        """Whether the tensor is what torch has just made, only to raise an error if it is false."""
        if self.has_refused or not self._instructions or not is_plain(tensor):
            return False
        latest = self._instructions[-1]
        is_result = self._numbers.get(storage_id(tensor)) == len(self._storages) - 1
        return is_result and internals.name_operator(latest.op) == "_is_all_true"

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def declare(self, tensor: Any) -> Slot:
        """Take a tensor for one that has other values in each step, as a batch has."""
        self._given.add(self._add_storage(tensor))
        return self.find_slot(tensor)

    def find_slot(self, tensor: Any) -> Slot:
        if not is_plain(tensor):
            raise NotFused("its step uses a tensor of a special kind, such as a sparse one")
        key = storage_id(tensor)
        if key not in self._numbers:
            if key not in self._known:
                raise NotFused("its step reads a tensor that is not the trial's own")
            self._hold(self._known[key])
        place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return Slot(self._numbers[key], tensor.dtype, *place)

    def check(self) -> None:
        if self._obstacle:
            raise NotFused(self._obstacle)

    def finish(self, wanted: list[Slot]) -> Program:
        self.check()
        sizes = tuple(storage.nbytes() for storage in self._storages)
        storages = frozenset(slot.storage for slot in wanted)
        return Program(tuple(self._instructions), sizes, frozenset(self._given), storages)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or self._obstacle or op.namespace == "profiler":
            return op(*args, **kwargs)
        with self.paused(), _unprofiled():
            result = op(*args, **kwargs)
            try:
                self._note(op, args, kwargs, result)
            except NotFused as reason:
                self.refuse(str(reason))
        return result

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = internals.name_operator(op)
        if name in _ASKING_OF_SHAPES:
            return
        _check_operation(op, name, args, kwargs, result)
        if name == "lift_fresh":  # a constant, which the step may go on to write to
            constant = result.clone()
            self._hold(constant)
            op, args = torch.ops.aten.clone.default, (constant,)
        given = map_leaves((args, tuple(kwargs.items())), torch.Tensor, self.find_slot)
        outputs = tuple(map(self._find_output, list_results(result)))
        writes = internals.writes_arguments(op) and torch.Tag.inplace_view not in op.tags
        is_check = result is None  # such as that a matrix had a Cholesky factor
        if writes or is_check or any(outputs):
            self._instructions.append(Instruction(op, given[0], given[1], outputs))

    def _find_output(self, tensor: Any) -> Slot | None:
        if tensor is None or (is_plain(tensor) and storage_id(tensor) in self._numbers):
            return None
        if is_plain(tensor):
            self._add_storage(tensor)
        return self.find_slot(tensor)

    def _hold(self, tensor: Any) -> None:
        number = self._add_storage(tensor)
        self.held[number] = tensor
        self._given.add(number)

    def _add_storage(self, tensor: Any) -> int:
        number = self._numbers[storage_id(tensor)] = len(self._storages)
        self._storages.append(tensor.untyped_storage())
        self._bytes += tensor.untyped_storage().nbytes()
        if self._bytes > MOST_BYTES:
            self.refuse(TOO_LARGE)
        return number


@contextmanager
def _unprofiled() -> Iterator[None]:
    """Keep the recorder's own calls from a profile function, which would double their time."""
    profile = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(profile)


def is_plain(tensor: Any) -> bool:
    """Whether it is no more than numbers at some place in the host's memory."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return bool(tensor.is_cpu and not is_special)


def list_results(result: Any) -> list[Any]:
    """List what an operator has returned, with None for each undefined tensor."""
    if isinstance(result, list | tuple):
        return [each for part in result for each in list_results(part)]
    return [result]


def _check_operation(op: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Refuse an operation that might do something else with other values, or be followed by it."""
    if op.namespace != "aten" or name in _MOVING_MEMORY:
        raise NotFused(f"its step calls {name}, which cannot be repeated on other memory")
    if not all(each is None or torch.is_tensor(each) for each in list_results(result)):
        raise NotFused(READS_VALUES)
    if name == "prod" and args[0].requires_grad and torch.is_grad_enabled():
        raise NotFused("its step calls prod, whose gradient would be rounded otherwise")
    is_dynamic = torch.Tag.dynamic_output_shape in op.tags or name in _SIZED_BY_VALUES
    if name == "index":
        indices = find_leaves(args[1], torch.Tensor)
        is_dynamic = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    if is_dynamic:
        raise NotFused("a shape depends on the rows in its step, as with x[mask] or ragged labels")
    if any(find_leaves((args, tuple(kwargs.values())), torch.Generator)):
        raise NotFused("its step draws from a generator of its own")
