"""Parameters and logs as the flat names and values that tables and trackers take."""

from typing import Any

from cerebro.events import Logs, StepReport
from cerebro.scheduling.trial import TrialRecord
from cerebro.tracking.outlook import estimate_seconds_left

SPEED = "steps/per_second"


def flat_params(params: dict[str, Any]) -> dict[str, Any]:
    """The parameters as one flat dict, with a nested dict's values under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in params.items():
        if isinstance(value, dict) and value:
            flat |= {f"{name}.{inner}": each for inner, each in flat_params(value).items()}
        else:
            flat[str(name)] = value
    return flat


def epoch_scalars(trial: TrialRecord, epoch: int) -> dict[str, float]:
    """The numbers of one epoch. Each fold's are among them, as in "val_loss/fold_0"."""
    found = scalars(trial.epochs[epoch].logs)
    for fold in (fold for fold in trial.folds if epoch < len(fold.epochs)):
        own = scalars(fold.epochs[epoch].logs)
        found |= {name_for_fold(name, fold.fold): value for name, value in own.items()}
    return found


def step_scalars(report: StepReport, fold: int | None) -> dict[str, float]:
    """The numbers of one point of the curves by step. The first is always the `SPEED`."""
    logs = {
        SPEED: report.speed,
        "steps/loss": report.loss,
        "steps/learning_rate": report.rate,
        "steps/planned": report.planned,
        "steps/seconds_left": estimate_seconds_left(report),
    }
    return {name_for_fold(name, fold): value for name, value in scalars(logs).items()}


def name_for_fold(name: str, fold: int | None) -> str:
    return name if fold is None else f"{name}/fold_{fold}"


def scalars(logs: Logs) -> dict[str, float]:
    """The numbers in `logs`, by name.

    A short list, such as a score for each class, gives a scalar for each of its items.
    """
    found: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, list) and len(value) <= 100:
            found |= {f"{name}/{n}": item for n, item in enumerate(value)}
        else:
            found[name] = value
    return {name: float(value) for name, value in found.items() if isinstance(value, int | float)}
