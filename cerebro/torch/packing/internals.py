"""Every use that packing makes of a private part of PyTorch."""

from typing import Any

import torch


def make_hollow(cls: type, shape: Any, like: Any) -> Any:
    """Make a tensor of a subclass that has a shape, a type and a device, and no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def ignoring_subclasses() -> Any:
    """Keep `__torch_function__` from being called within the block."""
    return torch._C.DisableTorchFunctionSubclass()


def is_in_custom_function() -> bool:
    """Whether the forward method of an `autograd.Function` is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def leaving_custom_function() -> Any:
    """Have `is_in_custom_function` overlook the one that is running, such as a checkpoint."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def get_saving_hook() -> Any:
    """Get the function that packs what autograd saves. Each checkpointed region has its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def is_supported() -> bool:
    """Whether this release of PyTorch has all of the above."""
    return hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
