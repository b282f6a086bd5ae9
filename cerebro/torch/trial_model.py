"""A PyTorch model as a `TrialModel`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch

from cerebro.errors import ConfigError
from cerebro.events import Hop, Logs, Mode
from cerebro.layout import Layout
from cerebro.models import arrays
from cerebro.models.arrays import Values
from cerebro.models.card import CHANGES_FILE, ModelCard
from cerebro.models.check_rows import CHECK_ROWS
from cerebro.models.signature import Signature
from cerebro.torch import internals
from cerebro.torch.batches import Batches
from cerebro.torch.binding import bind, pick_rows
from cerebro.torch.checking import check_first_batch, lone_row_error
from cerebro.torch.columns.label_counting import count_labels
from cerebro.torch.estimator import Estimator, list_optimizers
from cerebro.torch.evaluator import TorchEvaluator
from cerebro.torch.frozen.keeper import Keeper, may_keep, take_from_files
from cerebro.torch.frozen.weights import SharedWeights
from cerebro.torch.loop import PassTally, run_visit
from cerebro.torch.memory import freeing_on_overflow
from cerebro.torch.metrics import Metrics
from cerebro.torch.objective import no_broadcasting
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.hooks import Hooks
from cerebro.torch.state.objects import TorchState
from cerebro.torch.state.optimization import Optimization
from cerebro.torch.state.replica import TorchReplica
from cerebro.torch.state.untouched import leaving_no_trace
from cerebro.torch.state.weights import Weights
from cerebro.torch.stepping.counting import StepCounter
from cerebro.torch.stepping.step import TrainingStep
from cerebro.torch.stored.changes import dump_changes, is_no_mode
from cerebro.torch.stored.model import save
from cerebro.training.evaluation.predicted import Predicted
from cerebro.training.frozen.outputs import largest_window
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.frozen.weights import FrozenWeights
from cerebro.training.meter import Gauges
from cerebro.training.sidecar import Extras
from cerebro.training.trial_model import Pace, Replica, Sample, TrialModel
from cerebro.training.visit import Visit

_STATE = "state"  # the group of the large tensors that are no weights, such as moments

Method = TypeVar("Method", bound=Callable[..., Any])


def _within_memory(method: Method) -> Method:
    """Fails a trial whose method runs out of GPU memory, and frees all that it had."""

    @wraps(method)
    def guarded(self: "TorchTrialModel", *arguments: Any, **options: Any) -> Any:
        with freeing_on_overflow(self._how_to_fit, self._release):
            return method(self, *arguments, **options)

    return cast(Method, guarded)


class TorchTrialModel(TrialModel):
    """A trial whose hops add up to the builder, followed by one plain loop over the partitions.

    It must be made straight after the builder has run, to take the generators as that left them.
    Its tally is the pass's rows, the sum of their losses, and what that is to be divided by.

    Attributes:
        recordings: For training and for validation, what fusing has found of its step here.
    """

    overhead_bytes = 1 << 20
    step_class, optimization_class = TrainingStep, Optimization
    frozen: FrozenWeights
    keeper: Keeper | None

    def __init__(
        self, estimator: Estimator, layout: Layout, num_epochs: int, sharing: Sharing
    ) -> None:
        self.estimator, self._model = estimator, estimator.model
        self.module_weights = weights = Weights(estimator)
        super().__init__(estimator, self._bind(estimator, layout, sharing))
        self.generators = Generators.current()
        batches, self.keeper = Batches(self.signature, estimator.collate_fn), None
        if keeps := may_keep(estimator, sharing):
            take_from_files(estimator)
        self.frozen = FrozenWeights(SharedWeights(weights), sharing.weights)
        if keeps:
            rows = largest_window(layout, self.view, estimator.batch_size)
            parts = self.signature, batches, weights, self.frozen
            self.keeper = Keeper(estimator, *parts, sharing, rows)
        self.optimization = optimization = self.optimization_class(estimator, weights)
        self.step = self.step_class(
            estimator, self.signature, batches, self.keeper, optimization, sharing
        )
        self.metrics, self._hooks = Metrics(estimator), Hooks(estimator)
        self.has_callbacks = bool(self._hooks)
        if self._hooks.has("on_step_end"):
            optimization.on_step = self._end_step
        self.state = TorchState(
            estimator,
            weights,
            self.frozen,
            metrics=self.metrics.objects,
            scaler=optimization.scaler,
            schedulers=optimization.rates.schedulers,
        )
        optimization.optimizers = self.state.list_optimizers()
        self._layout, self.num_epochs, self._ranked_by = layout, num_epochs, "loss"
        self._sample, self._held_out = sharing.sample, sharing.settings.held_out
        self.epochs_per_pass = len(layout.train.epochs)
        self._count_rows = partial(sharing.count_rows, self.view)
        self.recordings: dict[bool, Any] = {}
        self._how_to_fit = (
            f"Lower batch_size from {estimator.batch_size}, and raise accumulate_grad_batches to "
            'keep the rows in a step. Or use precision="bf16", or a smaller model.'
        )

    def _bind(self, estimator: Estimator, layout: Layout, sharing: Sharing) -> Signature:
        return bind(estimator, layout, sharing.sample)

    # Its state

    def capture(self) -> tuple[Extras, Values]:
        self.module_weights.look_again()
        content, large = self.state.save()
        extras = {
            "state": content,
            "generators": self.generators.states,
            "hook ids": internals.reserve_hook_ids(),
            "optimization": self.optimization.describe(),
            "planned epochs": self.planned_epochs,
            "refroze": self.module_weights.has_other_flags(),
            "not kept": dict(self.keeper.given_up) if self.keeper else {},
            "padded": [[*each.reasons.items()] for each in (self.step.cutter, self.step.skipper)],
        }
        return extras, self.frozen.values() | {_STATE: large}

    @property
    def nbytes(self) -> int:
        own = map(self.module_weights.at, self.frozen.travelling)
        return sum(tensor.nbytes for tensor in [*own, *self.optimization.list_moments()])

    @_within_memory
    def restore(self, extras: Extras, values: Values | None) -> None:
        if values is None:
            with self.module_weights.keeping_values():
                self.state.load(extras["state"], None)
            self.optimization.place_step_counts()
        else:
            self._take_state(extras, values, None)
        self.generators.states = self.generators.states | extras["generators"]  # a GPU has one more
        internals.reserve_hook_ids(extras["hook ids"])
        self.optimization.restore(extras["optimization"])
        self._hooks.lend(self.optimization.rates.get_lent())
        self.planned_epochs = extras["planned epochs"]
        if self.keeper:
            self.keeper.given_up = dict(extras["not kept"])
        self.step.cutter.reasons, self.step.skipper.reasons = map(
            dict, extras.get("padded", [(), ()])
        )

    @_within_memory
    def inherit(self, extras: Extras, values: Values) -> None:
        """Takes a parent's weights, what has changed in its modules, and its optimizer's state."""
        parent = extras["optimization"]
        with self.optimization.succeeding(parent):
            until = "optimizer" if self.optimization.is_like(parent) else "loss"
            self._take_state(extras, values, until)
        internals.reserve_hook_ids(extras["hook ids"])

    def _take_state(self, extras: Extras, values: Values, until: str | None) -> None:
        self.state.load(extras["state"], values.get(_STATE, []), until)
        self.module_weights.look_again()
        self.frozen.assign(values)
        self.optimization.place_step_counts()

    def settle(self) -> None:
        """Takes note of what the user's code has done to the weights."""
        self.module_weights.look_again()
        self.frozen.settle()

    def _release(self) -> None:
        """Empties its tensors, since a closure or a traceback may hold the model for longer."""
        for optimizer in list_optimizers(self.estimator):
            optimizer.state.clear()
        for tensor in self.module_weights.tensors():
            tensor.grad, tensor.data = None, tensor.new_empty(0)

    # Its steps

    @_within_memory
    def plan(self, epoch: int, num_epochs: int) -> None:
        rates = self.optimization.rates
        if rates.needs_plan and num_epochs != self.planned_epochs:
            with self.generators.in_use():
                rates.plan(max(1, self.count_total_steps(epoch, num_epochs)))
            self.planned_epochs = num_epochs
            self._hooks.lend(rates.get_lent())

    def count_total_steps(self, epoch: int, num_epochs: int) -> int:
        """Counts the optimizer steps of the whole trial, as it is about to begin this epoch."""
        ahead = self._counter.count(epoch, num_epochs, self.optimization.pending)
        return self.optimization.rates.steps + ahead

    def count_steps(self, first: int, end: int) -> int:
        """Counts the optimizer steps from epoch `first` up to `end`."""
        return self._counter.count(first, end)

    def ends_pass(self, hop: Hop) -> bool:
        """Whether a step must follow this hop's last batch."""
        return hop.kind == "train" and hop.last and self._counter.ends_pass(hop.epoch)

    def count_batches(self, epoch: int) -> list[int]:
        """Counts each partition's batches in an epoch."""
        size = self.estimator.batch_size
        partitions = self._layout.train.in_batches(size).in_epoch(epoch).partitions
        return [-(-self._count_rows(pieces) // size) for pieces in partitions]

    def plan_steps(self, epochs: range) -> int | None:
        """A filter would have all rows read, which only a schedule is worth."""
        if self.view.keeps_all or self.optimization.rates.needs_plan:
            return self.count_steps(epochs.start, epochs.stop)
        return None

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.estimator.model.parameters())

    def read_gauges(self) -> Gauges:
        optimization, (_, losses, weight) = self.optimization, self.progress.tally.tolist()
        return Gauges(optimization.steps, losses, weight, lambda: optimization.rate)

    @property
    def _counter(self) -> StepCounter:
        every, is_parallel = self.optimization.every, bool(self.estimator.data_parallel)
        return StepCounter(self.count_batches, every, self.epochs_per_pass, is_parallel)

    def _keep_pace(self, hop: Hop) -> None:
        """Has a data-parallel copy end its epoch where the plan does, whatever its share."""
        rates = self.optimization.rates
        if hop.share and rates.needs_plan:
            due = self.count_steps(hop.epoch, hop.epoch + 1)
            if own := sum(self._counter.count_apart(hop.epoch, hop.share.partitions)):
                rates.stride = Fraction(due, own)
            elif hop.partition == hop.share.partitions[0]:
                rates.skip(due)

    def _check_schedules(self) -> None:
        count = cache(partial(self.count_steps, 0, self.num_epochs))
        for schedule in self.optimization.rates.schedules:
            if not (schedule.by_step or schedule.plateau or self.estimator._means_epochs):
                with leaving_no_trace(self.estimator):
                    schedule.check_interval(self.num_epochs, count)
            if not (schedule.is_planned or self.estimator.data_parallel):
                schedule.check_length(self.num_epochs, count)

    def _end_step(self, step: int, logs: Logs) -> None:
        """With no rows held out, the epochs are given, and no callback ends them."""
        self.optimization.halted |= self._hooks.call("on_step_end", step, logs) and self._held_out

    # Passes over the partitions

    def metric_shapes(self) -> dict[str, tuple[int | None, ...]]:
        """A torchmetrics object does not tell, so `results` checks the one that ranks trials."""
        return dict.fromkeys(["loss", *self.metrics.objects], ())

    def may_report(self, metric: str) -> bool:
        return metric == "loss" or self.metrics.find_owner(metric) is not None

    def direction(self, metric: str) -> Mode | None:
        return self.metrics.direction(metric)

    def start_pass(self, training: bool) -> None:
        self.progress.tally = np.zeros(3)
        self.metrics.reset()

    def run(self, visit: Visit, pace: Pace | None = None) -> None:
        self._run(visit, PassTally(self.step, self.metrics, self.progress, visit.meter), pace)

    def run_and_predict(self, visit: Visit) -> list[Predicted]:
        tally = PassTally(self.step, self.metrics, self.progress)
        predicted = tally.predicted = list[Predicted]()
        self._run(visit, tally, None)
        return self.step.cutter.restore_order(predicted)

    def evaluator(self) -> TorchEvaluator:
        return TorchEvaluator(self.estimator, self.signature, self.metrics)

    def _run(self, visit: Visit, tally: PassTally, pace: Pace | None) -> None:
        with self.stepping(visit.training, self.open_visit(visit)):
            run_visit(self.arrange(visit, tally.predicted is not None), self.step, tally, pace)
            if pace or self.ends_pass(visit.hop):
                self.optimization.step()
        self.close_visit()

    def close_visit(self) -> None:
        self.progress.stop |= self.optimization.halted
        self.settle()

    def arrange(self, visit: Visit, wants_outputs: bool) -> Visit:
        """Gives the visit with its rows in the order to take them, which may be by length."""
        return self.step.cutter.open(visit, self._ignores_batches(), wants_outputs)

    def _ignores_batches(self) -> bool:
        """Whether its scores are known to be the same, to rounding, over any batches."""
        return self.step.objective.scores_each_row and self.metrics.are_by_row

    def open_visit(self, visit: Visit) -> Generators:
        """Makes ready for a visit's steps, and gives the generators that they draw from."""
        metric = visit.settings.metric
        self._ranked_by = metric if metric in self.metric_shapes() else metric.removeprefix("val_")
        mode = visit.settings.mode or self.direction(self._ranked_by)
        self.optimization.rates.check_direction(metric, mode)
        if visit.training:
            self._keep_pace(visit.hop)
            return self.generators
        counts, partition = self.progress.label_counts, visit.hop.partition
        if partition not in counts:  # every epoch has the same
            counts[partition] = count_labels(self.estimator, self.signature, visit)
        self._model.eval()
        return Generators.seeded(visit.seed("generators"))

    @contextmanager
    def stepping(self, training: bool, generators: Generators) -> Iterator[None]:
        """Sets the modes and the generators under which steps are taken."""
        within_memory = freeing_on_overflow(self._how_to_fit, self._release)
        with within_memory, generators.in_use(), torch.set_grad_enabled(training):
            if training:
                with no_broadcasting(), self._naming_lone_rows():
                    yield
            else:
                yield

    @contextmanager
    def _naming_lone_rows(self) -> Iterator[None]:
        """Explains a batch of one row, where a filter or callbacks hid it from the first check."""
        try:
            yield
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            size, train = self.estimator.batch_size, self._layout.train
            counted = lone_row_error(size, train) if self.view.keeps_all else None
            raise counted or ConfigError(
                f"Batch norm cannot train on one row, but with batch_size={size} it got such a "
                "batch. Use another batch_size."
            ) from error

    @property
    def rows(self) -> int:
        return int(self.progress.tally[0])

    @_within_memory
    def results(self, training: bool) -> Logs:
        if not self.rows:
            return {"loss": 0.0}
        logs = {
            "loss": float(self.progress.tally[1] / (self.progress.tally[2] or 1)),
            **self.metrics.results(),
        }
        if not isinstance(logs.get(self._ranked_by, 0), int | float):
            raise ConfigError(
                f'evaluation_metric "{self._ranked_by}" is several numbers, and trials are ranked '
                'by one. Average it, as with average="macro".'
            )
        return logs

    def replica(self) -> Replica:
        parts = self.module_weights, self.optimization, self.metrics, self.generators
        return TorchReplica(*parts, self.progress)

    # Hooks

    @_within_memory
    def begin_training(self) -> None:
        self._check_schedules()
        whole = self._layout.train if self.view.keeps_all else None
        check_first_batch(self.estimator, self.signature, self._sample, whole)
        self._call("on_train_begin", {})

    def begin_epoch(self, epoch: int) -> None:
        self._model.train()
        self._call("on_epoch_begin", epoch, {})

    def begin_validation(self) -> None:
        self._model.eval()
        if self._hooks.has("on_validation_begin"):
            self._call("on_validation_begin")

    def end_epoch(self, epoch: int, results: Logs, diverged: bool) -> None:
        """The scheduler steps before the hooks, unless it needs a metric that they log."""
        logs, name, rates = self.progress.logs, self._ranked_by, self.optimization.rates
        if self._hooks.has("on_validation_end"):
            with self._noting_changes():
                self._call("on_validation_end")
        awaits_hooks = name not in results and rates.watches_metric
        if not (diverged or awaits_hooks):
            rates.end_epoch(results.get(name, math.nan))
        with self._noting_changes():
            self._call("on_epoch_end", epoch, logs)
        if diverged:
            self._call("on_train_end", logs)
        elif awaits_hooks:
            rates.end_epoch(logs.get(f"val_{name}", logs.get(name, math.nan)))

    def log_again(self, epoch: int, results: Logs) -> None:
        self._call("on_epoch_end", epoch, self.progress.logs)

    def end_training(self) -> None:
        """Refuses an ending, such as `model.half()`, after which the model cannot be scored."""
        before = self.module_weights.describe()
        with self._noting_changes():
            self._call("on_train_end", self.progress.logs)
        if self.module_weights.describe() == before:
            return
        batches = Batches(self.signature, self.estimator.collate_fn)
        try:
            with leaving_no_trace(self.estimator), torch.no_grad():
                self._model.eval()
                batch = batches(pick_rows(self.estimator, self.signature, self._sample))
                self.step.objective(*batch, training=False)
        except Exception as error:
            raise ConfigError(f"It no longer takes the trial's rows: {error}") from error

    @contextmanager
    def _noting_changes(self) -> Iterator[None]:
        """Marks the last score as stale if hooks change more of the modules than their weights."""
        if not self._hooks:
            yield
            return
        watched = self.state.list_built("model", "loss")
        before = self.state.save(watched, is_no_mode)
        yield
        after = self.state.save(watched, is_no_mode)
        if after.content != before.content or not arrays.same(after.arrays, before.arrays):
            self.progress.stale = True

    @_within_memory
    def _call(self, hook: str, *arguments: Any) -> None:
        if self._hooks:
            with self.generators.in_use():
                self.progress.stop |= self._hooks.call(hook, *arguments)
            self.settle()

    # The trained model

    @_within_memory
    def save(self, sample: Sample, scratch: Path) -> tuple[ModelCard, dict[str, bytes]]:
        if self.optimization.pending:  # it has ended within a pass
            self.optimization.drop_gradients()
        changes = dump_changes(self.estimator, self.module_weights, self.state)
        parts = self.module_weights, self.frozen, scratch
        card, files = save(self.estimator, self.signature, sample(CHECK_ROWS), *parts)
        return card, files | {CHANGES_FILE: changes} if changes else files

    @property
    def native(self) -> Any:
        return self._model.eval()
