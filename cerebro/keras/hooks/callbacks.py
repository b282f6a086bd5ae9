"""A trial's callbacks, whose state is carried from hop to hop."""

from pathlib import Path
from string import Formatter
from typing import Any

import keras

from cerebro.errors import ConfigError
from cerebro.keras import internals
from cerebro.keras.estimator import Estimator
from cerebro.keras.hooks.pickling import KerasObjects
from cerebro.training.shared_objects import contents


class Callbacks:
    """Calls a trial's callbacks and its `on_epoch_end`, and pickles their state between hops."""

    def __init__(self, estimator: Estimator, epochs: int, steps: int | None, by_name: bool) -> None:
        self._members = list(estimator.callbacks or [])
        if estimator.on_epoch_end:
            self._members.append(_EpochEnd(estimator.on_epoch_end))
        self.shared = KerasObjects(estimator.model, self._members, by_name)
        if self._members:  # callbacks may read model.history, as under fit
            estimator.model.history = keras.callbacks.History()
            self._members.append(estimator.model.history)
        self._params = {"verbose": 0, "epochs": epochs, "steps": steps}
        for member in self._members:
            member.set_model(estimator.model)
            member.set_params(self._params)

    def __bool__(self) -> bool:
        return bool(self._members)

    @property
    def files(self) -> list[str]:
        """The files that Keras's own callbacks overwrite, but for those named by a metric."""
        found = []
        for member in self._members:
            if isinstance(member, keras.callbacks.CSVLogger) and not member.append:
                found.append(str(member.filename))
            elif isinstance(member, keras.callbacks.ModelCheckpoint):
                fields = {field for _, field, _, _ in Formatter().parse(str(member.filepath))}
                if fields <= {None, "epoch", "batch"}:
                    found.append(str(member.filepath))
        return found

    def call(self, hook: str, *args: Any) -> None:
        for member in self._members:
            if isinstance(member, keras.callbacks.CSVLogger) and hook == "on_epoch_end":
                _reopen(member)
            getattr(member, hook)(*args)

    def call_users(self, hook: str, *args: Any) -> None:
        """Calls only the user's own code, so that Keras's callbacks write and restore nothing."""
        for member in self._members:
            is_lambda = isinstance(member, keras.callbacks.LambdaCallback)
            if is_lambda or not internals.is_keras_own(type(member)):
                getattr(member, hook)(*args)

    def watch_batches(self, phase: str) -> bool:
        """Whether any callback hears of each "train" or "test" batch."""
        return any(
            function is not getattr(keras.callbacks.Callback, hook)
            for hook, function in _batch_hooks(self._members, phase)
        )

    def pack(self) -> bytes:
        """The state of all callbacks in one pickle, so that what they share stays shared."""
        for member in self._members:
            _close_files(member)
        attributes = [vars(member) for member in self._members]
        cells = [contents(cell) for _, cell in self.shared.cells]
        try:
            return self.shared.dumps((attributes, cells))
        except Exception as error:
            raise ConfigError(
                f"A trial moves between workers, and its callbacks' state must travel with it, but "
                f"{self.shared.culprit(self._members)} cannot be pickled: {error}. "
                "Create such an object inside the hook that uses it, and do not keep it."
            ) from error

    def unpack(self, content: bytes) -> None:
        attributes, cells = self.shared.loads(content)
        for member, state in zip(self._members, attributes, strict=True):
            vars(member).clear()
            vars(member).update(state)
            member.set_params(self._params)
        self.shared.fill_cells(cells)


class _EpochEnd(keras.callbacks.Callback):  # type: ignore[misc]
    """An Estimator's `on_epoch_end`, as a callback."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.function(self.model, epoch, logs)


def hears_batches(estimator: Estimator) -> bool:
    """Whether any of the user's own code runs between batches, where it could change the model."""
    hooks = [
        *_batch_hooks(estimator.callbacks, "train"),
        *_batch_hooks(estimator.callbacks, "test"),
    ]
    return not all(internals.is_keras_own(function) for _, function in hooks)


def _batch_hooks(members: Any, phase: str) -> list[tuple[str, Any]]:
    """Each member's hooks for a "train" or "test" batch: a name, and a method's function."""
    hooks = [f"on_{phase}_batch_begin", f"on_{phase}_batch_end"]
    if phase == "train":
        hooks += ["on_batch_begin", "on_batch_end"]
    return [
        (hook, getattr(getattr(member, hook), "__func__", None))
        for member in members
        if not _only_per_epoch(member)
        for hook in hooks
    ]


def _only_per_epoch(member: Any) -> bool:
    """Whether it is one of Keras's two callbacks whose batch hooks are set to do nothing."""
    if type(member) is keras.callbacks.ModelCheckpoint:
        return bool(member.save_freq == "epoch")
    return type(member) is keras.callbacks.TensorBoard and member.update_freq == "epoch"


def _close_files(member: Any) -> None:
    if isinstance(member, keras.callbacks.CSVLogger):
        if member.csv_file:
            member.csv_file.close()
        member.append_header &= member.keys is None
        member.csv_file = member.writer = None
    elif isinstance(member, keras.callbacks.TensorBoard):
        internals.close_summary_writers(member)


def _reopen(logger: Any) -> None:
    if logger.csv_file is None or logger.csv_file.closed:
        logger.csv_file = Path(logger.filename).open("a", newline="")  # noqa: SIM115
