"""The callbacks that users derive from, or use as they are."""

import difflib
import inspect
import math
from typing import Any

from cerebro.checks import check_integer, finite_number, listed, one_of
from cerebro.errors import ConfigError
from cerebro.training.estimator import check_function

_OF_OTHERS = ("setup", "teardown", "set_model", "set_params", "before_fit", "after_fit")


class Callback:
    """Runs between a trial's steps and epochs. Override any of the methods.

    Its attributes move with the trial, and so must be picklable. To end the trial, set
    `self.model.stop_training = True`.

    Attributes:
        model: The trial's `nn.Module`.
        optimizer: Its optimizer, or the list of them.
        lr_scheduler: Its scheduler, the list of them, or None.

    >>> class Thaw(Callback):
    ...     def on_epoch_begin(self, epoch, logs):
    ...         self.model.base.requires_grad_(epoch >= 2)
    """

    model: Any = None
    optimizer: Any = None
    lr_scheduler: Any = None

    def on_train_begin(self, logs: dict[str, Any]) -> None:
        """Comes once, before the trial's first epoch."""

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any]) -> None:
        """Comes after `model.train()`, so a part that it puts in eval mode stays so."""

    def on_step_end(self, step: int, logs: dict[str, Any]) -> None:
        """Comes after each optimizer step, counted from 1. `logs` has its "loss" and "lr"."""

    def on_validation_begin(self) -> None:
        """Comes before each epoch's validation, which runs in eval mode."""

    def on_validation_end(self) -> None:
        """Comes after each epoch's validation, and before `on_epoch_end`."""

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        """Comes after validation. `logs` has "loss", "val_loss" and the metrics likewise."""

    def on_train_end(self, logs: dict[str, Any]) -> None:
        """Comes before the model is stored. If it changes the weights, they are scored again."""


def check_hooks(callback: Callback) -> None:
    """Refuses a method that looks like a hook, and that nothing would call or could call."""
    hooks, owner = [name for name in vars(Callback) if name.startswith("on_")], type(callback)
    for hook in hooks:
        parameters = list(inspect.signature(getattr(Callback, hook)).parameters)[1:]
        check_function(f"{owner.__name__}.{hook}", getattr(callback, hook), *parameters)
    methods = dict(inspect.getmembers(owner, inspect.isfunction))
    called = {name for method in methods.values() for name in method.__code__.co_names}
    for name in sorted(methods.keys() - {*hooks, *called}):
        if name.startswith("_"):
            continue
        is_typo = difflib.get_close_matches(name.lower(), hooks, cutoff=0.8)
        if name.startswith("on_") or name in _OF_OTHERS or is_typo:
            raise ConfigError(
                f"Cerebro would never call {owner.__name__}.{name}. A callback's hooks are "
                f"{', '.join(hooks)}. Use one of those, or if it is no hook, begin its name with "
                "an underscore."
            )


class EarlyStopping(Callback):
    """Ends a trial once a metric has stopped improving.

    Args:
        monitor: A name in the logs.
        patience: It stops after this many epochs with no improvement, and at least one.
        min_delta: The least change that counts as one.
        mode: "min" or "max". By default "min" for a loss, and "max" for "accuracy".
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 0,
        min_delta: float = 0,
        *,
        mode: str | None = None,
    ) -> None:
        known = {"loss": "min", "accuracy": "max"}.get(monitor.removeprefix("val_"))
        if not (mode := one_of("mode", mode, ("min", "max", None)) or known):
            raise ConfigError(f'EarlyStopping needs mode="min" or mode="max" for "{monitor}".')
        self._monitor, self._sign = monitor, 1 if mode == "min" else -1
        self._patience = check_integer("patience", patience, 0)
        self._min_delta = abs(finite_number("min_delta", min_delta))
        self._best, self._waited = math.inf, 0

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if self._monitor not in logs:
            raise ConfigError(f'EarlyStopping monitors "{self._monitor}", not in {listed(logs)}.')
        cost = self._sign * logs[self._monitor]
        if cost < self._best - self._min_delta:
            self._best, self._waited = cost, 0
            return
        self._waited += 1
        if self._waited >= self._patience:
            self.model.stop_training = True
