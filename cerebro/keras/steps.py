"""A model's traced steps of training and validation, and the variables that they use."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from cerebro.errors import CerebroError
from cerebro.events import Settings
from cerebro.keras import backends, internals, variables, xla
from cerebro.keras.backends.graph_key import make_graph_key
from cerebro.keras.backends.loops import Loop, ModelStep
from cerebro.keras.backends.numbers import MOST_INPUTS, Numbers
from cerebro.keras.building import custom_scope
from cerebro.keras.estimator import Estimator
from cerebro.keras.frozen.cut import Cut, Misjudged
from cerebro.keras.frozen.planning import Cuts, FrozenPart
from cerebro.keras.optimizers import list_optimizers, rebuilding
from cerebro.keras.scoring.binary_metrics import taking_second_class
from cerebro.keras.scoring.requirements import no_test_step_error
from cerebro.keras.scoring.validation_loss import ValidationLoss
from cerebro.keras.sequences.padding import LabelPadding
from cerebro.keras.sequences.stateful import fixed_batch_size
from cerebro.keras.weighting import class_weighting
from cerebro.layout import Layout
from cerebro.models.signature import Signature
from cerebro.training.export.interface import gist

_log = logging.getLogger("cerebro.sharing")


class Steps:
    """The two loops of one model. They must be traced again after a callback has edited it.

    Attributes:
        plain: Whether the model is made of Keras's own parts, and nothing else.
        cuts: Where each loop starts from frozen layers' kept outputs, if it does.
        loss: Reads the totals of the validation loop.
    """

    def __init__(
        self,
        estimator: Estimator,
        signature: Signature,
        layout: Layout,
        batches: tuple[Any, Any],
        frozen: FrozenPart,
        settings: Settings,
    ) -> None:
        """`batches` are the nests of specs that a step of training and of validation takes."""
        self._estimator, self._model, self._batches = estimator, estimator.model, batches
        self._backend = backends.current()
        class_weight = estimator.class_weight
        self._weighting = class_weighting(class_weight, signature) if class_weight else None
        self._padding, self._signature = LabelPadding(self._model, signature), signature
        self._fixed_size = fixed_batch_size(self._model)
        self._generator = internals.shared_seed_generator()
        self._frozen, self._layout, self._settings = frozen, layout, settings
        self._obstacle: str | None = None
        self._make_loops([])

    @property
    def obstacle(self) -> str | None:
        """Why training goes without XLA, if it has the many small steps that would gain by it."""
        return self._obstacle or self.train.obstacle

    def retrace(self) -> None:
        changed = self._trained != [id(weight) for weight in self._model.trainable_weights]
        self._make_loops(list_optimizers(self._model) if changed else [])

    def use_seed_generator(self) -> None:
        """Makes this trial's generator the one that `keras.random` draws from."""
        internals.use_shared_seed_generator(self._generator)

    def variables(self, reached: list[Any]) -> dict[str, list[Any]]:
        """The trial's variables, in groups. The "others" are its steps' or else `reached`."""
        model = self._model
        return variables.group(
            weights=model.weights,
            seeds=[*model.variables, self._generator.state],
            metrics=[variable for metric in model.metrics for variable in metric.variables],
            optimizers=[v for optimizer in list_optimizers(model) for v in optimizer.variables],
            others=[*reached, *self.train.variables, *self.test.variables],
        )

    def _make_loops(self, outgrown: list[Any]) -> None:
        """Builds and traces. The `outgrown` optimizers were built for other trainable variables."""
        self.use_seed_generator()
        build_first = self._backend.builds_before_tracing(self._model)
        with custom_scope(self._estimator):
            with rebuilding(outgrown):
                if build_first:
                    self._build()
                else:
                    self._trace()
            if build_first:
                self._trace()
        self._trained = [id(weight) for weight in self._model.trainable_weights]

    def _build(self) -> None:
        def symbol(spec: Any) -> Any:
            return spec and keras.KerasTensor((self._fixed_size, *spec.shape[1:]), spec.dtype)

        batch = self._batches[0]
        with self._padding.ignored(), taking_second_class(self._model, self._signature):
            internals.build_symbolically(
                self._model, keras.tree.map_structure(symbol, batch) if self._fixed_size else batch
            )

    def _trace(self) -> None:
        try:
            self._trace_from(self._frozen.plan())
        except Misjudged:
            self._frozen.give_up("a layer passes another `training` to the layers after it")
            self._trace_from((None, None))

    def _trace_from(self, cuts: Cuts) -> None:
        """Traces steps that take the model's numbers as inputs, or else have them baked in."""
        # A layer that the trace builds might keep a stand-in for a number.
        if self._settings.fuse and internals.is_fully_built(self._model):
            try:
                self._trace_with(cuts, self._find_numbers())
                return
            except (CerebroError, Misjudged):
                raise
            except Exception:  # a fault of the model's own is raised again below
                _log.debug("A step takes no stand-ins for its numbers.", exc_info=True)
        self._trace_with(cuts, Numbers())

    def _find_numbers(self) -> Numbers:
        owners = internals.all_layers(self._model) + list_optimizers(self._model)
        are_floats = self._backend.numbers_pass_for_floats
        if are_floats:  # Keras's losses check the types of their settings
            owners += internals.loss_objects(self._model)
        holders = internals.list_number_holders(owners, only_keras_own=not are_floats)
        tables = self._weighting.args if self._weighting else ()
        return Numbers(holders + [table for table in tables if len(table) <= MOST_INPUTS // 2])

    def _trace_with(self, cuts: Cuts, numbers: Numbers) -> None:
        model, batches, size = self._model, self._batches, self._estimator.batch_size
        jit = self._estimator.jit_compile is True or bool(model.jit_compile)
        is_auto = self._estimator.jit_compile == "auto" and not (jit or self._weighting)
        kept = [cut and cut.kept for cut in cuts]
        around = self._generator, batches, jit, self._weighting and self._weighting.args, kept
        padded = [(output.padded_axes, output.task) for output in self._signature.outputs]
        self.loss = ValidationLoss(model, self._signature)
        with numbers.hidden():
            key = make_graph_key(model, *around, padded, self.loss.key)
        self.plain, self.cuts, self._obstacle = key is not None, cuts, None
        train = ModelStep(model, "train_step", batches[0], size, jit, key, numbers)
        if is_auto and self.plain and xla.xla_pays(model, self._layout, size):
            train = replace(train, jit_loop=True)
        elif not jit and self._wants_xla(is_cut=bool(cuts[0])):
            self._obstacle = xla.find_obstacle(self._estimator, batches[0], bool(cuts[0]))
            train = replace(train, jit_if_suited=self._obstacle is None)
        self.train = self._loop(train, cuts[0])
        test = ModelStep(model, "test_step", batches[1], size, jit, key, numbers)
        is_long = train.jit_if_suited and xla.validates_long(self._layout, size)
        test = replace(
            test, totals=self.loss.step_totals, jit_if_suited=is_long and not self.obstacle
        )
        with _requiring_test_step(model):
            self.test = self._loop(test, cuts[1])

    def _wants_xla(self, is_cut: bool) -> bool:
        is_allowed = self._settings.fuse and self._estimator.jit_compile is not False
        is_open = is_allowed and self._backend.may_choose_xla()
        epochs = self._settings.epochs_per_shape
        return is_open and xla.may_gain(self._estimator, self._layout, epochs, is_cut)

    def _loop(self, step: ModelStep, cut: Cut | None) -> Loop:
        if cut:
            specs = [self._backend.batch_spec(wire) for wire in cut.signature.wires]
            step = replace(step, batch=cut.signature.nest(specs), scope=cut.stepping)
        weighting = self._weighting if step.name == "train_step" else None
        step = replace(step, scope=partial(self._scope, step.scope))
        if self._padding or self._fixed_size or weighting:
            step = replace(step, adjusted=partial(self._adjust, weighting))
        return self._backend.loop(step)

    def _adjust(self, weighting: Callable[[Any], Any] | None, batch: Any) -> Any:
        if self._fixed_size:
            batch = keras.tree.map_structure(partial(_fix_rows, self._fixed_size), batch)
        if self._padding:
            inputs, labels, *weights = batch
            batch = inputs, self._padding.clear(labels, self._padding.counted(labels)), *weights
        return weighting(batch) if weighting else batch

    @contextmanager
    def _scope(
        self, scope: Callable[[Any], AbstractContextManager[Any]], batch: Any
    ) -> Iterator[None]:
        """Fits the compiled losses and metrics to the batch, for the length of a step."""
        counted = self._padding.counted(batch[1]) if self._padding else None
        with (
            scope(batch),
            self._padding.ignored(counted),
            taking_second_class(self._model, self._signature),
        ):
            yield


def _fix_rows(rows: int, tensor: Any) -> Any:
    """The tensor, with the number of rows that it is known to have in its static shape."""
    if tensor is None:
        return None
    return keras.ops.reshape(tensor, (rows, *keras.ops.shape(tensor)[1:]))


@contextmanager
def _requiring_test_step(model: Any) -> Iterator[None]:
    """Asks for a `test_step` if Keras's own fails on a model that trains in its own way."""
    try:
        yield
    except Exception as error:
        if internals.has_own(model, "train_step") or not internals.has_own(model, "test_step"):
            raise
        raise no_test_step_error(model, gist(error)) from error
