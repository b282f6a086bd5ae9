"""Carrying a Keras trial's state, and noting the changes after which its steps are traced again."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from cerebro.errors import ConfigError
from cerebro.keras import internals
from cerebro.keras.estimator import Estimator
from cerebro.keras.hooks.state import VARIABLES, KerasState, list_model_roots
from cerebro.keras.optimizers import list_optimizers
from cerebro.storage.checksums import checksum

Flags = tuple[list[bool], list[bool]]


class Edits:
    """A log of what hooks have done to the model, beside the `state` that carries the results.

    Each entry makes the traced steps stale. A `compile` or a new optimizer is also replayed by
    every worker, since each needs its own variables for those.

    Attributes:
        variables: Those that the trial reaches in any way, as through a callback.
    """

    def __init__(self, estimator: Estimator, callbacks: list[Any]) -> None:
        self.log: list[bytes] = []
        self._model = model = estimator.model
        self._message: list[Any] = []  # an entry's arguments, on their way into or out of it
        self._used: list[Any] = []  # the optimizers, in the order in which the model has had them
        self.state = KerasState({"edit": self._message, "used": self._used})
        self._in_steps = set(map(id, self.state.extend(self._list_step_roots())))
        self.state.extend({f"callbacks.{n}": each for n, each in enumerate(callbacks)})
        self.variables = _list_variables(self.state.objects)
        self._used += [model.optimizer]
        functions = {name: getattr(estimator, name) for name in ("transformation_fn", "augment_fn")}
        reached = self.state.extend(functions)
        # The layers that a function calls do not train, and are seeded for each hop.
        of_layers = {id(v) for x in reached if isinstance(x, keras.Layer) for v in x.variables}
        self.variables += [
            v for v in reached if isinstance(v, VARIABLES) and id(v) not in of_layers
        ]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Logs the edits that are made within the block."""
        model, before, own_compile = self._model, self._digest(), self._model.compile

        def compile_and_log(*args: Any, **kwargs: Any) -> None:
            entry = self._dump("compile", args, kwargs)
            own_compile(*args, **kwargs)
            self._adopt(entry, [args, kwargs])

        with internals.replacing(model, compile=compile_and_log):
            yield
        for optimizer in list_optimizers(model):
            if not any(optimizer is each for each in self.state.objects):
                self._adopt(self._dump("optimizer", (optimizer,), {}), [optimizer])
        self._note_optimizer()
        after = self._digest()
        if after != before:
            self.log.append(pickle.dumps(("change", after)))

    def catch_up(self, log: Sequence[bytes]) -> None:
        """Makes the edits that other workers have added to the log. Load the state afterwards."""
        for entry in log[len(self.log) :]:
            kind, detail = pickle.loads(entry)
            if kind == "change":
                self.log.append(entry)
                continue
            self.state.load(detail[0], detail[1], until="edit")
            args, kwargs = self._message.pop()
            if kind == "compile":
                self._model.compile(*args, **kwargs)
            self._adopt(entry, [args, kwargs] if kind == "compile" else [*args])

    def follow_model(self) -> None:
        """Watches what the model has come to reach, such as an object that a callback lent it."""
        self._in_steps.update(map(id, self.state.reach(self._list_step_roots().values())))

    def _list_step_roots(self) -> dict[str, Any]:
        model = self._model
        return list_model_roots(model) | {
            "losses": internals.loss_objects(model),
            "metrics": internals.list_metrics(model),
        }

    def _digest(self) -> str:
        """Digests the changes in all that the steps reach."""
        self.state.is_strict = True
        try:
            saved = self.state.save(selection=lambda value, *_: id(value) in self._in_steps)
        finally:
            self.state.is_strict = False
        content = saved.content.partition(b"\n")[2]  # its first line names the frozen weights
        return checksum(b"".join([content, *(array.tobytes() for array in saved.arrays)]))

    def _dump(self, kind: str, args: Any, kwargs: Any) -> bytes:
        self._message.append((args, kwargs))
        try:
            return pickle.dumps((kind, tuple(self.state.save(within=[self._message]))))
        finally:
            self._message.clear()

    def _adopt(self, entry: bytes, given: list[Any]) -> None:
        """Logs an entry. What it has made counts as built from now on, as on every worker."""
        made = [*given]
        if pickle.loads(entry)[0] == "compile":
            made += [*list_optimizers(self._model), *self._model.metrics]
        self._in_steps.update(map(id, self.state.extend({f"edit {len(self.log)}": made})))
        self.log.append(entry)

    def _note_optimizer(self) -> None:
        """Refuses the return of an earlier optimizer, whose variables have stayed behind."""
        optimizer = self._model.optimizer
        if optimizer is self._used[-1]:
            return
        if any(optimizer is each for each in self._used):
            raise ConfigError(
                "A callback gave the model back an optimizer that it had replaced, but only the "
                "present one's state travels between workers. Give it a new optimizer."
            )
        self._used.append(optimizer)


def read_flags(model: Any) -> Flags:
    """Tells which layers, and which weights, are trainable."""
    layers = [bool(layer.trainable) for layer in internals.all_layers(model)]
    return layers, [bool(weight.trainable) for weight in model.weights]


def apply_flags(model: Any, flags: Flags) -> None:
    for layer, trainable in zip(internals.all_layers(model), flags[0], strict=True):
        internals.set_trainable_alone(layer, trainable)
    for weight, trainable in zip(model.weights, flags[1], strict=True):
        weight.trainable = trainable


def _list_variables(objects: list[Any]) -> list[Any]:
    found = [each for each in objects if isinstance(each, VARIABLES)]
    holders = (each for each in objects if isinstance(each, keras.Layer | keras.metrics.Metric))
    return found + [variable for holder in holders for variable in holder.variables]
