"""Every use of a private part of PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Drew(BaseException):
    """Code was about to draw from torch's generator. No `except Exception` of its own hides it."""


class _NoDraws(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Drew
        return op(*args, **(kwargs or {}))


@contextmanager
def no_draws() -> Iterator[None]:
    """Raises `Drew` in place of any random operation in this thread.

    Entering the mode in the usual way would set flags that `torch.compile` reads in every thread.
    """
    torch._C._push_on_torch_dispatch_stack(_NoDraws())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def is_batch_norm(module: Any) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
