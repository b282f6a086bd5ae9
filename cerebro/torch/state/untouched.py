"""Running a trial's modules on a few rows, with no effect on the trial."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from cerebro.torch import internals
from cerebro.torch.estimator import Estimator
from cerebro.torch.state.generators import Generators

_COPIED_BYTES = 1 << 20  # a larger tensor is copied only once it is written to


def has_lazy_weights(module: Any, recurse: bool = True) -> bool:
    tensors = [*module.parameters(recurse), *module.buffers(recurse)]
    return any(map(torch.nn.parameter.is_lazy, tensors))


@contextmanager
def leaving_no_trace(estimator: Estimator) -> Iterator[None]:
    """Afterwards puts back the modules' attributes and tensors, and the global generators.

    Lazy modules keep the weights that they have made, and the draws that those took stay taken.
    """
    roots = [
        each for each in (estimator.model, estimator.loss) if isinstance(each, torch.nn.Module)
    ]
    modules = [m for root in roots for m in root.modules() if not has_lazy_weights(m, False)]
    saved: dict[int, tuple[Any, Any]] = {}
    for module in modules:
        _save(vars(module), saved)
    try:
        with nullcontext() if has_lazy_weights(estimator.model) else Generators.current().in_use():
            yield
    finally:
        for value, before in saved.values():
            _put_back(value, before)


def _save(value: Any, saved: dict[int, tuple[Any, Any]]) -> None:
    if id(value) in saved:
        return
    if isinstance(value, dict | list | set):
        saved[id(value)] = value, value.copy()
        for item in value.values() if isinstance(value, dict) else value:
            _save(item, saved)
    elif isinstance(value, torch.Generator):
        saved[id(value)] = value, value.get_state()
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
        if value.nbytes <= _COPIED_BYTES:
            saved[id(value)] = value, value.detach().clone()
        elif internals.can_copy_on_write(value):
            saved[id(value)] = value, internals.lazy_copy(value)


def _put_back(value: Any, before: Any) -> None:
    if isinstance(value, list):
        value[:] = before
    elif isinstance(value, dict | set):
        value.clear()
        value.update(before)
    elif isinstance(value, torch.Generator):
        value.set_state(before)
    elif value.shape != before.shape:
        value.data = before
    elif internals.address(value) != internals.address(before) and not torch.equal(value, before):
        value.data.copy_(before)
