"""A trial's optimizers, with their gradient scaler and accumulated gradients."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cerebro.torch.estimator import Estimator, list_optimizers
from cerebro.torch.state.weights import Weights
from cerebro.torch.stepping.rates import Rates
from cerebro.torch.tensors import device

_SETTINGS = ("lr", "initial_lr", "momentum", "betas", "weight_decay")


class Optimization:
    """Takes a trial's optimizer steps.

    Attributes:
        optimizers: The Estimator's, and those that they wrap or that are otherwise in the trial.
        every: How many batches make a step.
        clip: The largest norm of the gradients, if there is one.
        pending: How many batches' gradients await a step.
        steps: How many it has taken.
        halted: Whether it takes no more, which ends the trial.
        on_step: If set, it is called after each step with `steps`, and the step's loss and rate.
    """

    _unit: float  # so many items have a factor of 1
    _weight: float | None  # the sum of the factors

    def __init__(self, estimator: Estimator, weights: Weights) -> None:
        self.estimator, self._weights = estimator, weights
        self.every, self.clip = estimator.accumulate_grad_batches, estimator.gradient_clip_val
        self._own = list_optimizers(estimator)
        self.optimizers = list(self._own)
        self.rates = Rates(estimator)
        self.scaler = torch.amp.GradScaler(device().type, enabled=estimator.precision == "16")
        self.on_step: Callable[[int, dict[str, float]], None] | None = None
        self.steps, self.halted = 0, False
        self._begin_step()
        for optimizer in self._own:
            for parameter, state in optimizer.state.items():  # Adagrad has made it already
                for key in [key for key, value in state.items() if _has_axes(value)]:
                    state[key] = state[key].to(parameter.device)
        self.place_step_counts()

    def place_step_counts(self) -> None:
        """As torch's own loading does, keeps each on the host unless a kernel is to read it."""
        if device().type == "cpu":
            return
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                in_kernel = group.get("fused") or group.get("capturable")
                for parameter in group["params"]:
                    state = optimizer.state.get(parameter, {})
                    if torch.is_tensor(state.get("step")):
                        state["step"] = state["step"].to(parameter.device if in_kernel else "cpu")

    @property
    def rate(self) -> float:
        """The learning rate of the first parameter group."""
        return float(self._own[0].param_groups[0].get("lr") or 0)

    def learn(self, loss: Any, count: Any = None) -> None:
        """Adds one batch's gradients, and steps if enough have gathered."""
        self.add_gradients(loss, count)
        self.count_batch()

    def add_gradients(self, loss: Any, count: Any = None) -> None:
        """`count` is the items that the loss is a mean over, if those are not the batch's rows."""
        factor = self._weigh(None if count is None else float(count))
        if not factor:  # the loss is 0 over 0, and its gradients may be NaN
            return
        if self.on_step:
            self._loss += float(loss.detach()) * factor
        if factor != 1:
            loss = loss / self.every if count is None else loss * factor
        self.scaler.scale(loss).backward()

    def _weigh(self, count: float | None) -> float:
        """Gives the factor for the next batch's mean loss, over so many items.

        The step's later batches are not known yet, so they are taken to be like its first. `step`
        scales the gradients by how far that was off.
        """
        factor = 1 / self.every
        if count is not None:
            self._unit = self._unit or count * self.every
            factor = count / self._unit if count else 0.0
        self._weight = (self._weight or 0.0) + factor
        return factor

    def count_batch(self) -> None:
        """Steps if enough batches have gathered."""
        self.pending += 1
        if self.pending == self.every:
            self.step()

    def step(self) -> None:
        """Steps by the pending batches. If no item in them counts, only the schedules move."""
        if not self.pending:
            return
        if self._unit and self._weight and self._weight != 1:
            for parameter in self._weights.trained:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad / self._weight
        if self._weight != 0:
            self.update()
        logs = {"loss": self._loss / (self._weight or 1), "lr": self.rate} if self.on_step else {}
        self.drop_gradients()
        self.steps += 1
        self.rates.follow_step()
        if self.on_step:
            self.on_step(self.steps, logs)

    def update(self) -> None:
        """Clips the gradients, and has each optimizer change its weights."""
        stepped = self._own
        if self.scaler.is_enabled():  # which refuses an optimizer with no gradient
            stepped = [optimizer for optimizer in stepped if _has_gradients(optimizer)] or stepped
        if self.clip is not None:
            for optimizer in stepped:
                self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self._weights.trained, self.clip)
        for optimizer in stepped:
            self.scaler.step(optimizer)
        self.scaler.update()

    def drop_gradients(self) -> None:
        for parameter in self._weights.trained:  # also those that no optimizer has
            parameter.grad = None
        self._begin_step()

    def _begin_step(self) -> None:
        self.pending = 0
        self._unit, self._weight = 0.0, None
        self._loss = 0.0  # of the batches, each by its factor

    def list_moments(self) -> list[Any]:
        """The tensors with axes that the optimizers keep for each parameter, in a fixed order."""
        states = [
            optimizer.state.get(parameter, {})
            for optimizer in self.optimizers
            for parameter in self._weights.trained
        ]
        values = [state[key] for state in states for key in sorted(state)]
        return list({id(value): value for value in values if _has_axes(value)}.values())

    # Its state

    def describe(self) -> dict[str, Any]:
        """Gives the counts, and what a child needs that cannot take the optimizers' state."""
        positions = {id(tensor): n for n, tensor in enumerate(self._weights.tensors())}
        return {
            "steps": (self.steps, self.halted),
            "every": self.every,
            "gathered": (self.pending, self._unit, self._weight, self._loss),
            "rates": self.rates.describe(),
            "kinds": self._name_kinds(),
            "groups": [
                [
                    [positions[id(p)] for p in group["params"] if id(p) in positions]
                    for group in optimizer.param_groups
                ]
                for optimizer in self._own
            ],
        }

    def restore(self, described: dict[str, Any]) -> None:
        """Takes the counts, once the optimizers and schedulers have their state."""
        self.steps, self.halted = described["steps"]
        self.pending, self._unit, self._weight, self._loss = described["gathered"]
        self.rates.move_to(*described["rates"]["position"])

    def is_like(self, parent: dict[str, Any]) -> bool:
        """Whether it can take the state of the optimizers that gave this description."""
        return bool(parent["kinds"] == self._name_kinds())

    @contextmanager
    def succeeding(self, parent: dict[str, Any]) -> Iterator[None]:
        """Keeps the settings as the block takes a parent's state, then catches up on schedule."""
        settings = [_read_settings(optimizer) for optimizer in self.optimizers]
        yield
        for optimizer, own in zip(self.optimizers, settings, strict=True):
            for group, values in zip(optimizer.param_groups, own, strict=False):
                group.update(values)
        self.rates.succeed(parent["rates"])
        if len(parent["groups"]) == len(self._own):
            for optimizer, groups in zip(self._own, parent["groups"], strict=True):
                for positions in groups[len(optimizer.param_groups) :]:
                    optimizer.add_param_group({"params": list(map(self._weights.at, positions))})
        self.steps = parent["steps"][0]
        self.pending, self._unit, self._weight, self._loss = parent["gathered"]
        if self.pending and (parent["every"] != self.every or self.scaler.is_enabled()):
            self.drop_gradients()  # which are on another scale

    def _name_kinds(self) -> list[str]:
        return [type(optimizer).__name__ for optimizer in self.optimizers]


def _read_settings(optimizer: Any) -> list[dict[str, Any]]:
    """Each group's hyperparameters. What else a group holds is state, such as a count of steps."""
    names = {*_SETTINGS, *inspect.signature(type(optimizer)).parameters} - {"params"}
    groups = optimizer.param_groups
    return [{name: copy.copy(group[name]) for name in names & group.keys()} for group in groups]


def _has_gradients(optimizer: Any) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


def _has_axes(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.ndim > 0
