"""Calling a trial's callbacks."""

from typing import Any

from cerebro.errors import ConfigError
from cerebro.torch.estimator import Estimator

_PARTS = ("model", "optimizer", "lr_scheduler")


class Hooks:
    """The callbacks and `on_epoch_end`."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._callbacks = list(estimator.callbacks or ())
        self._parts = {name: getattr(estimator, name) for name in _PARTS}
        for callback in self._callbacks:
            vars(callback).update(self._parts)

    def __bool__(self) -> bool:
        return bool(self._callbacks or self._estimator.on_epoch_end)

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
