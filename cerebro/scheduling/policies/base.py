"""`Policy`: one method that reads a search's state and says what to train next."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from cerebro.checks import counted
from cerebro.events import Limits, Point
from cerebro.scheduling.state import SearchState

ROUNDS_OF_DRAWS = 8
"""To fill groups, a sampler that learns draws at most one in so many of its trials at once."""


@dataclass(frozen=True)
class Create:
    """Start a trial, and train it until it has `epochs`, counting any that it inherits."""

    point: Point
    epochs: int
    parent: int | None = None
    replaces: int | None = None  # a paused trial, which is stopped for good


@dataclass(frozen=True)
class Extend:
    """Train a trial on, until it has `epochs`."""

    trial: int
    epochs: int


Proposal = Create | Extend


class Policy(ABC):
    """A method of searching: it picks the trials' points, and says how long each trains.

    It keeps no state of its own, so a resumed search decides as the first run would.

    A trial that reaches its epochs short of the search's `num_epochs` pauses. When no trial is
    active and the policy proposes nothing, paused trials are stopped and the search ends. Count
    trials in `state.searched`, which leaves out those that a user added. It is asked about once
    for each trial and each pause, so find trials with `state.sorted_by`, and not in a loop.
    """

    adaptive = True
    """Whether its proposals depend on scores."""

    learns = False
    """Whether its new points depend on scores."""

    abreast = False
    """Whether its trials should be about equally far along, since they learn from each other."""

    exact = True
    """Whether a child must get all of its changes, or only those that suit its parent's weights."""

    points: float = math.inf
    """How many distinct points it can draw."""

    def attainable(self, limits: Limits) -> Limits:
        """The limits, with no more trials than points."""
        if limits.num_models <= self.points:
            return limits
        return replace(limits, num_models=int(self.points))

    def may_create(self, state: SearchState) -> bool:
        return len(state.searched) < self.attainable(state.limits).num_models

    def concurrency(self, workers: int) -> int:
        """How many trials to keep active. Spare ones fill the gaps that hopping leaves."""
        return 2 * workers

    def trials_at_once(self, workers: int, folds: int) -> int:
        """`concurrency`, where each trial has that many models. `folds` is 0 for a holdout."""
        trials = self.concurrency(workers)
        return min(trials, max(2, -(-trials // (folds or 1))))

    def limit_fused(self, workers: int, folds: int, limits: Limits) -> int:
        """Limit the active trials, where more than `trials_at_once` would fill groups."""
        trials = self.limit_active(workers, folds, limits)
        return min(trials, limits.num_models // ROUNDS_OF_DRAWS) if self.learns else trials

    def limit_active(self, workers: int, folds: int, limits: Limits) -> int:
        """There are fewer under a budget, since each must be stored when that is spent."""
        return max(16, 8 * workers) * (1 if limits.time_budget_s else 4) // (folds or 1)

    def outline(self, limits: Limits) -> tuple[int, str]:
        """About how many epochs the search will train in all, and how they are shared out."""
        return limits.num_models * limits.num_epochs, f"{counted(limits.num_epochs, 'epoch')} each"

    def groundwork(self, state: SearchState) -> Callable[[], object] | None:
        """Slow work that its next new trial will need, which another thread may do ahead of time.

        It is asked for after each new trial. Whether it is run must change no proposal.
        """
        return None

    @abstractmethod
    def propose(self, state: SearchState) -> Proposal | None:
        """What puts one more trial to work; None if there is nothing to do now."""
