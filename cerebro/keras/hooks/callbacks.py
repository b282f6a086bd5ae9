"""Calling a trial's callbacks, as `model.fit` would."""

from pathlib import Path
from string import Formatter
from typing import Any

import keras

from cerebro.keras import internals
from cerebro.keras.estimator import Estimator


class Callbacks:
    """A trial's callbacks and its `on_epoch_end`, and last of all the model's `History`."""

    def __init__(self, estimator: Estimator, epochs: int, steps: int | None) -> None:
        self.members = list(estimator.callbacks or [])
        if estimator.on_epoch_end:
            self.members.append(_EpochEnd(estimator.on_epoch_end))
        if self.members:  # callbacks may read model.history, as under fit
            estimator.model.history = keras.callbacks.History()
            self.members.append(estimator.model.history)
        params = {"verbose": 0, "epochs": epochs, "steps": steps}
        for member in self.members:
            member.set_model(estimator.model)
            member.set_params(params)

    def __bool__(self) -> bool:
        return bool(self.members)

    @property
    def files(self) -> list[str]:
        """The files that Keras's own callbacks overwrite, but for those named by a metric."""
        found = []
        for member in self.members:
            if isinstance(member, keras.callbacks.CSVLogger) and not member.append:
                found.append(str(member.filename))
            elif isinstance(member, keras.callbacks.ModelCheckpoint):
                fields = {field for _, field, _, _ in Formatter().parse(str(member.filepath))}
                if fields <= {None, "epoch", "batch"}:
                    found.append(str(member.filepath))
        return found

    def call(self, hook: str, *args: Any) -> None:
        for member in self.members:
            if isinstance(member, keras.callbacks.CSVLogger) and hook == "on_epoch_end":
                _reopen(member)
            getattr(member, hook)(*args)

    def call_users(self, hook: str, *args: Any) -> None:
        """Calls only the user's own code, so that Keras's callbacks write and restore nothing."""
        for member in self.members:
            is_lambda = isinstance(member, keras.callbacks.LambdaCallback)
            if is_lambda or not internals.is_keras_own(type(member)):
                getattr(member, hook)(*args)

    def watch_batches(self, phase: str) -> bool:
        """Whether any callback hears of each "train" or "test" batch."""
        return any(
            function is not getattr(keras.callbacks.Callback, hook)
            for hook, function in _batch_hooks(self.members, phase)
        )

    def close_files(self) -> None:
        """Closes the files of Keras's own callbacks, which cannot travel."""
        for member in self.members:
            if isinstance(member, keras.callbacks.CSVLogger):
                if member.csv_file:
                    member.csv_file.close()
                member.append_header &= member.keys is None
                member.csv_file = member.writer = None
            elif isinstance(member, keras.callbacks.TensorBoard):
                internals.close_summary_writers(member)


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


def _reopen(logger: Any) -> None:
    if logger.csv_file is None or logger.csv_file.closed:
        logger.csv_file = Path(logger.filename).open("a", newline="")  # noqa: SIM115
