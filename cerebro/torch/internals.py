"""Every use of a private part of PyTorch, or of transformers."""

import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils import _pytree

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_CAPTURING = "transformers.utils.output_capturing"

CAPTURING_FLAG = "_output_capturing_hooks_installed"
"""What transformers sets on a model once it has the hooks that collect its `hidden_states`.

Each copy of a model installs its own hooks, so the flag must never reach another.
"""


def assert_in_graph(condition: Any, message: str) -> None:
    """An assertion on a tensor's value, which `torch.export` keeps."""
    torch._assert_async(condition, message)


def lengths_from_one() -> Any:
    """Within this, a trace does not assume that each open length is 2 or more."""
    from torch.fx.experimental import _config

    known = hasattr(_config, "backed_size_oblivious")
    return _config.patch(backed_size_oblivious=True) if known else nullcontext()


def is_batch_norm(module: Any) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def version(tensor: Any) -> int:
    """It grows with each in-place operation on the tensor or a view of it."""
    return int(tensor._version)


def flatten(value: Any) -> tuple[list[Any], Any]:
    """The leaves of nested tuples, lists, dicts and Hugging Face outputs, and their nesting."""
    leaves, nesting = _pytree.tree_flatten(value)
    return leaves, nesting


def unflatten(leaves: list[Any], nesting: Any) -> Any:
    return _pytree.tree_unflatten(leaves, nesting)


def tables_of(module: Any) -> tuple[dict[Any, Any], ...]:
    """The dicts that hold a module's attributes, weights, layers and forward hooks."""
    own = module._parameters, module._buffers, module._modules
    return vars(module), *own, module._forward_pre_hooks, module._forward_hooks


def layers_of(module: Any) -> dict[str, Any]:
    """By name. Unlike `named_children`, it repeats a layer that has two names."""
    return {name: layer for name, layer in module._modules.items() if layer is not None}


def set_layers(module: Any, layers: dict[str, Any]) -> None:
    if list(layers_of(module).items()) != list(layers.items()):
        for name in layers_of(module):
            del module._modules[name]
        module._modules.update(layers)


def count_hooks(owner: Any) -> int:
    """How many a module or a parameter has, but for those that transformers installs as it runs."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    hooks = [hook for kind in kinds for hook in (getattr(owner, kind, None) or {}).values()]
    return sum(getattr(hook, "__module__", None) != _CAPTURING for hook in hooks)


def register_outputs(model: Any) -> None:
    """Does for unpickled models of transformers what their constructors do for `hidden_states`."""
    registry = getattr(sys.modules.get(_CAPTURING), "_CAN_RECORD_REGISTRY", None)
    for module in model.modules():
        if registry is not None and hasattr(type(module), "_can_record_outputs"):
            key = str(type(module)) if type(registry) is dict else module
            registry[key] = module._can_record_outputs


def state_of(module: Any) -> dict[str, Any]:
    """All that a module holds, without torch's empty tables and the numbers that it gives hooks."""
    state = {}
    for name, value in vars(module).items():
        if name not in _BOOKKEEPING or not isinstance(value, dict | set):
            state[name] = value
        elif value and isinstance(value, dict):
            state[name] = list(value.values() if "hook" in name else value.items())
    return state


def is_compiled(module: Any) -> bool:
    wrapped = type(module).__name__ == "OptimizedModule"
    return wrapped or getattr(module, "_compiled_call_impl", None) is not None


def storage_id(tensor: Any) -> int:
    """Equal for a tensor and its views. Asking for its `data_ptr` would count as a write."""
    return int(tensor.untyped_storage()._cdata)


def address(tensor: Any) -> int:
    """Where its memory is. A lazy copy has the same, until either is written to."""
    return int(torch._C._data_address(tensor))


def has_aliases(tensor: Any) -> bool:
    """Whether another tensor or an array is a view of its memory."""
    storage = tensor.untyped_storage()  # which counts as one more user
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def can_copy_on_write(tensor: Any) -> bool:
    """False for memory that a mapped file or NumPy has, and for a tensor of a special kind."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return bool(plain and tensor.untyped_storage().resizable() and not _is_in_shm(tensor))


def lazy_copy(tensor: Any) -> Any:
    """A copy that shares the tensor's memory until either is written to."""
    return torch._lazy_clone(tensor.detach())


def _is_in_shm(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.is_shared())
