"""Running a trial's modules on a few rows, with no effect on the trial."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from cerebro.torch.estimator import Estimator
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.objects import TorchState


def has_lazy_weights(module: Any, recurse: bool = True) -> bool:
    tensors = [*module.parameters(recurse), *module.buffers(recurse)]
    return any(map(torch.nn.parameter.is_lazy, tensors))


@contextmanager
def leaving_no_trace(estimator: Estimator) -> Iterator[None]:
    """Puts back all that the Estimator reaches, and the global generators, after the block.

    Lazy modules keep the weights that they have made, and the draws that those took stay taken.
    """
    lazy = [module for module in estimator.model.modules() if has_lazy_weights(module, False)]
    weights = [each for module in lazy for each in (*module.parameters(), *module.buffers())]
    state = TorchState(estimator, None, shunned=lazy + weights)
    try:
        with nullcontext() if lazy else Generators.current().in_use():
            yield
    finally:
        state.revert()
