"""All that a PyTorch Estimator reaches, as a `TravellingState`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from cerebro.data.tensors.decoding import Array
from cerebro.torch import internals
from cerebro.torch.estimator import Estimator
from cerebro.torch.frozen.snapshots import fills_own_memory
from cerebro.torch.state.weights import Weights
from cerebro.torch.tensors import device, to_array
from cerebro.training.estimator import own_datasets
from cerebro.training.frozen.weights import FrozenWeights
from cerebro.training.travel.kinds import Attributes, Contents, Kind, find_attributes, is_within
from cerebro.training.travel.pickling import Buffer
from cerebro.training.travel.state import TravellingState

_IN_PLACE = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.amp.GradScaler,
    internals.LOADER_ITERATOR,
)
_OF_THE_PROCESS = (
    "torch._dynamo",
    "torch._inductor",
    "torch.cuda",
    "torch.distributed",
    "accelerate",
)
_AUTOGRAD = ("requires_grad", "grad", *internals.TENSOR_HOOKS)
_COPIED_BYTES = 1 << 20  # a larger tensor is copied only once it is written to


class TorchState(TravellingState):
    """The state of an Estimator's objects, less the values of the `weights`, which go by position.

    Args:
        estimator: As its builder left it.
        weights: With None, the values of all tensors are part of the state.
        frozen: Those of the weights that the worker shares.
        shunned: Objects to leave out.
        more: Other roots, by name.
    """

    def __init__(
        self,
        estimator: Estimator,
        weights: Weights | None,
        frozen: FrozenWeights | None = None,
        shunned: Iterable[Any] = (),
        **more: Any,
    ) -> None:
        self._weights = weights
        self._settings, self._values = _TensorSettings(), _TensorValues(weights)
        self._memories: dict[int, Any] = {}
        self._weight_memories: set[int] = set()
        roots = {
            "weights": weights.tensors() if weights else None,  # first, to be known by position
            "model": estimator.model,
            "loss": estimator.loss if isinstance(estimator.loss, torch.nn.Module) else None,
            "optimizer": estimator.optimizer,  # the last that a child inherits
            "lr_scheduler": estimator.lr_scheduler,
            **{f"callbacks.{n}": each for n, each in enumerate(estimator.callbacks or ())},
            "estimator": estimator,
        }
        unmoving = [torch.default_generator, *(own_datasets(estimator) or ()), *shunned]
        unmoving += estimator._list_shunned()
        super().__init__(roots | more, frozen, unmoving)

    def list_optimizers(self) -> list[Any]:
        return [each for each in self.objects if issubclass(type(each), torch.optim.Optimizer)]

    def kinds(self, cls: type) -> Sequence[Kind]:
        if issubclass(cls, torch.Tensor):
            return self._settings, self._values, Attributes()
        if issubclass(cls, torch.jit.ScriptModule):
            return (_Scripted(),)
        if issubclass(cls, _IN_PLACE):
            return find_attributes(cls)
        if cls is torch.dtype or is_within(cls, _OF_THE_PROCESS):
            return ()
        return super().kinds(cls)

    def prepare(self) -> None:
        self._settings.owners.clear()
        self._memories.clear()
        if self._weights:
            later = self._weights.tensors()[len(self._weights.parameters) :]
            self._values.among_weights = set(map(id, later))
            self._weight_memories = {internals.storage_id(t) for t in later if _fills_memory(t)}

    def reduce(self, value: Any) -> Any:
        """A tensor is a view of a memory, so those that share one go on sharing it."""
        if type(value) is _Memory:
            return _allocate, value.describe()
        if type(value) is torch.device and value.type == "cuda":
            return _get_device, ()
        if not (isinstance(value, torch.Tensor) and _is_dense(value)) or value.is_conj():
            return NotImplemented
        key = internals.storage_id(value)
        memory = self._settings.owners.get(key)
        if memory is None:
            memory = self._memories.setdefault(key, _Memory(value, key in self._weight_memories))
        attributes = dict(vars(value))
        if value.is_leaf and (value.requires_grad or value.grad is not None):
            attributes |= {k: v for k, v in _read_autograd(value).items() if v is not None}
        arguments = type(value), memory, _read_form(value)
        return _make_tensor, arguments, attributes or None, None, None, _set_attributes

    def is_harmless(self, value: Any) -> bool:
        """Accepts tensors, layers and the rest of `torch.nn`, and no hook of the user's."""
        cls = value if isinstance(value, type) else type(value)
        if issubclass(cls, torch.nn.Module | torch.Tensor):
            return True
        if cls is FunctionType:
            own = _allocate, _get_device, _make_tensor, _set_attributes, *internals.SPARSE_MAKERS
            return value in own or value.__module__ == "torch.nn.functional"
        plain = torch.dtype, torch.device, torch.Size, torch.Generator
        return cls in plain or (value is cls and is_within(cls, ["torch.nn"]))


class _TensorSettings(Kind):
    """All about a tensor but its values: its form, its gradient and its hooks.

    Attributes:
        owners: For each memory, the first tensor that was read with it. Later ones are its views.
    """

    def __init__(self) -> None:
        self.owners: dict[int, Any] = {}

    def read(self, value: Any) -> Contents:
        contents = _read_autograd(value) if value.is_leaf else {}
        if _is_dense(value):
            owner = self.owners.setdefault(internals.storage_id(value), value)
            contents["owner"] = None if owner is value else owner
            contents["form"] = _read_form(value)
        return contents

    def write(self, value: Any, contents: Contents) -> None:
        if "form" in contents and self._needs_other_memory(value, contents):
            _move(value, contents["form"], contents["owner"])
        for name in _AUTOGRAD:
            if name in contents and getattr(value, name) is not contents[name]:
                setattr(value, name, contents[name])

    def _needs_other_memory(self, value: Any, contents: Contents) -> bool:
        key = internals.storage_id(value)
        if contents["form"] != _read_form(value):
            return True
        if contents["owner"] is None:
            return self.owners.get(key, value) is not value
        return key != internals.storage_id(contents["owner"])


def _move(tensor: Any, form: str, owner: Any) -> None:
    """Gives a tensor this form, in the memory of `owner` or else in new memory."""
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    moved = _make_tensor(torch.Tensor, empty if owner is None else owner, form)
    if owner is None and moved.shape == tensor.shape:
        moved.copy_(tensor.detach())
    if not (moved.is_floating_point() or moved.is_complex()):
        tensor.requires_grad = False
    tensor.data = moved


class _TensorValues(Kind):
    """The values of a tensor, unless it is one of the weights at present.

    With no `weights`, a large parameter that is mapped from a file is taken to stay as it is.
    """

    is_leaf = True

    def __init__(self, weights: Weights | None) -> None:
        self.among_weights: set[int] = set()
        self._parameters = set(map(id, weights.parameters)) if weights else None

    def read(self, value: Any) -> Contents:
        if id(value) in (self._parameters or ()) or value.is_meta or is_lazy(value):
            return {}
        if not (value.is_sparse or _is_dense(value)):  # which torch may be unable to compare
            return {"values": value.detach().clone(), "version": internals.version(value)}
        if not value.is_sparse and value.nbytes > _COPIED_BYTES:
            if fills_own_memory(value):
                return {"values": internals.lazy_copy(value)}
            if self._parameters is None and isinstance(value, torch.nn.Parameter):
                return {}
        return {"values": value.detach().clone()}

    def differs(self, value: Any, contents: Contents) -> bool:
        if not contents or id(value) in self.among_weights:
            return False
        before = contents["values"]
        if (value.shape, value.dtype, value.device) != (before.shape, before.dtype, before.device):
            return True
        if value.is_sparse:
            return bool((value.detach() - before).coalesce().values().any())
        if "version" in contents:
            return bool(internals.version(value) != contents["version"])
        return internals.address(value) != internals.address(before) and not value.equal(before)

    def write(self, value: Any, contents: Contents) -> None:
        with torch.no_grad():
            value.copy_(contents["values"])


class _Scripted(Kind):
    """The mode and the layers of a TorchScript module, whose attributes Python does not hold."""

    def read(self, value: Any) -> Contents:
        return {"training": value.training, **dict(value.named_children())}

    def write(self, value: Any, contents: Contents) -> None:
        value.training = contents["training"]


@dataclass
class _Memory:
    """The memory of a tensor that was made after the build. A weight's is filled in later."""

    tensor: Any
    is_weight: bool

    def describe(self) -> tuple[Buffer | None, int, bool]:
        """The arguments of `_allocate`. What was on the trial's device goes to its next one."""
        tensor, size = self.tensor, self.tensor.untyped_storage().nbytes()
        on_host = tensor.is_cpu and device().type != "cpu"
        if self.is_weight:
            return None, size, on_host
        as_weight = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.is_contiguous()
        if not (as_weight and tensor.nbytes == size):  # and so no copy of a frozen weight
            tensor = _make_tensor(torch.Tensor, tensor, _format_form(torch.uint8, 0, (size,), (1,)))
        return Buffer(to_array(tensor)), size, on_host


def _is_dense(tensor: Any) -> bool:
    """Whether it is plain numbers in one piece of memory."""
    is_special = tensor.is_quantized or tensor.is_meta or tensor.is_nested or is_lazy(tensor)
    return tensor.layout == torch.strided and not (is_special or internals.is_wrapper(tensor))


def _fills_memory(tensor: Any) -> bool:
    return _is_dense(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def _read_autograd(tensor: Any) -> Contents:
    return {name: getattr(tensor, name) for name in _AUTOGRAD}


def _read_form(tensor: Any) -> str:
    """A tensor's type and place in its memory, as text, which is quick to compare and pickle."""
    return _format_form(tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


@lru_cache(maxsize=4096)
def _format_form(dtype: Any, *place: Any) -> str:
    return json.dumps([str(dtype).removeprefix("torch."), *place])


_parse_form = lru_cache(maxsize=4096)(json.loads)


# Stored checkpoints name the next four functions.


def _get_device() -> Any:
    return device()


def _allocate(values: Array | None, size: int, on_host: bool) -> Any:
    place = "cpu" if on_host else device()
    if values is None or not size:
        return torch.zeros(size, dtype=torch.uint8, device=place)
    return torch.tensor(values, device=place)


def _make_tensor(cls: type, memory: Any, form: str) -> Any:
    """A view of another tensor's memory, which grows if it is too small."""
    dtype, *place = _parse_form(form)
    tensor = torch.empty(0, dtype=getattr(torch, dtype), device=memory.device)
    tensor.set_(memory.untyped_storage(), *place)
    return tensor if cls is torch.Tensor else tensor.as_subclass(cls)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        setattr(tensor, name, attribute)
