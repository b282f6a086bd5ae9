"""A PyTorch model as a `TrialModel`."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import wraps
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.events import Logs, Mode
from cerebro.layout import Layout
from cerebro.models.arrays import Values
from cerebro.models.card import ModelCard
from cerebro.models.check_rows import CHECK_ROWS
from cerebro.torch.batches import Batches, augment
from cerebro.torch.binding import bind
from cerebro.torch.checking import check_first_batch, lone_row_error
from cerebro.torch.columns.label_counting import count_labels
from cerebro.torch.estimator import Estimator
from cerebro.torch.evaluator import TorchEvaluator, predicted_of
from cerebro.torch.frozen.keeper import Keeper, may_keep, take_from_files
from cerebro.torch.frozen.weights import SharedWeights
from cerebro.torch.memory import freeing_on_overflow
from cerebro.torch.metrics import Metrics
from cerebro.torch.objective import LossTotal, Objective, no_broadcasting
from cerebro.torch.replica import TorchReplica
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.hooks import Hooks
from cerebro.torch.state.optimization import Optimization
from cerebro.torch.state.weights import Weights
from cerebro.torch.stored.model import save
from cerebro.torch.tensors import device, on_device
from cerebro.training.evaluation.predicted import Predicted
from cerebro.training.frozen.outputs import largest_window
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.frozen.weights import FrozenWeights
from cerebro.training.sidecar import Extras
from cerebro.training.trial_model import Pace, Replica, Sample, TrialModel
from cerebro.training.visit import Visit

Method = TypeVar("Method", bound=Callable[..., Any])


def _within_memory(method: Method) -> Method:
    """If the method runs out of GPU memory, the trial fails and gives back all that it had."""

    @wraps(method)
    def guarded(self: "TorchTrialModel", *arguments: Any, **options: Any) -> Any:
        with freeing_on_overflow(self._how_to_fit, self._release):
            return method(self, *arguments, **options)

    return cast(Method, guarded)


class _Batch(NamedTuple):
    """Some of a window's rows, as tensors. `drew` is whether collating them drew random numbers."""

    window: Window
    rows: Array
    tensors: tuple[Any, Any, Any]
    drew: bool


class TorchTrialModel(TrialModel):
    """Its hops add up to the builder, followed by one plain loop over the partitions.

    It must be made straight after the builder has run, to take the generators as that left them.
    Its tally is the pass's rows, the sum of their losses, and what that is to be divided by.
    """

    frozen: FrozenWeights

    def __init__(
        self, estimator: Estimator, layout: Layout, num_epochs: int, sharing: Sharing
    ) -> None:
        self._estimator, self._model = estimator, estimator.model
        self._weights = Weights(estimator)
        super().__init__(estimator, bind(estimator, layout, sharing.sample))
        self._generators = Generators.current()
        self._batches = Batches(self.signature, estimator.collate_fn)
        self._keeper: Keeper | None = None
        if keeps := may_keep(estimator, sharing):
            take_from_files(estimator)
        self.frozen = FrozenWeights(SharedWeights(self._weights), sharing.weights)
        if keeps:
            rows = largest_window(layout, self.view, estimator.batch_size)
            parts = self.signature, self._batches, self._weights, self.frozen
            self._keeper = Keeper(estimator, *parts, sharing, rows)
        self._objective = Objective(estimator, self.signature)
        self._optimization = Optimization(estimator, self._weights.parameters)
        self._metrics = Metrics(estimator)
        self._hooks = Hooks(estimator, self._weights, sharing.by_name)
        self._hooks.shared.frozen = self.frozen
        self.has_callbacks = bool(self._hooks)
        self._layout, self._num_epochs, self._ranked_by = layout, num_epochs, "loss"
        self._sample = sharing.sample
        self._predicted: list[Predicted] | None = None  # while they are wanted
        self._how_to_fit = (
            f"Lower batch_size from {estimator.batch_size}, and raise accumulate_grad_batches to "
            'keep the rows in a step. Or use precision="bf16", or a smaller model.'
        )

    # Its state

    def values(self) -> Values:
        return self.frozen.values() | {"optimizer": self._optimization.arrays()}

    @property
    def nbytes(self) -> int:
        own = map(self._weights.at, self.frozen.travelling)
        return sum(tensor.nbytes for tensor in [*own, *self._optimization.tensors()])

    def extras(self) -> Extras:
        self._weights.require_as_built()
        return {
            "generators": self._generators.states,
            "flags": self._weights.changed_flags(),
            "scalars": self._weights.changes(),
            "attributes": self._hooks.shared.dumps(self._weights.attributes()),
            "optimization": self._hooks.shared.dumps(self._optimization.outline()),
            "metrics": self._hooks.shared.dumps(self._metrics.objects),
            "hooks": self._hooks.pack(),
            "not kept": dict(self._keeper.given_up) if self._keeper else {},
        }

    @_within_memory
    def restore(self, extras: Extras, values: Values | None) -> None:
        loads = self._hooks.shared.loads
        self._generators.states = extras["generators"]
        self._weights.set_flags(extras["flags"])
        self._weights.apply(extras["scalars"])
        self._weights.set_attributes(loads(extras["attributes"]))
        if values is not None:
            self.frozen.assign(values)
        arrays = None if values is None else values.get("optimizer", [])
        self._optimization.restore(loads(extras["optimization"]), arrays)
        self._metrics.objects = loads(extras["metrics"])
        self._hooks.unpack(extras["hooks"])
        if self._keeper:
            self._keeper.given_up = dict(extras.get("not kept", {}))

    @_within_memory
    def inherit(self, extras: Extras, values: Values) -> None:
        """Takes a parent's weights and optimizer state, and what the parent's callbacks froze."""
        self._weights.set_flags(extras["flags"])
        self._weights.apply(extras["scalars"])
        self.frozen.assign(values)
        outline = self._hooks.shared.loads(extras["optimization"])
        self._optimization.inherit(outline, values.get("optimizer", []))

    def check_inheritance(self, extras: Extras, freezes_others: bool) -> None:
        if freezes_others and extras["flags"]:
            raise ConfigError(
                "The changed parameters freeze other layers, but a clone keeps what the parent's "
                "callbacks froze or thawed. Clone it without its weights."
            )

    def _release(self) -> None:
        """Empties its tensors, since a closure or a traceback may hold the model for longer."""
        self._estimator.optimizer.state.clear()
        for tensor in self._weights.tensors():
            tensor.grad, tensor.data = None, tensor.new_empty(0)

    # Passes over the partitions

    def metric_shapes(self) -> dict[str, tuple[int | None, ...]]:
        """A torchmetrics object does not tell, so `results` checks the one that ranks trials."""
        return dict.fromkeys(["loss", *self._metrics.objects], ())

    def may_report(self, metric: str) -> bool:
        return metric == "loss" or self._metrics.owner_of(metric) is not None

    def direction(self, metric: str) -> Mode | None:
        return self._metrics.direction(metric)

    def start_pass(self, training: bool) -> None:
        self.progress.tally = np.zeros(3)
        self._metrics.reset()

    @_within_memory
    def run(self, visit: Visit, pace: Pace | None = None) -> None:
        metric = visit.settings.metric
        self._ranked_by = metric if metric in self.metric_shapes() else metric.removeprefix("val_")
        self._optimization.check_direction(
            metric, visit.settings.mode or self.direction(self._ranked_by)
        )
        if visit.training:
            with self._generators.in_use(), torch.enable_grad(), no_broadcasting():
                with self._naming_lone_rows():
                    self._run(visit, pace)
                if visit.hop.last or pace:
                    self._optimization.step()
        else:
            counts, partition = self.progress.label_counts, visit.hop.partition
            if partition not in counts:  # every epoch has the same
                counts[partition] = count_labels(self._estimator, self.signature, visit)
            self._model.eval()
            with Generators.seeded(visit.seed("generators")).in_use(), torch.no_grad():
                self._run(visit, None)

    def run_and_predict(self, visit: Visit) -> list[Predicted]:
        predicted = self._predicted = list[Predicted]()
        try:
            self.run(visit)
        finally:
            self._predicted = None
        return predicted

    def evaluator(self) -> TorchEvaluator:
        return TorchEvaluator(self._estimator, self.signature, self._metrics)

    def _run(self, visit: Visit, pace: Pace | None) -> None:
        with ExitStack() as stack:
            if self._keeper:
                stack.callback(self._keeper.end_visit)
            self._loop(visit, pace, stack)
        self.frozen.settle()

    def _loop(self, visit: Visit, pace: Pace | None, stack: ExitStack) -> None:
        """The losses are added on the device, so that no step waits for it."""
        training, progress, padding = visit.training, self.progress, self._objective.padding
        augment_fn = self._estimator.augment_fn if training else None
        moves = device().type != "cpu" or self._estimator.collate_fn
        total = LossTotal(getattr(self._estimator.loss, "reduction", None) == "sum")
        for window, numbers, tensors, drew in self._each_batch(visit, stack):
            rows, (inputs, labels, weights) = len(numbers), on_device(tensors) if moves else tensors
            keeping = self._keeper and self._keeper.answering(
                window, numbers, inputs, training, drew
            )
            with keeping or nullcontext(inputs) as inputs:
                if augment_fn:
                    inputs, labels = augment(augment_fn, inputs, labels, weights)
                loss, outputs, divisor = self._objective(inputs, labels, weights, training)
            if training:
                self._optimization.learn(loss)
            total.add(loss, divisor, rows)
            self._metrics.update(*padding.removed(outputs, labels))
            if self._predicted is not None:
                self._predicted.append(predicted_of(rows, labels, outputs, weights, padding))
            progress.tally[0] += rows
            progress.batches += 1
            if pace:
                pace.passed(1)
        progress.tally[1:] += total.sums()

    def _each_batch(self, visit: Visit, stack: ExitStack) -> Iterator[_Batch]:
        """The visit's batches, on the host. The metrics check only the first one's values."""
        size, is_first = visit.batch_size, True
        watches_draws = self._keeper and self._estimator.collate_fn
        for window in stack.enter_context(closing(visit.windows(in_blocks=bool(self._keeper)))):
            for start in range(0, len(window.order), size):
                rows = window.order[start : start + size]
                before = Generators.current() if watches_draws else None
                tensors = self._batches.on_host([array.take(rows, 0) for array in window.arrays])
                yield _Batch(window, rows, tensors, bool(before and not before.are_current()))
                if is_first:
                    stack.enter_context(self._metrics.without_validation())
                    is_first = False

    @contextmanager
    def _naming_lone_rows(self) -> Iterator[None]:
        """For a trial whose filter or callbacks kept the first check from foreseeing it."""
        try:
            yield
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            size, train = self._estimator.batch_size, self._layout.train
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
            **self._metrics.results(),
        }
        if not isinstance(logs.get(self._ranked_by, 0), int | float):
            raise ConfigError(
                f'evaluation_metric "{self._ranked_by}" is several numbers, and trials are ranked '
                'by one. Average it, as with average="macro".'
            )
        return logs

    def replica(self) -> Replica:
        parts = self._weights, self._optimization, self._metrics, self._generators
        return TorchReplica(*parts, self.progress)

    # Hooks

    @_within_memory
    def _check_first_batch(self) -> None:
        """Names the mistakes that a few real rows show, and leaves the trial's state as it was."""
        extras, values = self.extras(), self.values()
        whole = self._layout.train if self.view.keeps_all else None
        check_first_batch(self._estimator, self.signature, self._sample, whole)
        self.restore(extras, values)

    def begin_training(self) -> None:
        if self.view.keeps_all and not self._estimator.data_parallel:
            size = self._estimator.batch_size
            batches = cycle(rows.batches(size) for rows in self._layout.train.epochs)
            self._optimization.check_length(islice(batches, self._num_epochs))
        self._check_first_batch()
        self._call("on_train_begin", {})

    def begin_epoch(self, epoch: int) -> None:
        self._model.train()
        self._call("on_epoch_begin", epoch, {})

    def end_epoch(self, epoch: int, results: Logs, diverged: bool) -> None:
        """The scheduler steps before the hooks, unless it needs a metric that they log."""
        logs, name = self.progress.logs, self._ranked_by
        awaits_hooks = name not in results and self._optimization.watches_metric
        if not (diverged or awaits_hooks):
            self._optimization.end_epoch(results.get(name, math.nan))
        self._call("on_epoch_end", epoch, logs)
        if diverged:
            self._call("on_train_end", logs)
        elif awaits_hooks:
            self._optimization.end_epoch(logs.get(f"val_{name}", logs.get(name, math.nan)))

    def log_again(self, epoch: int, results: Logs) -> None:
        self._call("on_epoch_end", epoch, self.progress.logs)

    def end_training(self) -> None:
        self._call("on_train_end", self.progress.logs)

    @_within_memory
    def _call(self, hook: str, *arguments: Any) -> None:
        if self._hooks:
            with self._generators.in_use():
                self.progress.stop |= self._hooks.call(hook, *arguments)
            self.frozen.settle()

    # The trained model

    @_within_memory
    def save(self, sample: Sample, scratch: Path) -> tuple[ModelCard, dict[str, bytes]]:
        return save(self._estimator, self.signature, self._weights, sample(CHECK_ROWS))

    @property
    def native(self) -> Any:
        return self._model.eval()
