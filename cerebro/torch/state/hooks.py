"""Calling a trial's callbacks."""

from typing import Any

from cerebro.errors import ConfigError
from cerebro.torch.callbacks import Callback
from cerebro.torch.estimator import Estimator


class Hooks:
    """The callbacks and `on_epoch_end`."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._callbacks = list(estimator.callbacks or ())
        self._parts = {"model": estimator.model, "optimizer": estimator.optimizer}
        self.lend(estimator.lr_scheduler)

    def __bool__(self) -> bool:
        return bool(self._callbacks or self._estimator.on_epoch_end)

    def lend(self, scheduler: Any) -> None:
        """Gives each callback the model, the optimizer and this scheduler."""
        self._parts["lr_scheduler"] = scheduler
        for callback in self._callbacks:
            vars(callback).update(self._parts)

    def has(self, hook: str) -> bool:
        """Whether any callback does something in this hook."""
        methods = (getattr(callback, hook) for callback in self._callbacks)
        return any(getattr(m, "__func__", m) is not getattr(Callback, hook) for m in methods)

    def call(self, hook: str, *arguments: Any) -> bool:
        """Returns whether one of them has asked to stop."""
        model = self._estimator.model
        model.stop_training = False
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)
            for name, part in self._parts.items():
                if getattr(callback, name) is not part:
                    raise ConfigError(f"A callback may change the {name}, but not replace it.")
        if hook == "on_epoch_end" and self._estimator.on_epoch_end:
            self._estimator.on_epoch_end(model, *arguments)
        return bool(model.stop_training)
