"""`TrialModel`: one trial's model on one worker, as each framework implements it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

from cerebro.data.loading.loader import DataLoader
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.events import Logs, Mode
from cerebro.models.arrays import Values
from cerebro.models.card import ModelCard
from cerebro.models.frozen import GROUP as FROZEN
from cerebro.models.signature import Signature
from cerebro.training.estimator import BaseEstimator
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.evaluation.predicted import Predicted
from cerebro.training.frozen.weights import FrozenWeights
from cerebro.training.meter import Gauges
from cerebro.training.sidecar import Extras, Progress
from cerebro.training.visit import Visit

Sample = Callable[[int], list[Array]]
"""Gives up to that many training rows, as an array for each wire."""


def flatten_logs(logs: Mapping[Any, Any]) -> Logs:
    """Makes each entry of a dict a value of its own: "cat" within "f1" becomes "f1_cat"."""
    flat: Logs = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}_{key}": each for key, each in flatten_logs(value).items()}
        else:
            flat[str(name)] = value
    return flat


class Pace(Protocol):
    """Has something to do after `room` more batches, and is told of those that have passed."""

    room: int

    def passed(self, batches: int) -> None: ...


class Replica(ABC):
    """A model as one of the copies of a data-parallel epoch."""

    @abstractmethod
    def trainable(self) -> list[Array]:
        """The weights that the copies exchange during the epoch."""

    @abstractmethod
    def set_trainable(self, weights: list[Array]) -> None: ...

    @abstractmethod
    def averaged(self) -> list[Array]:
        """The state that is averaged at the epoch's end, such as an optimizer's."""

    @abstractmethod
    def tallies(self) -> list[Any]:
        """The state of the epoch's loss and metrics, as arrays or lists of them."""

    @abstractmethod
    def merge(self, averaged: list[Array], tallies: list[list[Any]]) -> None:
        """The leader takes the copies' mean state, and combines the tallies of each."""

    def draw_apart(self, seed: int) -> None:  # noqa: B027
        """Reseeds a copy other than the leader, or all would drop out the same units."""


class MetricFacts(ABC):
    """What is known of a model's metrics before it has trained."""

    @abstractmethod
    def metric_shapes(self) -> dict[str, tuple[int | None, ...]]:
        """The shapes of all that validation reports, "loss" included."""

    def may_report(self, metric: str) -> bool:
        """Whether validation may report it, perhaps as an entry that `metric_shapes` lacks."""
        return metric in self.metric_shapes()

    def is_weighted(self, metric: str) -> bool:
        """Whether sample weights bear on a metric that it reports."""
        return metric == "loss"

    def direction(self, metric: str) -> Mode | None:
        """Whether less or more of a metric is better, if that is certain."""
        return "min" if metric == "loss" else None


class EpochHooks:
    """What a model does around its passes. A hook may set `progress.stop` to end the training."""

    has_callbacks = False
    """Whether the user's code runs between passes, and so may change the weights."""

    planned_epochs: int | None = None
    """The epochs that its schedules are laid out for, if they depend on that."""

    def plan(self, epoch: int, num_epochs: int) -> None:
        """Comes before training and each epoch, with the epochs that the trial is to have."""

    def begin_training(self) -> None: ...

    def begin_epoch(self, epoch: int) -> None: ...

    def begin_validation(self) -> None: ...

    def end_epoch(self, epoch: int, results: Logs, diverged: bool) -> None:
        """Called after validation.

        It may add to `progress.logs`. A trial that has `diverged` gets no later hook.
        """

    def finalize_weights(self) -> None:
        """Does what the optimizer does to the weights after the last epoch."""

    def end_training(self) -> None: ...

    def log_again(self, epoch: int, results: Logs) -> None:
        """Calls the user's hooks of an epoch's end again, to have them add to `progress.logs`."""
        self.end_epoch(epoch, results, diverged=False)

    @property
    def written_files(self) -> list[str]:
        """The files that its callbacks are known to write."""
        return []


class TrialModel(MetricFacts, EpochHooks):
    """A model that is bound to its columns, and whose whole state can be swapped in and out.

    A worker builds it once, and then uses it for every hop of its trial. Its state is what
    `capture` gives, and `progress`: whatever is in neither is lost when the trial moves on.
    """

    is_stateful = False
    """Whether its outputs for a batch depend on the batches before it, even in validation."""

    overhead_bytes = 8 << 20
    """About how much memory it takes beside its `nbytes`: its objects, and any compiled step."""

    frozen: FrozenWeights | None = None
    """What gives and takes the groups "weights" and "frozen", if the model shares weights."""

    loader: DataLoader
    """Its rows, or its fold's. It is set once the model has been made."""

    def __init__(self, estimator: BaseEstimator, signature: Signature) -> None:
        self.signature = signature
        self.view = View(signature.wires, signature.columns, estimator.row_filter, signature.pairs)
        self.progress = Progress()

    # Its state

    @abstractmethod
    def capture(self) -> tuple[Extras, Values]:
        """Gives the model's state. Raises a ConfigError if some of that cannot travel.

        The values are copies of its variables, in groups. "weights" are those of the model itself.
        The extra "refroze" is true if hooks have frozen or thawed weights, which a child keeps.
        """

    def weights(self) -> list[Array]:
        """Arrays that are equal at two times only if the model's weights are."""
        values = self.frozen.values() if self.frozen else self.capture()[1]
        return [*values["weights"], *values.get(FROZEN, ())]

    def count_parameters(self) -> int:
        """Counts the model's parameters, frozen ones too."""
        return sum(array.size for array in self.capture()[1]["weights"])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for group in self.capture()[1].values() for array in group)

    @abstractmethod
    def restore(self, extras: Extras, values: Values | None) -> None:
        """Takes the state that a copy of it had. `values` is None if it has those already."""

    def can_restore(self, extras: Extras) -> bool:
        """False if it has changed for good since that state, and must be built again."""
        return True

    @abstractmethod
    def inherit(self, extras: Extras, values: Values) -> None:
        """Takes a parent's weights and optimizer state, and keeps its own hyperparameters."""

    def check_order(self, in_order: bool) -> None:
        """Refuses to begin if it needs batches that follow one another, and cannot have them."""

    # Passes over the partitions

    @abstractmethod
    def start_pass(self, training: bool) -> None:
        """Resets the metrics."""

    @abstractmethod
    def run(self, visit: Visit, pace: Pace | None = None) -> None:
        """Trains or validates on one partition's batches, and adds them to the metrics.

        If not every label need count, validation puts a `LabelCount` in `progress.label_counts`.
        """

    def run_and_predict(self, visit: Visit) -> Iterable[Predicted]:
        """Validates, and gives the predictions too, which it may make only as they are read."""
        self.run(visit)
        with closing(visit.windows()) as windows:
            return [self.evaluator().predict(window.arrays) for window in windows]

    @abstractmethod
    def evaluator(self) -> Evaluator:
        """Makes an evaluator, which may reset the metrics but leaves all other state as it is."""

    @property
    @abstractmethod
    def rows(self) -> int:
        """How many rows the pass has met so far."""

    @abstractmethod
    def results(self, training: bool) -> Logs:
        """The metrics over the pass so far."""

    def read_gauges(self) -> Gauges | None:
        """Reads its steps and loss between visits. With None, nothing is shown during an epoch."""
        return None

    def plan_steps(self, epochs: range) -> int | None:
        """Counts the optimizer steps that it takes in these epochs, if that is cheap to tell."""
        return None

    @abstractmethod
    def replica(self) -> Replica:
        """The model as it now stands, as a copy for one data-parallel epoch."""

    # The trained model

    @abstractmethod
    def save(self, sample: Sample, scratch: Path) -> tuple[ModelCard, dict[str, bytes]]:
        """Makes the model's card, and its other files by name. That may change its state.

        The library's own file must be named "model" and its framework's `file_suffix`.
        """

    @property
    @abstractmethod
    def native(self) -> Any:
        """The library's own model, as `replay` returns it."""
