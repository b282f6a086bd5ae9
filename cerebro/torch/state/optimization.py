"""An optimizer with its scheduler, gradient scaler and accumulated gradients."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.events import Mode
from cerebro.torch.estimator import Estimator
from cerebro.torch.tensors import device, from_array, to_array

_GRADIENT = "cerebro.gradient"


class Optimization:
    """Takes a trial's optimizer steps, and gives and takes the state behind them.

    Dense tensors are `arrays`, and `outline` has all the rest. `load_state_dict` is not used: it
    refuses groups that a callback has added, and overwrites a child's learning rate.
    """

    def __init__(self, estimator: Estimator, parameters: list[Any]) -> None:
        self._optimizer, self._scheduler = estimator.optimizer, estimator.lr_scheduler
        self._by_step = estimator.scheduler_interval == "step"
        self._every, self._clip = estimator.accumulate_grad_batches, estimator.gradient_clip_val
        self._parameters = parameters
        self._scaler = torch.amp.GradScaler(device().type, enabled=estimator.precision == "16")
        self._first_rates = self._rates(self._optimizer.param_groups)
        self._pending = 0  # batches whose gradients await a step
        self._scheduled = 0  # the scheduler's steps
        for parameter, state in self._optimizer.state.items():  # Adagrad has made it already
            state.update({k: v.to(parameter.device) for k, v in state.items() if _has_axes(v)})

    def learn(self, loss: Any) -> None:
        """Adds one batch's gradients, and steps if enough have gathered."""
        self._scaler.scale(loss / self._every if self._every > 1 else loss).backward()
        self._pending += 1
        if self._pending == self._every:
            self.step()

    def step(self) -> None:
        if not self._pending:
            return
        if self._clip is not None:
            self._scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters, self._clip)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        for parameter in self._parameters:  # also those that the optimizer does not have
            parameter.grad = None
        self._pending = 0
        if self._by_step:
            self._advance()

    @property
    def watches_metric(self) -> bool:
        return isinstance(self._scheduler, ReduceLROnPlateau)

    def end_epoch(self, score: float) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(score)
        elif self._scheduler is not None and not self._by_step:
            self._advance()

    def check_length(self, batches: Iterable[int]) -> None:
        """Refuses a one-cycle schedule that would run out. `batches` are those of each epoch."""
        steps = sum(-(-count // self._every) if self._by_step else 1 for count in batches)
        if isinstance(self._scheduler, OneCycleLR) and self._scheduler.total_steps < steps:
            raise ConfigError(
                f"OneCycleLR has {self._scheduler.total_steps:,} steps, but this trial takes "
                f"{steps:,}, since each partition may end in a short batch. Raise total_steps."
            )

    def check_direction(self, metric: str, mode: Mode | None) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau) and self._scheduler.mode != mode:
            raise ConfigError(f'ReduceLROnPlateau gets "{metric}", so it needs mode="{mode}".')

    # Its state

    def tensors(self) -> list[Any]:
        return [value for _, _, value in self._entries() if _is_dense(value)]

    def arrays(self) -> list[Array]:
        return [to_array(tensor) for tensor in self.tensors()]

    def outline(self) -> dict[str, Any]:
        numbers = {id(parameter): n for n, parameter in enumerate(self._parameters)}
        groups = self._optimizer.param_groups
        return {
            "kind": type(self._optimizer).__name__,
            "groups": [g | {"params": [numbers[id(p)] for p in g["params"]]} for g in groups],
            "entries": [
                (n, key, True, (value.dtype, value.is_cpu))
                if _is_dense(value)
                else (n, key, False, value)
                for n, key, value in self._entries()
            ],
            "scheduler": self._scheduler and self._scheduler.state_dict(),
            "first_rates": self._first_rates,
            "attributes": {
                k: v for k, v in vars(self._optimizer).items() if isinstance(v, int | float)
            },
            "scaler": self._scaler.state_dict(),
            "counts": (self._pending, self._scheduled),
        }

    def restore(self, outline: dict[str, Any], arrays: list[Array] | None) -> None:
        """`arrays` is None if its tensors are the right ones already."""
        groups = self._optimizer.param_groups
        del groups[len(outline["groups"]) :]
        for own, stored in zip(groups, outline["groups"], strict=False):
            own.update(self._group(stored))
        groups += map(self._group, outline["groups"][len(groups) :])
        self._take_entries(outline, self.arrays() if arrays is None else arrays)
        if self._scheduler is not None:
            self._scheduler.load_state_dict(outline["scheduler"])
        vars(self._optimizer).update(outline["attributes"])
        if outline["scaler"]:
            self._scaler.load_state_dict(outline["scaler"])
        self._pending, self._scheduled = outline["counts"]

    def inherit(self, outline: dict[str, Any], arrays: list[Array]) -> None:
        """Takes a parent's moments and its place in the schedule, and keeps its own settings."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            plain = self._scheduler is not None and not isinstance(
                self._scheduler, ReduceLROnPlateau
            )
            for _ in range(outline["counts"][1] if plain else 0):
                self._advance()
        groups, alike = (
            self._optimizer.param_groups,
            outline["kind"] == type(self._optimizer).__name__,
        )
        for added in map(self._group, outline["groups"][len(groups) :]):  # by a callback
            self._optimizer.add_param_group(added if alike else {"params": added["params"]})
        if isinstance(self._scheduler, ReduceLROnPlateau) and "best" in (
            outline["scheduler"] or ()
        ):
            for name in ("best", "num_bad_epochs", "cooldown_counter"):
                setattr(self._scheduler, name, outline["scheduler"][name])
            rates = zip(
                groups, outline["first_rates"], self._rates(outline["groups"]), strict=False
            )
            for group, first, latest in rates:
                group["lr"] *= latest / first if first else 1
        if alike:
            self._take_entries(outline, arrays)

    @staticmethod
    def _rates(groups: list[dict[str, Any]]) -> list[float]:
        return [float(group.get("lr") or 0) for group in groups]

    def _advance(self) -> None:
        if (
            isinstance(self._scheduler, OneCycleLR)
            and self._scheduled >= self._scheduler.total_steps
        ):
            raise ConfigError(
                f"OneCycleLR has run out, after {self._scheduled:,} steps. Raise total_steps."
            )
        self._scheduler.step()
        self._scheduled += 1

    def _group(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"params": [self._parameters[number] for number in stored["params"]]}

    def _entries(self) -> Iterator[tuple[int, str, Any]]:
        """Each parameter's number, with each part of its state and its gradient."""
        for number, parameter in enumerate(self._parameters):
            state = self._optimizer.state.get(parameter, {})
            yield from ((number, key, state[key]) for key in sorted(state))
            if parameter.grad is not None:
                yield number, _GRADIENT, parameter.grad

    def _take_entries(self, outline: dict[str, Any], arrays: list[Array]) -> None:
        self._optimizer.state.clear()
        for parameter in self._parameters:
            parameter.grad = None
        stored = iter(arrays)
        for number, key, dense, value in outline["entries"]:
            parameter = self._parameters[number]
            if dense:
                dtype, on_cpu = value
                value = from_array(next(stored), dtype)
                if value.shape == parameter.shape and value.ndim:  # as channels_last may be
                    value = torch.empty_like(parameter, dtype=dtype).copy_(value)
                elif not on_cpu:
                    value = value.to(device())
            if key == _GRADIENT:
                parameter.grad = value
            else:
                self._optimizer.state[parameter][key] = value


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _has_axes(value: Any) -> bool:
    return _is_dense(value) and value.ndim > 0
