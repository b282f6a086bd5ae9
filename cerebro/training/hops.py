"""What each kind of hop does to a trial. Together they make up one plain training run."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from cerebro.checks import listed, suggestion
from cerebro.errors import ConfigError, DataError
from cerebro.events import Hop, HopKind, Logs, Mode
from cerebro.layout import column_names
from cerebro.models import arrays
from cerebro.seeds import derive_seed
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.trial_model import TrialModel

Findings = dict[str, Any]
"""The fields of an `Outcome`, other than its checkpoint."""


def check(trial: BuiltTrial, hop: Hop) -> Findings:
    """Makes every check that comes before the first hook, and says what kind of trial it is."""
    mode, view, layout = _mode(trial), trial.model.view, trial.loader.layout
    read = {*view.names, *trial.loader.filter_names(view, (hop.split, hop.partition))}
    trial.sidecar()  # refuses state that cannot be pickled before any hook has an effect
    parallel = trial.estimator.data_parallel
    return {
        "mode": mode,
        "parallel": parallel.mode if parallel else None,
        "other_columns": not read <= set(column_names(layout.features, layout.labels)) or None,
    }


def begin(trial: BuiltTrial, hop: Hop) -> Findings:
    findings = check(trial, hop)
    trial.model.begin_training()
    return findings


def open_epoch(trial: BuiltTrial, hop: Hop) -> None:
    trial.model.begin_epoch(hop.epoch)
    trial.start_pass(training=True)


def train(trial: BuiltTrial, hop: Hop) -> Findings:
    if hop.first:
        open_epoch(trial, hop)
    stopping = trial.model.progress.stop
    trial.run(hop, hop.partition)
    return trained(trial.model, hop, stopping)


def trained(model: TrialModel, hop: Hop, stopping: bool) -> Findings:
    """Closes a hop of training. `stopping` is whether a hook had asked to stop before it."""
    progress = model.progress
    progress.logs, progress.stale = model.results(training=True), True
    if hop.last and not model.rows:
        raise _no_rows(model, "training")
    return {"stop": bool(stopping or progress.stop or (_diverged(progress.logs) and model.rows))}


def validate(trial: BuiltTrial, hop: Hop) -> Findings:
    """Validates on one partition. The last of a pass also ends the epoch."""
    model, progress = trial.model, trial.model.progress
    if hop.first:
        model.begin_validation()
    results = _evaluate(trial, hop)
    if results is None:
        return {}
    of_training = set(progress.logs)
    logs = progress.logs = progress.logs | {f"val_{key}": value for key, value in results.items()}
    diverged = _diverged(results) or _diverged(logs)
    validated = model.weights() if model.has_callbacks else None
    model.end_epoch(hop.epoch, dict(results), diverged)
    progress.stale = validated is not None and not arrays.same(validated, model.weights())
    history = {f"train_{key}" if key in of_training else key: value for key, value in logs.items()}
    return _scored(trial, results, history) | {"stop": progress.stop, "diverged": diverged}


def finish(trial: BuiltTrial, hop: Hop) -> Findings:
    model, before = trial.model, trial.model.weights()
    model.end_training(trained=bool(hop.epoch))
    return {"rescore": model.progress.stale or not arrays.same(before, model.weights())}


def rescore(trial: BuiltTrial, hop: Hop) -> Findings:
    """Validates a finished model whose weights are not those of its last epoch. No hook runs."""
    results = _evaluate(trial, hop)
    if results is None:
        return {}
    history = {f"val_{key}": value for key, value in results.items()}
    return _scored(trial, results, history) | {"diverged": _diverged(results)}


BY_KIND: dict[HopKind, Callable[[BuiltTrial, Hop], Findings]] = {
    "begin": begin,
    "train": train,
    "validate": validate,
    "finish": finish,
    "rescore": rescore,
}


def _evaluate(trial: BuiltTrial, hop: Hop) -> Logs | None:
    """Validates on one partition. On the last, it gives the results over all of them."""
    if hop.first:
        trial.start_pass(training=False)
    trial.run(hop, hop.partition)
    if not hop.last:
        return None
    if not trial.model.rows:
        raise _no_rows(trial.model, "validation")
    return trial.model.results(training=False)


def _scored(trial: BuiltTrial, results: Logs, history: dict[str, Any]) -> Findings:
    model = trial.model
    return {
        "score": float(results[reported_name(trial.settings.metric, list(results))]),
        "logs": {str(name): _storable(value) for name, value in history.items()},
        "val_rows": model.rows,
        "row_set": f"{derive_seed(model.progress.checksum, model.rows):08x}",
    }


def reported_name(metric: str, names: list[str]) -> str:
    """`metric` as the model reports it; "val_loss" is taken for "loss"."""
    for name in (metric, metric.removeprefix("val_")):
        if name in names:
            return name
    raise ConfigError(
        f'evaluation_metric is "{metric}", but the model reports {listed(names)}.'
        f"{suggestion(metric, names)} Use one of those, or add it to the Estimator's metrics."
    )


def _mode(trial: BuiltTrial) -> Mode:
    """Whether less or more of the search's metric is better."""
    shapes = trial.model.metric_shapes()
    name = reported_name(trial.settings.metric, list(shapes))
    if shapes[name]:
        raise ConfigError(
            f'evaluation_metric "{name}" has shape {shapes[name]}, and trials are ranked by one '
            'number. Average it, as in F1Score(average="macro").'
        )
    if mode := trial.settings.mode or trial.model.direction(name):
        return mode
    raise ConfigError(
        f'Cerebro cannot tell whether a higher or a lower "{name}" is better, and will not guess. '
        'Pass mode="max" or mode="min" to the search.'
    )


def _no_rows(model: TrialModel, split: str) -> DataError:
    view = model.view
    causes = {
        f"row_filter {view.row_filter}": view.row_filter is not None,
        'missing="drop"': any(column.drop and column.missing for column in view.columns.values()),
        "transformation_fn": model.signature.transformed,
    }
    return DataError(
        f"{' or '.join(c for c, used in causes.items() if used)} left no {split} rows."
    )


def _diverged(logs: Logs) -> bool:
    return isinstance(logs.get("loss"), numbers.Real) and not math.isfinite(logs["loss"])


def _storable(value: Any) -> Any:
    """A logged value as the journal can hold it, since callbacks may put anything in the logs."""
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list) or hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array.tolist()
    return str(value)
