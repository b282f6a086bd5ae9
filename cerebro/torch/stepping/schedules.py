"""Stepping the schedulers of torch, transformers and timm, and refusing those that do not fit."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.optim.lr_scheduler import CyclicLR, LinearLR, OneCycleLR

from cerebro.errors import ConfigError
from cerebro.torch.internals import list_scheduler_parts

_LENGTHS = ("total_steps", "total_size", "T_max", "T_0", "total_iters", "t_initial")
_LONGEST_WARM_UP = 10  # in epochs, that a quick search may well cut short


class Schedule:
    """One scheduler, and when it steps.

    Attributes:
        is_planned: Whether it was made for the trial's number of steps.
        plateau: What watches the search's metric, if it does: itself, or a scheduler within it.
        by_step: Whether it follows each optimizer step, and not each epoch.
    """

    def __init__(self, scheduler: Any, by_step: bool, is_planned: bool) -> None:
        self.scheduler, self.is_planned = scheduler, is_planned
        self._is_timms = hasattr(scheduler, "t_in_epochs")
        inner = getattr(scheduler, "lr_scheduler", scheduler) if self._is_timms else scheduler
        self.plateau = inner if "metrics" in inspect.signature(inner.step).parameters else None
        counts_updates = self._is_timms and not scheduler.t_in_epochs
        self.by_step = self.plateau is None and (by_step or is_planned or counts_updates)

    def advance(self, position: int, score: float | None = None) -> None:
        """Sets the rates that hold after so many steps or epochs, one more than the last time."""
        scheduler = self.scheduler
        if self._is_timms:
            step = scheduler.step if scheduler.t_in_epochs else scheduler.step_update
            step(position, score)
        elif self.plateau is not None:
            if score is not None:
                scheduler.step(score)
        elif isinstance(scheduler, OneCycleLR) and position > scheduler.total_steps:
            raise ConfigError(
                f"OneCycleLR has run out, after {position - 1:,} steps. Raise total_steps, or give "
                "lr_scheduler as a function of (optimizer, total_steps)."
            )
        else:
            scheduler.step()

    def check_length(self, epochs: int, count_steps: Callable[[], int]) -> None:
        """Refuses a one-cycle schedule that would run out."""
        if not isinstance(self.scheduler, OneCycleLR):
            return
        steps = count_steps() if self.by_step else epochs
        if self.scheduler.total_steps < steps:
            raise ConfigError(
                f"OneCycleLR has {self.scheduler.total_steps:,} steps, but this trial takes "
                f"{steps:,}, since each partition may end in a short batch. Raise total_steps, or "
                "give lr_scheduler as a function of (optimizer, total_steps)."
            )

    def check_interval(self, epochs: int, count_steps: Callable[[], int]) -> None:
        """Refuses a schedule that is laid out in steps, and would be stepped by epoch."""
        for part in list_scheduler_parts(self.scheduler):
            if sign := _find_sign_of_steps(part, epochs, count_steps):
                raise ConfigError(
                    f"lr_scheduler would be stepped once an epoch, {epochs:,} times in all, but "
                    f"its {type(part).__name__} {sign}, and the trial takes {count_steps():,} "
                    'optimizer steps. Pass scheduler_interval="step", or give lr_scheduler as a '
                    "function of (optimizer, total_steps). If epochs are meant, pass "
                    'scheduler_interval="epoch".'
                )


def _find_sign_of_steps(scheduler: Any, epochs: int, count_steps: Callable[[], int]) -> str | None:
    """Says what shows that a scheduler counts optimizer steps, if anything does."""
    beyond = max(2 * epochs, _LONGEST_WARM_UP)
    for function in getattr(scheduler, "lr_lambdas", ()):
        settings = getattr(function, "keywords", {})  # as transformers' schedules have
        length = settings.get("num_training_steps") or settings.get("num_warmup_steps") or 0
        if length > epochs:
            return f"is laid out for {length:,} steps"
        with suppress(LookupError, ArithmeticError, ValueError):  # it is only meant for its epochs
            if sign := _read_curve(function, beyond, count_steps()):
                return sign
    length = next((getattr(scheduler, name) for name in _LENGTHS if hasattr(scheduler, name)), 0)
    rises = isinstance(scheduler, LinearLR) and scheduler.start_factor < scheduler.end_factor
    warm_up = length if rises else getattr(scheduler, "warmup_t", 0)
    if warm_up > beyond:
        return f"warms up for {int(warm_up):,} steps"
    if length <= beyond:
        return None
    is_for_steps = isinstance(scheduler, OneCycleLR | CyclicLR)
    if is_for_steps or count_steps() / 2 <= length <= count_steps() * 2:
        return f"is laid out for {int(length):,} steps"
    return None


def _read_curve(factor: Callable[[int], float], beyond: int, steps: int) -> str | None:
    """Looks for a long warm-up, or for a decay that is gentle halfway and is over by the end.

    An exponential decay, whose second half shrinks the rate no more than its first, is neither.
    """
    if all(factor(n) < factor(n + 1) for n in range(0, beyond + 1, 1 + beyond // 1000)):
        return f"still warms up after {beyond:,}"
    if steps // 2 <= beyond:
        return None
    halfway, after, last = map(factor, (steps // 2, steps // 2 + 1, steps))
    if halfway > 0.3 and 0 <= halfway - after <= 4 / steps and last < halfway / 4:
        return "decays over about as many steps as the trial's"
    return None
