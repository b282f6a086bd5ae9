"""Every use that fusing makes of a private part of PyTorch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn.modules import module as _module
from torch.optim import optimizer as _optimizer
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode


def name_operator(op: Any) -> str:
    """Name an operator without its overload, as "add_"."""
    return str(op._schema.name).removeprefix("aten::")


def list_parameters(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def writes_arguments(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def unwrap(op: Any) -> Callable[..., Any]:
    """Get an operator's C++ function, which saves a quarter of a small call."""
    function: Callable[..., Any] = op._op
    return function


def bypassing_autograd() -> Any:
    """Skip autograd's layers of dispatch. Unlike `no_grad`, that changes no choice of kernel."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


@cache
def find_out_variant(op: Any) -> tuple[Any, list[str]] | None:
    """Find the overload that writes its results to given tensors, and the names of those."""
    wanted = [(each.name, str(each.type)) for each in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        outs = [each.name for each in other._schema.arguments if each.is_out]
        given = [(each.name, str(each.type)) for each in other._schema.arguments if not each.is_out]
        if outs and given == wanted:
            return other, outs
    return None


def has_global_hooks() -> bool:
    """Whether a hook has been registered for all modules, or for all optimizers."""
    tables = [value for name, value in vars(_module).items() if name.startswith("_global_")]
    tables += _optimizer._global_optimizer_pre_hooks, _optimizer._global_optimizer_post_hooks
    return any(table for table in tables if isinstance(table, dict))


def has_stock_step(optimizer: Any) -> bool:
    """Whether its step is torch's own, with no hook or wrapper but that of a scheduler."""
    wrapper = vars(optimizer).get("step")
    code = getattr(wrapper, "__code__", None)
    if wrapper and not (code and code.co_filename.startswith(torch.__path__[0])):
        return False
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return type(optimizer).__module__.startswith("torch.optim.") and not hooked


def assert_true(tensor: Any) -> None:
    """Raise if a tensor is false, in an operation that a recorder can see and repeat."""
    torch._assert_async(tensor)


def note_step(optimizer: Any) -> None:
    """Tell a scheduler that the optimizer has stepped, or it would warn of the order."""
    optimizer._opt_called = True


def measure_norms(tensors: list[Any]) -> Any:
    return torch._foreach_norm(tensors, 2.0)


def copy_each(targets: list[Any], sources: list[Any]) -> None:
    torch._foreach_copy_(targets, sources)


def step_fused_adam(tensors: list[list[Any]], steps: list[Any], settings: dict[str, Any]) -> None:
    """Call the kernel of `Adam(fused=True)` on weights, gradients and both moments."""
    torch._foreach_add_(steps, 1)
    kernel = torch._fused_adamw_ if settings["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = settings["betas"]
    numbers = {name: settings[name] for name in ("lr", "weight_decay", "eps")}
    kernel(*tensors, [], steps, beta1=beta1, beta2=beta2, amsgrad=False, maximize=False, **numbers)
