"""An optimizer with its scheduler, gradient scaler and accumulated gradients."""

import copy
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from cerebro.errors import ConfigError
from cerebro.events import Mode
from cerebro.torch.estimator import Estimator
from cerebro.torch.state.weights import Weights
from cerebro.torch.tensors import device

_SETTINGS = ("lr", "initial_lr", "momentum", "betas", "weight_decay")
_PLATEAU = ("best", "num_bad_epochs", "cooldown_counter")


class Optimization:
    """Takes a trial's optimizer steps.

    Attributes:
        optimizers: The Estimator's, and those that it wraps or that are otherwise in the trial.
        every: How many batches make a step.
        clip: The largest norm of the gradients, if there is one.
        by_step: Whether the scheduler follows each step, and not each epoch.
        pending: How many batches' gradients await a step.
        scheduled: How many steps the scheduler has taken.
    """

    def __init__(self, estimator: Estimator, weights: Weights) -> None:
        self._optimizer, self._scheduler = estimator.optimizer, estimator.lr_scheduler
        self.by_step = estimator.scheduler_interval == "step"
        self.every, self.clip = estimator.accumulate_grad_batches, estimator.gradient_clip_val
        self._weights = weights
        self._first_rates = self._read_rates()
        self.optimizers = [self._optimizer]
        self.scaler = torch.amp.GradScaler(device().type, enabled=estimator.precision == "16")
        self.pending = self.scheduled = 0
        for parameter, state in self._optimizer.state.items():  # Adagrad has made it already
            for key in [key for key, value in state.items() if _has_axes(value)]:
                state[key] = state[key].to(parameter.device)

    def learn(self, loss: Any) -> None:
        """Adds one batch's gradients, and steps if enough have gathered."""
        self.add_gradients(loss)
        self.count_batch()

    def add_gradients(self, loss: Any) -> None:
        self.scaler.scale(loss / self.every if self.every > 1 else loss).backward()

    def count_batch(self) -> None:
        self.pending += 1
        if self.pending == self.every:
            self.step()

    def step(self) -> None:
        if not self.pending:
            return
        if self.clip is not None:
            self.scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._weights.trained, self.clip)
        self.scaler.step(self._optimizer)
        self.scaler.update()
        for parameter in self._weights.trained:  # also those that the optimizer does not have
            parameter.grad = None
        self.pending = 0
        if self.by_step:
            self.advance_schedule()

    @property
    def watches_metric(self) -> bool:
        return isinstance(self._scheduler, ReduceLROnPlateau)

    def end_epoch(self, score: float) -> None:
        if self.watches_metric:
            self._scheduler.step(score)
        elif self._scheduler is not None and not self.by_step:
            self.advance_schedule()

    def check_length(self, batches: Iterable[int]) -> None:
        """Refuses a one-cycle schedule that would run out. `batches` are those of each epoch."""
        steps = sum(-(-count // self.every) if self.by_step else 1 for count in batches)
        if isinstance(self._scheduler, OneCycleLR) and self._scheduler.total_steps < steps:
            raise ConfigError(
                f"OneCycleLR has {self._scheduler.total_steps:,} steps, but this trial takes "
                f"{steps:,}, since each partition may end in a short batch. Raise total_steps."
            )

    def check_direction(self, metric: str, mode: Mode | None) -> None:
        if self.watches_metric and self._scheduler.mode != mode:
            raise ConfigError(f'ReduceLROnPlateau gets "{metric}", so it needs mode="{mode}".')

    def list_moments(self) -> list[Any]:
        """The tensors with axes that the optimizers keep for each parameter, in a fixed order."""
        states = [
            optimizer.state.get(parameter, {})
            for optimizer in self.optimizers
            for parameter in self._weights.trained
        ]
        values = [state[key] for state in states for key in sorted(state)]
        return list({id(value): value for value in values if _has_axes(value)}.values())

    def describe(self) -> dict[str, Any]:
        """Gives the counts, and what a child needs that cannot take the optimizer's state."""
        positions = {id(tensor): n for n, tensor in enumerate(self._weights.tensors())}
        rates = zip(self._read_rates(), self._first_rates, strict=False)
        plateau = {}
        if self.watches_metric:
            plateau = {name: getattr(self._scheduler, name) for name in _PLATEAU}
        return {
            "counts": (self.pending, self.scheduled),
            "kinds": self._name_kinds(),
            "groups": [
                [positions[id(p)] for p in group["params"] if id(p) in positions]
                for group in self._optimizer.param_groups
            ],
            "decays": [latest / first if first else 1 for latest, first in rates],
            "plateau": plateau,
        }

    def is_like(self, parent: dict[str, Any]) -> bool:
        """Whether it can take the state of the optimizer that gave this description."""
        return bool(parent["kinds"] == self._name_kinds())

    @contextmanager
    def succeeding(self, parent: dict[str, Any]) -> Iterator[None]:
        """Keeps the settings as the block takes a parent's state, then catches up on schedule."""
        settings = [_read_settings(optimizer) for optimizer in self.optimizers]
        yield
        for optimizer, own in zip(self.optimizers, settings, strict=True):
            for group, values in zip(optimizer.param_groups, own, strict=False):
                group.update(values)
        groups, count = self._optimizer.param_groups, len(self._first_rates)
        added, groups[count:] = groups[count:], []  # by a callback, and so not scheduled till now
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            follows_steps = self._scheduler is not None and not self.watches_metric
            for _ in range(parent["counts"][1] if follows_steps else 0):
                self.advance_schedule()
        groups += added
        for positions in parent["groups"][len(groups) :]:
            self._optimizer.add_param_group({"params": list(map(self._weights.at, positions))})
        if self.watches_metric and parent["plateau"]:
            vars(self._scheduler).update(parent["plateau"])
            for group, decay in zip(groups, parent["decays"], strict=False):
                group["lr"] *= decay

    def _name_kinds(self) -> list[str]:
        return [type(optimizer).__name__ for optimizer in self.optimizers]

    def _read_rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self._optimizer.param_groups]

    def advance_schedule(self) -> None:
        scheduler = self._scheduler
        if isinstance(scheduler, OneCycleLR) and self.scheduled >= scheduler.total_steps:
            raise ConfigError(
                f"OneCycleLR has run out, after {self.scheduled:,} steps. Raise total_steps."
            )
        scheduler.step()
        self.scheduled += 1


def _read_settings(optimizer: Any) -> list[dict[str, Any]]:
    """Each group's hyperparameters. What else a group holds is state, such as a count of steps."""
    names = {*_SETTINGS, *inspect.signature(type(optimizer)).parameters} - {"params"}
    groups = optimizer.param_groups
    return [{name: copy.copy(group[name]) for name in names & group.keys()} for group in groups]


def _has_axes(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.ndim > 0
