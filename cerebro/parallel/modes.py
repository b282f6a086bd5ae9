"""Each mode as a central model that takes pushes, and says who goes on from what."""

from abc import ABC, abstractmethod

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.parallel import rules
from cerebro.parallel.protocol import Push
from cerebro.parallel.settings import DataParallel

Replies = dict[int, Array]


class Mode(ABC):
    """The central model `c` through one epoch, and the rule that updates it.

    `memory` outlasts the epoch, and suits any number of workers.
    """

    def __init__(self, settings: DataParallel, workers: int, c: Array, memory: list[Array]) -> None:
        self.c = c
        self.memory = memory if memory and memory[0].shape == c.shape else []  # layers may thaw
        self._settings = settings
        self._workers = workers
        # Whole changes, each of several steps from the same start, add up to an overshoot.
        self._rate = float(settings.learning_rate or 1 / workers)
        self._pulled = dict.fromkeys(range(workers), c)  # by each worker that is still training

    @abstractmethod
    def push(self, rank: int, push: Push) -> Replies:
        """Takes a worker's push, and gives the replies that are now due, by rank."""

    def leave(self, rank: int) -> Replies:
        """Notes that a worker has finished, and gives any replies that waited for it."""
        del self._pulled[rank]
        return {}

    def _pull(self, rank: int) -> Replies:
        self._pulled[rank] = self.c
        return {rank: self.c}

    def _momentum(self, default: float) -> float:
        return default if self._settings.momentum is None else float(self._settings.momentum)


class Average(Mode):
    """Waits for a push from every worker that is still training, and gives all their mean."""

    def __init__(self, settings: DataParallel, workers: int, c: Array, memory: list[Array]) -> None:
        super().__init__(settings, workers, c, memory)
        self._waiting: dict[int, Push] = {}

    def push(self, rank: int, push: Push) -> Replies:
        self._waiting[rank] = push
        return self._round()

    def leave(self, rank: int) -> Replies:
        return super().leave(rank) | self._round()

    def _round(self) -> Replies:
        if not self._waiting or len(self._waiting) < len(self._pulled):
            return {}
        ranks = sorted(self._waiting)  # so that the sum does not depend on who came first
        pushes = [self._waiting.pop(rank) for rank in ranks]
        self.c = rules.average([p.weights for p in pushes], [p.rows for p in pushes])
        return dict.fromkeys(ranks, self.c)


class Async(Mode):
    """Adds a share of each copy's change since its last pull, and replies at once."""

    def push(self, rank: int, push: Push) -> Replies:
        self.c = rules.add_change(self.c, push.weights, self._pulled[rank], self._rate)
        return self._pull(rank)


class Hogwild(Mode):
    """Like `Async`, but a copy sends its change, and trains on without waiting for the reply."""

    def push(self, rank: int, push: Push) -> Replies:
        self.c = rules.apply_change(self.c, push.weights, self._rate)
        return {rank: self.c}


class Downpour(Mode):
    """Takes each copy's change as a gradient, for an optimizer of the server's own."""

    def push(self, rank: int, push: Push) -> Replies:
        gradient, rate = self._pulled[rank] - push.weights, self._settings.learning_rate
        zeros, momentum = np.zeros_like(self.c), self._momentum(0.5)
        if self._settings.optimizer == "adam":
            moments = self.memory or [zeros, zeros, np.array(0)]
            self.c, *self.memory = rules.adam(self.c, gradient, moments, rate or 0.003, momentum)
        else:
            velocity, rate = (
                self.memory[0] if self.memory else zeros,
                rate or self._rate * (1 - momentum),
            )
            self.c, *self.memory = rules.sgd(self.c, gradient, velocity, rate, momentum)
        return self._pull(rank)


class Elastic(Mode):
    """Elastic averaging (EASGD): a copy and the central model move towards each other."""

    def push(self, rank: int, push: Push) -> Replies:
        self.c, x = rules.easgd(self.c, push.weights, self._settings.alpha or 0.9 / self._workers)
        return {rank: x}


class Gem(Mode):
    """Gradient energy matching, which rescales each copy's change.

    Each worker has its own momentum within an epoch, and starts the next from their mean.
    """

    def __init__(self, settings: DataParallel, workers: int, c: Array, memory: list[Array]) -> None:
        super().__init__(settings, workers, c, memory)
        self._momenta = [self.memory[0] if self.memory else np.zeros_like(c)] * workers

    def push(self, rank: int, push: Push) -> Replies:
        x0, m, kappa = self._pulled[rank], self._momenta[rank], self._settings.kappa or 0.25
        self.c, self._momenta[rank] = rules.gem(
            self.c, push.weights, x0, m, kappa, self._momentum(0.9)
        )
        return self._pull(rank)

    def leave(self, rank: int) -> Replies:
        if len(self._pulled) == 1:
            self.memory = [rules.average(self._momenta, [1] * self._workers)]
        return super().leave(rank)


MODES: dict[str, type[Mode]] = {
    "average": Average,
    "async": Async,
    "hogwild": Hogwild,
    "downpour": Downpour,
    "easgd": Elastic,
    "gem": Gem,
}
