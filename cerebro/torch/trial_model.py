"""A PyTorch model as a `TrialModel`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.events import Logs, Mode
from cerebro.layout import Layout
from cerebro.models.arrays import Values
from cerebro.models.card import ModelCard
from cerebro.models.check_rows import CHECK_ROWS
from cerebro.torch import stored
from cerebro.torch.batches import Batches
from cerebro.torch.binding import bind
from cerebro.torch.estimator import Estimator
from cerebro.torch.metrics import Metrics
from cerebro.torch.objective import Objective
from cerebro.torch.replica import TorchReplica
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.hooks import Hooks
from cerebro.torch.state.optimization import Optimization
from cerebro.torch.state.weights import Weights
from cerebro.torch.tensors import device
from cerebro.training.hops import reported_name
from cerebro.training.sidecar import Extras
from cerebro.training.trial_model import Pace, Replica, Sample, TrialModel
from cerebro.training.visit import Visit


class TorchTrialModel(TrialModel):
    """Its hops add up to the builder, followed by one plain loop over the partitions.

    It must be made straight after the builder has run, to take the generators as that left them.
    Its tally is the pass's rows, the sum of their losses, and what that is to be divided by.
    """

    def __init__(self, estimator: Estimator, layout: Layout, num_epochs: int) -> None:
        self._estimator, self._model = estimator, estimator.model
        self._weights = Weights(estimator)
        super().__init__(estimator, bind(estimator, layout))
        self._generators = Generators.current()
        self._batches = Batches(self.signature, estimator.collate_fn)
        self._objective = Objective(estimator, self.signature)
        self._optimization = Optimization(estimator, self._weights.parameters)
        self._metrics = Metrics(estimator)
        self._hooks = Hooks(estimator, self._weights)
        self.has_callbacks = bool(self._hooks)
        self._layout, self._num_epochs, self._ranked_by = layout, num_epochs, "loss"

    # Its state

    def values(self) -> Values:
        return {"weights": self._weights.read(), "optimizer": self._optimization.arrays()}

    def weights(self) -> list[Array]:
        return self._weights.read()

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in [*self._weights.tensors(), *self._optimization.tensors()])

    def extras(self) -> Extras:
        self._weights.require_as_built()
        return {
            "generators": self._generators.states,
            "flags": self._weights.changed_flags(),
            "scalars": self._weights.changed_scalars(),
            "attributes": self._hooks.shared.dumps(self._weights.attributes()),
            "optimization": self._hooks.shared.dumps(self._optimization.outline()),
            "metrics": self._hooks.shared.dumps(self._metrics.objects),
            "hooks": self._hooks.pack(),
        }

    def restore(self, extras: Extras, values: Values | None) -> None:
        loads = self._hooks.shared.loads
        self._generators.states = extras["generators"]
        self._weights.set_flags(extras["flags"])
        self._weights.set_attributes(loads(extras["attributes"]))
        if values is not None:
            self._weights.assign(values.get("weights", []))
        arrays = None if values is None else values.get("optimizer", [])
        self._optimization.restore(loads(extras["optimization"]), arrays)
        self._metrics.objects = loads(extras["metrics"])
        self._hooks.unpack(extras["hooks"])

    def inherit(self, extras: Extras, values: Values) -> None:
        """Takes a parent's weights and optimizer state, and what the parent's callbacks froze."""
        self._weights.set_flags(extras["flags"])
        self._weights.set_scalars(extras["scalars"])
        self._weights.assign(values.get("weights", []))
        outline = self._hooks.shared.loads(extras["optimization"])
        self._optimization.inherit(outline, values.get("optimizer", []))

    def check_inheritance(self, extras: Extras, freezes_others: bool) -> None:
        if freezes_others and extras["flags"]:
            raise ConfigError(
                "The changed parameters freeze other layers, but a clone keeps what the parent's "
                "callbacks froze or thawed. Clone it without its weights."
            )

    # Passes over the partitions

    def metric_shapes(self) -> dict[str, tuple[int | None, ...]]:
        """A torchmetrics object does not tell, so `results` checks the one that ranks trials."""
        return dict.fromkeys(["loss", *self._metrics.objects], ())

    def direction(self, metric: str) -> Mode | None:
        return self._metrics.direction(metric)

    def start_pass(self, training: bool) -> None:
        self.progress.tally = np.zeros(3)
        self._metrics.reset()

    def run(self, visit: Visit, pace: Pace | None = None) -> None:
        metric = visit.settings.metric
        self._ranked_by = reported_name(metric, list(self.metric_shapes()))
        self._optimization.check_direction(
            metric, visit.settings.mode or self.direction(self._ranked_by)
        )
        if visit.training:
            with self._generators.in_use(), torch.enable_grad(), _no_broadcasting():
                self._run(visit, pace)
                if visit.hop.last or pace:
                    self._optimization.step()
        else:
            self._model.eval()
            with Generators.seeded(visit.seed("generators")).in_use(), torch.no_grad():
                self._run(visit, None)

    def _run(self, visit: Visit, pace: Pace | None) -> None:
        """The losses are added on the device, so that no step waits for it."""
        training, progress = visit.training, self.progress
        augment = self._estimator.augment_fn if training else None
        total = torch.zeros(2, dtype=torch.float64, device=device())
        is_sum = getattr(self._estimator.loss, "reduction", None) == "sum"
        for arrays in visit.batches():
            rows, (inputs, labels, weights) = len(arrays[0]), self._batches(arrays)
            if augment:
                inputs, labels = augment(inputs, labels)
            loss, outputs, divisor = self._objective(inputs, labels, weights, training)
            if training:
                self._optimization.learn(loss)
            if divisor is None:
                total[0].add_(loss.detach().reshape(()), alpha=1 if is_sum else rows)
                progress.tally[2] += rows
            else:  # a batch with no counted target has a loss of NaN
                total += torch.stack(
                    [torch.where(divisor > 0, loss.detach() * divisor, 0), divisor]
                )
            self._metrics.update(outputs, labels)
            progress.tally[0] += rows
            progress.batches += 1
            if pace:
                pace.passed(1)
        progress.tally[1:] += total.tolist()

    @property
    def rows(self) -> int:
        return int(self.progress.tally[0])

    def results(self, training: bool) -> Logs:
        if not self.rows:
            return {"loss": 0.0}
        logs = {
            "loss": float(self.progress.tally[1] / (self.progress.tally[2] or 1)),
            **self._metrics.results(),
        }
        if not isinstance(logs[self._ranked_by], int | float):
            raise ConfigError(
                f'evaluation_metric "{self._ranked_by}" is several numbers, and trials are ranked '
                'by one. Average it, as with average="macro".'
            )
        return logs

    def replica(self) -> Replica:
        parts = self._weights, self._optimization, self._metrics, self._generators
        return TorchReplica(*parts, self.progress)

    # Hooks

    def begin_training(self) -> None:
        if self.view.keeps_all and not self._estimator.data_parallel:
            batches = self._layout.train.batches(self._estimator.batch_size)
            self._optimization.check_length(batches, self._num_epochs)
        self._call("on_train_begin", {})

    def begin_epoch(self, epoch: int) -> None:
        self._model.train()
        self._call("on_epoch_begin", epoch, {})

    def end_epoch(self, epoch: int, results: Logs, diverged: bool) -> None:
        if not diverged:
            self._optimization.end_epoch(results[self._ranked_by])
        self._call("on_epoch_end", epoch, self.progress.logs)
        if diverged:
            self._call("on_train_end", self.progress.logs)

    def end_training(self, trained: bool) -> None:
        self._call("on_train_end", self.progress.logs)

    def _call(self, hook: str, *arguments: Any) -> None:
        if self._hooks:
            with self._generators.in_use():
                self.progress.stop |= self._hooks.call(hook, *arguments)

    # The trained model

    def save(self, sample: Sample, scratch: Path) -> tuple[ModelCard, dict[str, bytes]]:
        rows = sample(CHECK_ROWS)[: len(self.signature.input_wires)]
        changed = self._weights.changed_scalars()
        return stored.save(self._estimator, self.signature, rows, changed or None)

    @property
    def native(self) -> Any:
        return self._model.eval()


@contextmanager
def _no_broadcasting() -> Iterator[None]:
    """Torch only warns when a loss pairs every output with every label, and learns nonsense."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using a target size", UserWarning)
        try:
            yield
        except UserWarning as warning:
            raise ConfigError(f"{warning} Give the labels the output's shape.") from warning
