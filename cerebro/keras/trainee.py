"""One trial's model on one worker: built and traced once, with its state swapped in and out."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

from cerebro.data.summary import Summary
from cerebro.data.view import View
from cerebro.errors import ConfigError
from cerebro.events import Checkpoint, Hop
from cerebro.keras import engines, internals, variables
from cerebro.keras.binding import bind
from cerebro.keras.blueprint import Blueprint
from cerebro.keras.building import build, custom_scope
from cerebro.keras.callbacks import Callbacks
from cerebro.keras.edits import Edits
from cerebro.keras.likeness import likeness_of
from cerebro.keras.loops import NO_LOSS, Step
from cerebro.keras.optimizers import optimizers_of, rebuilt
from cerebro.keras.session import Session
from cerebro.keras.sidecar import Progress, Sidecar
from cerebro.keras.weighting import class_weighting


class Trainee:
    def __init__(self, blueprint: Blueprint, hop: Hop) -> None:
        self._engine = engines.current()
        code = blueprint.code()
        self.space = code.space
        self.point = hop.point
        seed, summary = blueprint.settings.seed, Summary(blueprint.layout)
        self.estimator = build(code.builder, code.params(hop.point), seed, hop.trial, summary)
        self.model = self.estimator.model
        self.progress = Progress()
        self.centre: list[Any] = []  # what a data-parallel trial's centre remembers
        self.checkpoint: Checkpoint | None = None  # the one whose state it holds
        with self.custom_objects():
            self.signature = bind(self.estimator, blueprint.layout)
        self.view = View(self.signature.wires, self.signature.columns, self.estimator.row_filter)
        function = self.estimator.transformation_fn
        self.transformation = (
            self._engine.transformation(function, self.signature) if function else None
        )
        class_weight = self.estimator.class_weight
        self._weighting = class_weighting(class_weight, self.signature) if class_weight else None
        self._generator = internals.shared_seed_generator()
        self._batch = self._batch_spec()
        self._make_loops([])
        self.callbacks = Callbacks(self.estimator, blueprint.num_epochs, self._steps(blueprint))
        self.edits = Edits(self.model, self.callbacks.landmarks)
        self._group_variables()

    @property
    def nbytes(self) -> int:
        everything = [variable for group in self.groups.values() for variable in group]
        return sum(math.prod(v.shape) * self._engine.item_size(v) for v in everything)

    def weights(self) -> list[Any]:
        return variables.read(self.groups["weights"])

    def values(self) -> variables.Values:
        values = {name: variables.read(group) for name, group in self.groups.items()}
        return values | {"centre": self.centre} if self.centre else values

    def sidecar(self) -> bytes:
        callbacks = self.callbacks.pack() if self.callbacks else None
        metrics, edits, kinds = variables.read(self.metrics), self.edits, self.optimizer_kinds()
        return Sidecar(self.progress, metrics, edits.log, edits.flags(), kinds, callbacks).dumps()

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
            self.centre = values.get("centre", [])
        variables.assign(self.metrics, sidecar.metrics)
        self.progress = sidecar.progress

    @contextmanager
    def hooks(self) -> Iterator[Callable[..., None]]:
        """Gives the way to call hooks. What they do to the model takes effect afterwards."""
        if not self.callbacks:
            yield lambda *_: None
            return
        self.model.stop_training = self.progress.stop
        internals.use_shared_seed_generator(self._generator)
        with self.retraced_if_edited(), self.edits.watching(), self.custom_objects():
            yield self.callbacks.call
        self.progress.stop = bool(self.model.stop_training)

    @contextmanager
    def retraced_if_edited(self) -> Iterator[None]:
        edits, trained = len(self.edits.log), self._trained
        yield
        if len(self.edits.log) > edits:
            changed = trained != [id(weight) for weight in self.model.trainable_weights]
            self._make_loops(optimizers_of(self.model) if changed else [])
            self._group_variables()

    def custom_objects(self) -> Any:
        return custom_scope(self.estimator)

    def _batch_spec(self) -> Any:
        if self.transformation:
            return self.transformation.batch_spec()
        return self.signature.nest([self._engine.batch_spec(w) for w in self.signature.wires])

    def _steps(self, blueprint: Blueprint) -> int | None:
        if self.estimator.transformation_fn or not self.view.keeps_all:
            return None
        train, size = blueprint.layout.train, self.estimator.batch_size
        return sum(math.ceil(train.rows_in(p) / size) for p in range(len(train.partitions)))

    def _make_loops(self, outgrown: list[Any]) -> None:
        """The `outgrown` optimizers were built for other trainable variables."""
        internals.use_shared_seed_generator(self._generator)
        build_first = self._engine.builds_before_tracing(self.model)
        with self.custom_objects(), _mistakes_named():
            with rebuilt(outgrown):
                if build_first:
                    internals.build_symbolically(self.model, self._batch)
                else:
                    self._trace()
            if build_first:
                self._trace()
        self._trained = [id(weight) for weight in self.model.trainable_weights]

    def _trace(self) -> None:
        model, size = self.model, self.estimator.batch_size
        jit = bool(self.estimator.jit_compile or model.jit_compile)
        around = self._generator, self._batch, jit, astuple(Session.current()), self._weighting
        likeness = likeness_of(model, *around)
        self.plain = likeness is not None  # made of Keras's own parts, and nothing else
        train = Step(model, "train_step", self._batch, size, jit, likeness, self._weighting)
        self.train = self._engine.loop(train)
        self.test = self._engine.loop(Step(model, "test_step", self._batch, size, jit, likeness))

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
        self.metrics = self.groups.pop("metrics")


@contextmanager
def _mistakes_named() -> Iterator[None]:
    """Keras finds these only as it builds or traces a step."""
    try:
        yield
    except ValueError as error:
        if "No loss to compute" in str(error):
            raise ConfigError(NO_LOSS) from None
        if "Could not interpret" in str(error):
            raise ConfigError(
                f"{error}. Use one of Keras's names, or pass the object itself."
            ) from error
        raise
