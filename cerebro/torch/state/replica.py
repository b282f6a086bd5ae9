"""A PyTorch model as one copy of a data-parallel epoch."""

from collections.abc import Iterable
from typing import Any

import torch

from cerebro.data.tensors.decoding import Array
from cerebro.torch.metrics import Metrics
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.optimization import Optimization
from cerebro.torch.state.weights import Weights
from cerebro.torch.tensors import to_numbers
from cerebro.training.sidecar import Progress
from cerebro.training.trial_model import Replica


class TorchReplica(Replica):
    """Exchanges the parameters that train, and averages buffers and the optimizer's moments."""

    def __init__(
        self,
        weights: Weights,
        optimization: Optimization,
        metrics: Metrics,
        generators: Generators,
        progress: Progress,
    ) -> None:
        self._weights, self._optimization, self._metrics = weights, optimization, metrics
        self._generators, self._progress = generators, progress
        self._trainable = [each for each in weights.trained if each.requires_grad]

    def trainable(self) -> list[Array]:
        return list(map(to_numbers, self._trainable))

    def set_trainable(self, weights: list[Array]) -> None:
        _assign(self._trainable, weights)

    def averaged(self) -> list[Array]:
        return list(map(to_numbers, self._list_averaged()))

    def tallies(self) -> list[Any]:
        return [self._progress.tally, *self._metrics.tallies()]

    def merge(self, averaged: list[Array], tallies: list[list[Any]]) -> None:
        own = self._list_averaged()  # a leader that has never had a row has only its buffers
        _assign(own, averaged if self._optimization.list_moments() else averaged[: len(own)])
        self._progress.tally = sum(own[0] for own in tallies)
        self._metrics.merge([own[1:] for own in tallies])

    def draw_apart(self, seed: int) -> None:
        self._generators.states = Generators.seeded(seed).states

    def _list_averaged(self) -> list[Any]:
        """Counts of steps and batches stay the leader's, and so do a `Frozen`'s buffers."""
        weights, frozen = self._weights, set(self._weights.frozen())
        others = range(len(weights.parameters), len(weights))
        buffers = [weights.at(position) for position in others if position not in frozen]
        state = [*buffers, *self._optimization.list_moments()]
        return [tensor for tensor in state if tensor.is_floating_point() and tensor.ndim]


@torch.no_grad()  # type: ignore[untyped-decorator]
def _assign(tensors: Iterable[Any], arrays: Iterable[Array]) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.copy_(torch.tensor(array))
