"""One trial's model on one worker: built and traced once, with its state swapped in and out."""

import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import Any

import keras
import tensorflow as tf

from cerebro.data.summary import Summary
from cerebro.data.view import View
from cerebro.errors import ConfigError
from cerebro.events import Checkpoint, Hop
from cerebro.keras import internals, transformation, variables
from cerebro.keras.binding import bind
from cerebro.keras.blueprint import Blueprint
from cerebro.keras.building import build
from cerebro.keras.callbacks import Callbacks
from cerebro.keras.edits import Edits, Flags
from cerebro.keras.likeness import likeness_of
from cerebro.keras.loops import Loop
from cerebro.keras.optimizers import optimizers_of, rebuilt
from cerebro.keras.session import Session
from cerebro.keras.weighting import class_weighting


@dataclass
class Progress:
    """Where a trial stands within `fit`."""

    tally: Any = None
    batches: int = 0  # in this pass
    checksum: int = 0  # of the rows in this pass
    logs: dict[str, Any] = field(default_factory=dict)  # the latest epoch's, by Keras's names
    stop: bool = False
    stale: bool = True  # the weights are not those that were last validated


@dataclass
class Sidecar:
    """The part of a checkpoint that only training reads."""

    progress: Progress
    metrics: list[Any]
    edits: list[bytes]
    flags: Flags
    optimizers: list[str]
    callbacks: bytes | None


class Trainee:
    def __init__(self, blueprint: Blueprint, hop: Hop) -> None:
        code = blueprint.code()
        self.space = code.space
        self.point = hop.point
        seed, summary = blueprint.settings.seed, Summary(blueprint.layout)
        self.estimator = build(code.builder, code.params(hop.point), seed, hop.trial, summary)
        self.model = self.estimator.model
        self.progress = Progress()
        self.checkpoint: Checkpoint | None = None  # the one whose state it holds
        with self._custom_objects():
            self.signature = bind(self.estimator, blueprint.layout)
        self.view = View(self.signature.wires, self.signature.columns, self.estimator.row_filter)
        class_weight = self.estimator.class_weight
        self._weighting = class_weighting(class_weight, self.signature) if class_weight else None
        self._generator = internals.shared_seed_generator()
        self._batch = self._batch_spec()
        self._trace()
        self.callbacks = Callbacks(self.estimator, blueprint.num_epochs, self._steps(blueprint))
        self.edits = Edits(self.model, self.callbacks.landmarks)
        self._group_variables()

    @property
    def nbytes(self) -> int:
        everything = [variable for group in self.groups.values() for variable in group]
        return sum(math.prod(variable.shape) * variable.dtype.size for variable in everything)

    def weights(self) -> list[Any]:
        return variables.read(self.groups["weights"])

    def values(self) -> variables.Values:
        return {name: variables.read(group) for name, group in self.groups.items()}

    def sidecar(self) -> bytes:
        callbacks = self.callbacks.pack() if self.callbacks else None
        metrics, edits, kinds = variables.read(self._metrics), self.edits, self.optimizer_kinds()
        return pickle.dumps(
            Sidecar(self.progress, metrics, edits.log, edits.flags(), kinds, callbacks)
        )

    def optimizer_kinds(self) -> list[str]:
        return [type(optimizer).__name__ for optimizer in optimizers_of(self.model)]

    def can_reach(self, sidecar: Sidecar) -> bool:
        """Edits cannot be undone, so going back before one takes a new build."""
        return sidecar.edits[: len(self.edits.log)] == self.edits.log

    def restore(self, sidecar: Sidecar, values: variables.Values | None) -> None:
        """`values` is None when the variables are already the right ones."""
        with self.retraced_if_edited():
            self.edits.catch_up(sidecar.edits)
            if sidecar.callbacks is not None:  # before tracing, since the model may read its state
                self.callbacks.unpack(sidecar.callbacks)
        if values is not None:
            for name, group in self.groups.items():
                variables.assign(group, values.get(name, []))
        variables.assign(self._metrics, sidecar.metrics)
        self.progress = sidecar.progress

    @contextmanager
    def hooks(self) -> Iterator[Callable[..., None]]:
        """Gives the way to call hooks. What they do to the model takes effect afterwards."""
        if not self.callbacks:
            yield lambda *_: None
            return
        self.model.stop_training = self.progress.stop
        internals.use_shared_seed_generator(self._generator)
        with self.retraced_if_edited(), self.edits.watching(), self._custom_objects():
            yield self.callbacks.call
        self.progress.stop = bool(self.model.stop_training)

    @contextmanager
    def retraced_if_edited(self) -> Iterator[None]:
        edits, trained = len(self.edits.log), self._trained
        yield
        if len(self.edits.log) > edits:
            changed = trained != [id(weight) for weight in self.model.trainable_weights]
            with rebuilt(optimizers_of(self.model) if changed else []):
                self._trace()
            self._group_variables()

    def _custom_objects(self) -> Any:
        return keras.saving.custom_object_scope(dict(self.estimator.custom_objects or {}))

    def _batch_spec(self) -> Any:
        wires, function = self.signature.wires, self.estimator.transformation_fn
        if function is None:
            return self.signature.nest([tf.TensorSpec((None, *w.shape), w.dtype) for w in wires])
        rows = self.signature.nest([tf.zeros((1, *wire.shape), wire.dtype) for wire in wires])
        dataset = transformation.transformed(function, rows, 0)
        return transformation.batches(dataset, self.signature, 2).element_spec

    def _steps(self, blueprint: Blueprint) -> int | None:
        if self.estimator.transformation_fn or not self.view.keeps_all:
            return None
        train, size = blueprint.layout.train, self.estimator.batch_size
        return sum(math.ceil(train.rows_in(p) / size) for p in range(len(train.partitions)))

    def _trace(self) -> None:
        model = self.model
        internals.use_shared_seed_generator(self._generator)
        jit = bool(self.estimator.jit_compile or model.jit_compile)
        with self._custom_objects():
            if type(model).train_step is keras.Model.train_step:
                self._build_step()
            around = self._generator, self._batch, jit, astuple(Session.current()), self._weighting
            likeness = likeness_of(model, *around)
            try:
                self.train = Loop(model, "train_step", self._batch, jit, likeness, self._weighting)
            except ValueError as error:
                if "No loss to compute" not in str(error):
                    raise
                raise ConfigError(
                    'The Estimator has no loss. Pass one, as in loss="mse".'
                ) from None
            self.test = Loop(model, "test_step", self._batch, jit, likeness)
        self._trained = [id(weight) for weight in model.trainable_weights]

    def _build_step(self) -> None:
        """Make the variables first, or `tf.function` would trace the step twice."""
        try:
            internals.build_symbolically(self.model, self._batch)
        except ValueError as error:
            if "Could not interpret" not in str(error):
                raise
            raise ConfigError(
                f"{error}. Use one of Keras's names, or pass the object itself."
            ) from error

    def _group_variables(self) -> None:
        """ "others" are what only the traced steps or the callbacks know of."""
        model = self.model
        self.groups = variables.grouped(
            weights=model.weights,
            seeds=[*model.variables, self._generator.state],
            metrics=[variable for metric in model.metrics for variable in metric.variables],
            optimizers=[v for optimizer in optimizers_of(model) for v in optimizer.variables],
            others=[
                *self.callbacks.landmarks.variables,
                *self.train.variables,
                *self.test.variables,
            ],
        )
        self._metrics = self.groups.pop("metrics")
