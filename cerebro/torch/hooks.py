"""Calling a trial's callbacks, and carrying the state of its functions from hop to hop."""

from types import FunctionType
from typing import Any

from cerebro.errors import ConfigError
from cerebro.torch.estimator import Estimator
from cerebro.torch.weights import Weights
from cerebro.training.shared_objects import SharedObjects, contents


class Hooks:
    """The callbacks and `on_epoch_end`. It also keeps what `step_fn` and `augment_fn` enclose."""

    def __init__(self, estimator: Estimator, weights: Weights) -> None:
        self._model, self._on_epoch_end = estimator.model, estimator.on_epoch_end
        self._callbacks = list(estimator.callbacks or ())
        parts = {name: getattr(estimator, name) for name in ("model", "optimizer", "lr_scheduler")}
        for callback in self._callbacks:
            vars(callback).update(parts)
        known = [*weights.modules, *weights.tensors(), estimator, estimator.optimizer]
        known += [*filter(None, [estimator.lr_scheduler]), *self._callbacks]
        functions = [estimator.on_epoch_end, estimator.step_fn, estimator.augment_fn]
        # An object with `__call__` keeps its state in attributes, as a callback does.
        objects = [f for f in functions if f and isinstance(type(f).__call__, FunctionType)]
        self._objects: list[Any] = [*objects, *self._callbacks]
        roots = [*functions, *map(type, self._objects), *map(vars, self._objects)]
        self.shared = SharedObjects([*known, *self._objects], roots)

    def __bool__(self) -> bool:
        return bool(self._callbacks or self._on_epoch_end)

    def call(self, hook: str, *arguments: Any) -> bool:
        """Returns whether one of them has asked to stop."""
        self._model.stop_training = False
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)
        if hook == "on_epoch_end" and self._on_epoch_end:
            self._on_epoch_end(self._model, *arguments)
        return bool(self._model.stop_training)

    def pack(self) -> bytes:
        cells = [contents(cell) for _, cell in self.shared.cells]
        try:
            return self.shared.dumps(([vars(each) for each in self._objects], cells))
        except Exception as error:
            raise ConfigError(
                "A trial moves between workers with the state of its callbacks and functions, but "
                f"{self.shared.culprit(self._objects)} cannot be pickled: {error}. Create such an "
                "object where it is used, and do not keep it."
            ) from error

    def unpack(self, content: bytes) -> None:
        attributes, cells = self.shared.loads(content)
        for each, state in zip(self._objects, attributes, strict=True):
            vars(each).clear()
            vars(each).update(state)
        self.shared.fill_cells(cells)
