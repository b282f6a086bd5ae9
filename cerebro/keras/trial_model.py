"""A Keras model as a `TrialModel`: built and traced once, with its state swapped in and out."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import keras

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.events import Logs, Mode
from cerebro.keras import backends, internals, variables
from cerebro.keras.backends.loops import Loop, drop_totals
from cerebro.keras.binding import bind
from cerebro.keras.building import compile_model, contained, custom_scope
from cerebro.keras.estimator import Estimator
from cerebro.keras.evaluator import KerasEvaluator
from cerebro.keras.frozen.planning import FrozenPart
from cerebro.keras.hooks.callbacks import Callbacks
from cerebro.keras.hooks.edits import Edits, apply_flags, read_flags
from cerebro.keras.hooks.state import dump_model_changes
from cerebro.keras.inputs.feeds import explaining_feed
from cerebro.keras.inputs.ids import check_ids
from cerebro.keras.optimizers import list_optimizers
from cerebro.keras.passes import Pass
from cerebro.keras.replica import KerasReplica
from cerebro.keras.scoring.gauges import GaugeReader
from cerebro.keras.scoring.metric_merging import check_sums
from cerebro.keras.scoring.requirements import check_scorable
from cerebro.keras.scoring.validation_loss import label_count
from cerebro.keras.sequences import padding_checks, stateful
from cerebro.keras.steps import Steps
from cerebro.keras.stored import saving
from cerebro.layout import Layout, sum_over_epochs
from cerebro.models.arrays import Values
from cerebro.models.card import CHANGES_FILE, ModelCard
from cerebro.models.check_rows import CHECK_ROWS
from cerebro.models.signature import fill
from cerebro.storage.formats import require_known
from cerebro.training.evaluation.label_digests import add_counts
from cerebro.training.evaluation.predicted import Predicted
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.frozen.weights import FrozenWeights
from cerebro.training.meter import Gauges
from cerebro.training.sidecar import Extras
from cerebro.training.trial_model import Pace, Replica, Sample, TrialModel
from cerebro.training.visit import Visit

_SAMPLE_ROWS = 256
_EXTRAS = ("metrics", "edits", "refroze", "flags", "optimizers", "state", "waiting")  # stored so


class KerasTrialModel(TrialModel):
    """A trial's Keras model. Its hops add up to one `model.fit`, callbacks included."""

    def __init__(
        self, estimator: Estimator, layout: Layout, num_epochs: int, sharing: Sharing
    ) -> None:
        super().__init__(estimator, bind(compile_model(estimator), layout))
        self._estimator, self._model, self._layout = estimator, estimator.model, layout
        self.is_stateful = bool(stateful.list_states(self._model))
        self._whole = stateful.WholeBatches() if self.is_stateful else None
        self._backend = backend = backends.current()
        function, signature = estimator.transformation_fn, self.signature
        self._transformation = backend.transformation(function, signature) if function else None
        self._augmentation = self._transformation
        if estimator.augment_fn:
            first = self._transformation or backend.transformation(lambda rows: rows, signature)
            self._augmentation = first.then(estimator.augment_fn)
        plain = signature.nest([backend.batch_spec(wire) for wire in signature.wires])
        test = self._transformation.batch_spec() if self._transformation else plain
        train = test
        if self._augmentation and estimator.augment_fn:
            train = self._augmentation.batch_spec()
        self._part = FrozenPart(estimator, signature, self.view, layout, sharing)
        self._sample = partial(sharing.sample, self.view)
        with explaining_feed(signature, self._model):
            with contained(), custom_scope(estimator):
                check_scorable(self._model, signature, train, self._first_inputs)
            batches = train, test
            self.steps = Steps(estimator, signature, layout, batches, self._part, sharing.settings)
        steps = self._steps_per_epoch()
        self.callbacks = Callbacks(estimator, num_epochs, steps)
        self._edits = Edits(estimator, self.callbacks.members)
        self.has_callbacks = bool(self.callbacks)
        self._group_variables()

    # Its state

    @property
    def nbytes(self) -> int:
        """Shared weights do not count."""
        everything = [variable for group in self._own_groups().values() for variable in group]
        return sum(math.prod(v.shape) * self._backend.item_size(v) for v in everything)

    @property
    def overhead_bytes(self) -> int:  # type: ignore[override]
        """Counts a graph that no other trial shares."""
        return (1 if self.steps.train.is_borrowed else 8) << 20

    def capture(self) -> tuple[Extras, Values]:
        values = self.frozen.values()  # first, since it finds which weights are still shared
        values |= {name: variables.read(group) for name, group in self._groups.items()}
        self.callbacks.close_files()
        content, values["arrays"] = self._edits.state.save()
        extras = {
            "metrics": variables.read(self._metrics),
            "edits": self._edits.log,
            "refroze": bool(self._edits.log),
            "flags": read_flags(self._model),
            "optimizers": self._optimizer_kinds(),
            "state": content,
            "waiting": self._whole.waiting if self._whole else [],
        }
        return extras, values

    def restore(self, extras: Extras, values: Values | None) -> None:
        require_known("A trial's checkpoint", extras, _EXTRAS)
        with self._retracing_if_edited():
            self._edits.catch_up(extras["edits"])
            arrays = None if values is None else values.get("arrays", [])
            self._edits.state.load(extras["state"], arrays)
        if values is not None:
            self.frozen.assign(values)
            for name, group in self._groups.items():
                variables.assign(group, values.get(name, []))
        variables.assign(self._metrics, extras["metrics"])
        if self._whole:
            self._whole.waiting = extras["waiting"]

    def can_restore(self, extras: Extras) -> bool:
        """Whether the state has all of the model's edits, which cannot be undone."""
        return bool(extras["edits"][: len(self._edits.log)] == self._edits.log)

    def inherit(self, extras: Extras, values: Values) -> None:
        """Takes a parent's weights and optimizer state, and what the parent's callbacks froze."""
        flags = extras["flags"]
        # With no edit, what is frozen is the builder's choice, for each of the two.
        if extras["edits"] and len(flags[0]) == len(internals.all_layers(self._model)):
            with self.editing():
                apply_flags(self._model, flags)
        self.frozen.assign(values)
        own, state = self._groups["optimizers"], values.get("optimizers", [])
        alike = extras["optimizers"] == self._optimizer_kinds()
        if alike and flags[1] == read_flags(self._model)[1] and variables.fits(own, state):
            rates = map(internals.rate_variable, list_optimizers(self._model))
            kept = [internals.raw(rate) for rate in rates if rate is not None]
            own_rates = variables.read(kept)
            variables.assign(own, state)
            variables.assign(kept, own_rates)

    def check_order(self, in_order: bool) -> None:
        if self.is_stateful:
            stateful.require_state_runs_on(in_order)
        self.callbacks.close_files()
        saved = self._edits.state.save()
        with self._keeping("seeds", "others"), contained(), custom_scope(self._estimator):
            self._check_first_rows()
        self._edits.state.load(*saved)

    # Passes over the partitions

    def metric_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return drop_totals(self.steps.test.shapes)

    def is_weighted(self, metric: str) -> bool:
        found = internals.name_metrics(self._model).get(metric)
        weighted = internals.list_compiled_metrics(self._model, weighted=True)
        return self._is_loss(metric) or any(found is each for each in weighted)

    def direction(self, metric: str) -> Mode | None:
        """Tells which way is better, which is certain only for a loss or Keras's own metric."""
        if self._is_loss(metric):
            return "min"
        found = internals.name_metrics(self._model).get(metric)
        return internals.get_direction(found) if internals.is_keras_own(type(found)) else None

    def start_pass(self, training: bool) -> None:
        self._model.reset_metrics()
        self.progress.tally = self._loop(training).new_tally()
        if self._whole:
            self._whole.waiting = []

    def run(self, visit: Visit, pace: Pace | None = None) -> None:
        if self._part.is_outdated():
            self.steps.retrace()
            self._group_variables()
        loop, phase = self._loop(visit.training), "train" if visit.training else "test"
        may_stop, before = visit.training and visit.settings.held_out, self.progress.tally["sum"]
        cut = self.steps.cuts[0 if visit.training else 1]
        with (
            self._windows(visit, in_blocks=cut is not None) as windows,
            self._transform(visit, windows) as dataset,
            custom_scope(self._estimator),  # a backend may trace again, for a new length of batch
            self._metering(visit, loop),
        ):
            signature, rows = (
                (cut.signature, cut.windows(windows)) if cut else (self.signature, windows)
            )
            batches = Pass(loop, self.progress, signature, visit.batch_size, rows, dataset)
            if visit.hop.kind != "rescore" and self.callbacks.watch_batches(phase):
                loop.expect([visit.batch_size] if self._whole else _batch_lengths(visit))
                with self._hooks() as call:
                    batches.batch_by_batch(
                        phase, call, lambda: may_stop and self._model.stop_training, pace
                    )
            else:
                batches.in_graph(pace)
        self.progress.tally = loop.settled(self.progress.tally)
        if not visit.training and visit.hop.partition not in self.progress.label_counts:
            count = label_count(before, self.progress.tally["sum"]) or self._count_labels(visit)
            self.progress.label_counts[visit.hop.partition] = count
        self._part.require_untouched()
        if self._whole:
            self._whole.report(visit, self.rows)

    def run_and_predict(self, visit: Visit) -> Iterator[Predicted]:
        waiting = self._whole.waiting if self._whole else []
        with stateful.keeping_states(self._model):  # the second pass moves them just as far
            self.run(visit)
        if self._whole:
            self._whole.waiting = waiting
        return self._predict_again(visit)

    def _predict_again(self, visit: Visit) -> Iterator[Predicted]:
        """Makes a second pass, from the kept outputs too, which meets the same random numbers."""
        evaluator, cut = self.evaluator(), self.steps.cuts[1]
        with (
            self._keeping("seeds"),
            self._windows(visit, in_blocks=cut is not None) as windows,
            self._transform(visit, windows) as dataset,
            custom_scope(self._estimator),
        ):
            if dataset is not None:
                parts = evaluator.predict_batches(dataset)
            elif cut:
                rows = cut.windows(windows)
                parts = [evaluator.predict_window(w, cut.signature, cut.stepping) for w in rows]
            else:
                parts = [evaluator.predict_window(window, self.signature) for window in windows]
        yield from parts

    def evaluator(self) -> KerasEvaluator:
        size = self._estimator.batch_size
        return KerasEvaluator(self._model, self.signature, size, self._transformation)

    @property
    def rows(self) -> int:
        return int(self.progress.tally["rows"])

    def results(self, training: bool) -> Logs:
        logs = self._loop(training).logs(self.progress.tally)
        return logs | self.steps.loss.correct(logs, self.progress.tally["sum"])

    def read_gauges(self) -> Gauges:
        return self._gauges.read()

    def plan_steps(self, epochs: range) -> int | None:
        """It assumes that a `transformation_fn` keeps all rows."""
        if not self.view.keeps_all:
            return None
        return sum_over_epochs(self._count_batches(), epochs) // self._gauges.batches_per_step

    def count_parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self._model.weights)

    def replica(self) -> Replica:
        return KerasReplica(self._model, self._own_groups(), self._metrics, self.progress)

    # Hooks

    def begin_training(self) -> None:
        with self._hooks() as call:
            call("on_train_begin", {})

    def begin_epoch(self, epoch: int) -> None:
        with self._hooks() as call:
            call("on_epoch_begin", epoch, {})

    def begin_validation(self) -> None:
        with self._hooks() as call:
            call("on_test_begin", {})

    def end_epoch(self, epoch: int, results: Logs, diverged: bool) -> None:
        with self._hooks() as call, self._losses_as_in_fit(results):
            call("on_test_end", results)
            call("on_epoch_end", epoch, self.progress.logs)
            if diverged:
                call("on_train_end", self.progress.logs)

    def log_again(self, epoch: int, results: Logs) -> None:
        with self._hooks(), self._losses_as_in_fit(results):
            self.callbacks.call_users("on_test_begin", {})
            self.callbacks.call_users("on_test_end", results)
            self.callbacks.call_users("on_epoch_end", epoch, self.progress.logs)

    def finalize_weights(self) -> None:
        """Gives the weights their moving averages, if they have any, as `fit` does."""
        if getattr(self._model.optimizer, "built", False):
            self._model.optimizer.finalize_variable_values(self._model.trainable_weights)

    def end_training(self) -> None:
        weights = list(self._model.weights)
        with self._hooks() as call:
            call("on_train_end", self.progress.logs)
            if list(map(id, weights)) != list(map(id, self._model.weights)):
                raise ConfigError("Its weights were added to or replaced, as by quantize.")

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Lets the model be changed. The changes take effect after the block, on every worker."""
        with self._retracing_if_edited(), self._edits.watching(), custom_scope(self._estimator):
            yield

    @property
    def written_files(self) -> list[str]:
        return self.callbacks.files

    # The trained model

    def save(self, sample: Sample, scratch: Path) -> tuple[ModelCard, dict[str, bytes]]:
        inputs, changes = None, dump_model_changes(self._edits.state, self._model)
        if self.signature.outputs and self._transformation:  # which may leave out many rows
            rows = sample(1024)
            with suppress(Exception):  # the model can do without check rows
                inputs = self._transformation.first_inputs(rows, CHECK_ROWS)
        elif self.signature.outputs:
            inputs = fill(self.signature.inputs, sample(CHECK_ROWS))
        files, nesting, unsaved = saving.save(self._estimator, inputs, self.steps.plain, scratch)
        size, flags = self._estimator.batch_size, read_flags(self._model)
        card = ModelCard(self.signature, size, flags, nesting, unsaved, self._backend.name)
        return card, files | ({CHANGES_FILE: changes} if changes else {})

    @property
    def native(self) -> Any:
        return self._model

    def _loop(self, training: bool) -> Loop:
        return self.steps.train if training else self.steps.test

    def _check_first_rows(self) -> None:
        """Refuses user's code that would make a score wrong. It reads rows only if it has to."""
        model, signature = self._model, self.signature
        if self._transformation:
            self._transformation.check_scoring(self._sample(_SAMPLE_ROWS))
        if any(output.padded_axes for output in signature.outputs):
            for function in filter(None, dict.fromkeys([self._transformation, self._augmentation])):
                padding_checks.check_padding_kept(function, signature, self._sample(_SAMPLE_ROWS))
            if padding_checks.has_own_measures(model) and self._first_inputs() is not None:
                padding_checks.check_padding_ignored(
                    model, signature, self.evaluator(), self._first_inputs(), self._predict_first()
                )
        if signature.outputs:
            check_ids(model, signature, self._first_inputs)
        if self._estimator.data_parallel:
            check_sums(model, self._predict_first)
        model.reset_metrics()

    def _first_rows(self) -> list[Array]:
        size = self._estimator.batch_size
        rows = self._sample(size)
        return [stateful.fill_up(array, size) for array in rows] if self.is_stateful else rows

    def _first_inputs(self) -> Any:
        """The model's inputs for the first batch of training rows; None if a function drops all."""
        rows, signature = self._first_rows(), self.signature
        if self._transformation:
            return self._transformation.first_inputs(rows, self._estimator.batch_size)
        tensors = self._backend.tensors(rows, signature.wires)
        return fill(signature.inputs, [*map(keras.ops.convert_to_tensor, tensors)])

    def _predict_first(self) -> Predicted:
        return self.evaluator().predict(self._first_rows())

    @contextmanager
    def _hooks(self) -> Iterator[Callable[..., None]]:
        """Gives the way to call hooks. What they do to the model takes effect afterwards."""
        if not self.callbacks:
            yield lambda *_: None
            return
        self._model.stop_training = self.progress.stop
        self.steps.use_seed_generator()
        with self.editing():
            yield self.callbacks.call
        self.progress.stop = bool(self._model.stop_training)

    @contextmanager
    def _losses_as_in_fit(self, results: Logs) -> Iterator[None]:
        """Within this, `results` and the logs have Keras's own validation losses, for hooks."""
        logs, reported = self.progress.logs, self.steps.test.logs(self.progress.tally)
        corrected = self.steps.loss.correct(reported, self.progress.tally["sum"])
        for name in corrected:
            logs[f"val_{name}"] = results[name] = reported[name]
        yield
        for name, value in corrected.items():
            if logs.get(f"val_{name}") is reported[name]:
                logs[f"val_{name}"] = value

    def _is_loss(self, metric: str) -> bool:
        return metric in ("loss", *(loss.name for loss in internals.loss_trackers(self._model)))

    def _count_labels(self, visit: Visit) -> tuple[int, ...]:
        with closing(visit.windows()) as windows:
            return add_counts(map(self.steps.loss.count_window, windows))

    @contextmanager
    def _retracing_if_edited(self) -> Iterator[None]:
        edits = len(self._edits.log)
        yield
        if len(self._edits.log) > edits:
            self.steps.retrace()
            self._group_variables()
            self._edits.follow_model()

    @contextmanager
    def _windows(self, visit: Visit, in_blocks: bool) -> Iterator[Iterator[Window]]:
        with closing(visit.windows(in_blocks)) as windows:
            yield self._whole.windows(windows, visit.batch_size) if self._whole else windows

    def _metering(self, visit: Visit, loop: Loop) -> AbstractContextManager[None]:
        if (meter := visit.meter) is None:
            return nullcontext()

        def look() -> None:
            if meter.is_due():
                meter.note(self._gauges.read())

        return loop.watched(look)

    def _transform(self, visit: Visit, windows: Iterator[Window]) -> AbstractContextManager[Any]:
        transformation = self._augmentation if visit.training else self._transformation
        if transformation is None:
            return nullcontext()
        checkpointed = {id(variable) for variable in self._groups["seeds"][:-1]}
        small, seed = visit.fits_one_window, visit.seed("transformation")
        return transformation.batches(windows, small, visit.batch_size, seed, checkpointed)

    @contextmanager
    def _keeping(self, *groups: str) -> Iterator[None]:
        """Puts these groups of variables back after the block, so that its draws leave no trace."""
        kept = [variable for name in groups for variable in self._groups[name]]
        values = variables.read(kept)
        try:
            yield
        finally:
            variables.assign(kept, values)

    def _group_variables(self) -> None:
        self._groups = self.steps.variables(self._edits.variables)
        self._metrics = self._groups.pop("metrics")
        self._weights = self._groups.pop("weights")
        self.frozen: FrozenWeights = self._part.weights()
        self._edits.state.frozen = self.frozen
        self._gauges = GaugeReader(self._model)

    def _own_groups(self) -> dict[str, list[Any]]:
        """The variables that are in a checkpoint, but for the metrics'."""
        self.frozen.settle()
        return {"weights": [self._weights[n] for n in self.frozen.travelling], **self._groups}

    def _optimizer_kinds(self) -> list[str]:
        return [type(optimizer).__name__ for optimizer in list_optimizers(self._model)]

    def _steps_per_epoch(self) -> int | None:
        if self._augmentation or not self.view.keeps_all:
            return None
        return max(self._count_batches())

    def _count_batches(self) -> list[int]:
        """Counts the batches of each epoch of a pass, as if no row were left out."""
        size = self._estimator.batch_size
        epochs = self._layout.train.in_batches(size).epochs
        return [each.rows // size if self._whole else each.batches(size) for each in epochs]


def _batch_lengths(visit: Visit) -> Iterator[int]:
    """The lengths that a visit's batches have.

    It is lazy, since only some Keras backends need them, and the rows may have to be read.
    """
    rows = visit.count_rows()
    yield from sorted({min(rows, visit.batch_size), rows % visit.batch_size} - {0})
