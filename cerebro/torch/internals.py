"""Every use of a private part of PyTorch, or of transformers."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_CAPTURING = "transformers.utils.output_capturing"
_FIRST_HOOK_ID = 1 << 32

LOADER_ITERATOR = torch.utils.data.dataloader._BaseDataLoaderIter
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
SPARSE_MAKERS = (torch._utils._rebuild_sparse_tensor, torch.serialization._get_layout)


def assert_in_graph(condition: Any, message: str) -> None:
    """An assertion on a tensor's value, which `torch.export` keeps."""
    torch._assert_async(condition, message)


def lengths_from_one() -> Any:
    """Keeps a trace from assuming that each open length is 2 or more."""
    from torch.fx.experimental import _config

    known = hasattr(_config, "backed_size_oblivious")
    return _config.patch(backed_size_oblivious=True) if known else nullcontext()


def is_batch_norm(module: Any) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def list_scheduler_parts(scheduler: Any) -> list[Any]:
    """The schedulers that a `SequentialLR` or a `ChainedScheduler` holds, or else itself."""
    return list(getattr(scheduler, "_schedulers", [scheduler]))


def version(tensor: Any) -> int:
    """A count that grows with each in-place operation on the tensor or a view of it."""
    return int(tensor._version)


def flatten(value: Any) -> tuple[list[Any], Any]:
    """The leaves of nested tuples, lists, dicts and Hugging Face outputs, and their nesting."""
    leaves, nesting = _pytree.tree_flatten(value)
    return leaves, nesting


def unflatten(leaves: list[Any], nesting: Any) -> Any:
    return _pytree.tree_unflatten(leaves, nesting)


def list_tables(module: Any) -> tuple[dict[Any, Any], ...]:
    """The dicts that hold a module's attributes, weights, layers and forward hooks."""
    own = module._parameters, module._buffers, module._modules
    return vars(module), *own, module._forward_pre_hooks, module._forward_hooks


def list_plain_attributes(module: Any) -> list[tuple[str, Any]]:
    """A module's attributes that may hold tensors, other than torch's own tables."""
    kinds = torch.Tensor, list, tuple, dict
    return [
        (k, v) for k, v in vars(module).items() if k not in _BOOKKEEPING and isinstance(v, kinds)
    ]


def get_buffer_table(module: Any) -> Any:
    return module._buffers


def list_weights(root: Any) -> tuple[list[Any], list[Any]]:
    """The parameters and the buffers within a module, with repeats. torch lists them slowly."""
    modules = list(root.modules())
    parameters = [each for m in modules for each in m._parameters.values() if each is not None]
    return parameters, [each for m in modules for each in m._buffers.values() if each is not None]


def is_wrapper(tensor: Any) -> bool:
    """Whether its class computes in its own way, and so need not have any memory itself."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@contextmanager
def numbering_hooks_alike() -> Iterator[None]:
    """Gives the hooks that the block registers the ids that they get in any other process."""
    before, RemovableHandle.next_id = RemovableHandle.next_id, _FIRST_HOOK_ID
    try:
        yield
    finally:
        reserve_hook_ids(before)


def reserve_hook_ids(count: int = 0) -> int:
    """Keeps new hooks from getting the first so many ids. Returns how many are taken by now."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, count)
    return int(RemovableHandle.next_id)


def remove_capturing_hooks(model: Any) -> None:
    """Removes the hooks for `hidden_states`, which transformers installs when it needs them."""
    for module in model.modules():
        vars(module).pop("_output_capturing_hooks_installed", None)
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__module__", None) == _CAPTURING:
                del module._forward_hooks[key]


def register_outputs(model: Any) -> None:
    """Does for unpickled models of transformers what their constructors do for `hidden_states`."""
    registry = getattr(sys.modules.get(_CAPTURING), "_CAN_RECORD_REGISTRY", None)
    for module in model.modules():
        if registry is not None and hasattr(type(module), "_can_record_outputs"):
            key = str(type(module)) if type(registry) is dict else module
            registry[key] = module._can_record_outputs


def read_module_state(module: Any) -> dict[str, Any]:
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
    """An id that a tensor shares with its views. Asking for `data_ptr` would count as a write."""
    return int(tensor.untyped_storage()._cdata)


def address(tensor: Any) -> int:
    """The place of a tensor's memory. A lazy copy has the same, until either is written to."""
    return int(torch._C._data_address(tensor))


def has_aliases(tensor: Any) -> bool:
    """Whether another tensor or an array is a view of its memory."""
    storage = tensor.untyped_storage()  # which counts as one more user
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def is_quantized(tensor: Any) -> bool:
    """Whether it is a parameter of bitsandbytes: plain integers, with scales as attributes."""
    return type(tensor).__module__.startswith("bitsandbytes.")


def forbid_repacking(modules: list[Any]) -> None:
    """Keeps bitsandbytes from rounding a 4-bit layer for good, as it predicts on some CPUs."""
    for module in modules:
        if "support_avx512bf16_for_cpu" in vars(module):
            module.support_avx512bf16_for_cpu = False


def can_copy_on_write(tensor: Any) -> bool:
    """False for memory that a mapped file or NumPy has, and for a tensor of a special kind."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) or is_quantized(tensor)
    if not plain or tensor.layout != torch.strided:
        return False
    return bool(tensor.untyped_storage().resizable() and not _is_in_shm(tensor))


def view_memory(tensor: Any) -> Any:
    """Gives a host tensor's present bytes as a buffer. NumPy's view would count as a write."""
    copy = lazy_copy(tensor)
    memory: Any = (ctypes.c_char * copy.untyped_storage().nbytes()).from_address(address(copy))
    memory.owner = copy
    return memoryview(memory).toreadonly()


def lazy_copy(tensor: Any) -> Any:
    """A copy that shares the tensor's memory until either is written to."""
    return torch._lazy_clone(tensor.detach())


def make_like(tensor: Any, values: Any) -> Any:
    """Makes a tensor of another's class in the memory of `values`, without calling that class."""
    return torch.Tensor._make_subclass(type(tensor), values, tensor.requires_grad)


def _is_in_shm(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.is_shared())


def unset_default_device() -> None:
    """Undoes `set_default_device`. Up to torch 2.9 that leaves `get_default_device` raising."""
    torch.set_default_device(None)
    del torch._GLOBAL_DEVICE_CONTEXT.device_context
