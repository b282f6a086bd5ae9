"""`Frozen`: the mark on a part of a model whose outputs may be kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from cerebro.errors import ConfigError

Answer = Callable[["Frozen", Any, Any], Any]
"""Stands in for a `Frozen`'s call, given its arguments and keywords."""

_answer: ContextVar[Answer | None] = ContextVar("answer", default=None)


class Frozen(torch.nn.Module):  # type: ignore[misc]
    """A part of a model that does not train: it has no gradients, and is always in eval mode.

    Where its output depends on a row alone, a worker computes that once, for all trials and epochs.
    Its arguments must be the batch's own inputs, or another `Frozen`'s outputs, so put any
    preprocessing inside it. A callback may thaw all or part of it with `requires_grad_(True)`. It
    stays in eval mode, and its outputs are no longer kept.

    Attributes:
        module: The module that it wraps, whose attributes it also answers to.

    >>> base = timm.create_model("resnet18", pretrained=True, num_classes=0)
    >>> model = nn.Sequential(Frozen(base), nn.Linear(base.num_features, 10))
    """

    def __init__(self, module: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise ConfigError(f"Frozen takes an nn.Module; got {module!r}.")
        super().__init__()
        self.module = module
        for parameter in module.parameters():
            parameter.requires_grad = False  # a lazy one refuses `requires_grad_`
        self.eval()

    def train(self, mode: bool = True) -> Any:
        """Stays in eval mode."""
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module returns."""
        if not torch.compiler.is_compiling() and (answer := _answer.get()):
            return answer(self, args, kwargs)
        return compute(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)


def get_answer() -> Answer | None:
    """Gets what stands in for each `Frozen`'s call at present."""
    return _answer.get()


@contextmanager
def intercepting(answer: Answer | None) -> Iterator[None]:
    """Has `answer` stand in for each `Frozen`'s call. With None, each computes its own outputs."""
    token = _answer.set(answer)
    try:
        yield
    finally:
        _answer.reset(token)


def compute(part: Frozen, args: Any, kwargs: Any) -> Any:
    """Runs the wrapped module in eval mode, even if something has set a layer's mode itself."""
    modules = list(part.modules())
    if any(module.training for module in modules):
        part.eval()
    rnns = [m for m in modules if isinstance(m, torch.nn.RNNBase) and not m.weight_hh_l0.is_cpu]
    if rnns and torch.is_grad_enabled():
        with _letting_gradients_through(rnns):
            return part.module(*args, **kwargs)
    return part.module(*args, **kwargs)


@contextmanager
def _letting_gradients_through(rnns: list[Any]) -> Iterator[None]:
    """cuDNN's RNNs have a backward pass only in training mode. With no dropout, that is alike."""
    rates = {layer: layer.dropout for layer in rnns}
    for layer in rates:
        layer.training, layer.dropout = True, 0.0
    try:
        yield
    finally:
        for layer, rate in rates.items():
            layer.training, layer.dropout = False, rate
