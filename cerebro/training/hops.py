"""What each kind of hop does to a trial. Together they make up one plain training run."""

import math
import numbers
import warnings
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
from cerebro.training.evaluation.labels import warn_of_absent_classes
from cerebro.training.evaluation.predicted import concatenated

Findings = dict[str, Any]
"""The fields of an `Outcome`, other than its checkpoint."""


def check(trial: BuiltTrial, hop: Hop) -> Findings:
    """Makes every check that comes before the first hook, and says what kind of trial it is."""
    mode, view, layout = _mode(trial), trial.model.view, trial.loader.layout
    read = {*view.names, *trial.loader.filter_names(view, (hop.split, hop.partition))}
    trial.sidecar()  # refuses state that cannot be pickled before any hook has an effect
    if hop.trial == 0 and trial.settings.held_out:
        warn_of_absent_classes(trial.model.signature, view, trial.loader, hop.fold)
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
    return trained(trial, hop, stopping)


def trained(trial: BuiltTrial, hop: Hop, stopping: bool) -> Findings:
    """Closes a hop of training. `stopping` is whether a hook had asked to stop before it."""
    model, progress = trial.model, trial.model.progress
    progress.logs, progress.stale = model.results(training=True), True
    if hop.last and not model.rows:
        raise _no_rows(trial, "training")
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
    score = _logged_score(trial, logs, of_training, results, diverged)
    history.setdefault(f"val_{trial.settings.metric.removeprefix('val_')}", score)
    return _scored(trial, score, history) | {"stop": progress.stop, "diverged": diverged}


def finish(trial: BuiltTrial, hop: Hop) -> Findings:
    model, before = trial.model, trial.model.weights()
    if not _has_diverged(model.progress.logs):  # if so, its hooks have seen the end already
        model.end_training(trained=bool(hop.epoch))
    return {"rescore": model.progress.stale or not arrays.same(before, model.weights())}


def rescore(trial: BuiltTrial, hop: Hop) -> Findings:
    """Validates a finished model whose weights are not those of its last epoch. No hook runs."""
    results = _evaluate(trial, hop)
    if results is None:
        return {}
    history = {f"val_{key}": value for key, value in results.items()}
    if trial.model.progress.hook_scores:
        score = _score_of_same_weights(trial, results)
    else:
        score = results[reported_name(trial.settings.metric, list(results))]
    return _scored(trial, score, history) | {"diverged": _diverged(results)}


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
        raise _no_rows(trial, "validation")
    results, progress = trial.model.results(training=False), trial.model.progress
    if trial.scorer:
        parts, progress.predicted = progress.predicted, {}
        rows = concatenated([parts[partition] for partition in sorted(parts)])
        results[trial.settings.metric] = math.nan if _diverged(results) else trial.scorer(*rows)
    return results


def _logged_score(
    trial: BuiltTrial, logs: Logs, of_training: set[str], results: Logs, diverged: bool
) -> float:
    """The search's metric as the epoch's hooks have left it: they may add it, or replace it."""
    metric, progress = trial.settings.metric, trial.model.progress
    keys = sorted(logs.keys() - of_training, key=lambda key: (key.startswith("val_"), key))
    values = {key.removeprefix("val_"): logs[key] for key in keys}
    if diverged and not values.keys() & {metric, metric.removeprefix("val_")}:
        return math.nan
    name = reported_name(metric, list(values))
    if not isinstance(score := _storable(values[name]), int | float):
        raise ConfigError(f'A callback logged "{name}" as {score!r:.60}, which is not one number.')
    own = results.get(name)
    if progress.hook_scores or not (values[name] is own or score == own):
        progress.hook_scores.append((results.get("loss", math.nan), score))
    return float(score)


def _score_of_same_weights(trial: BuiltTrial, results: Logs) -> float:
    """For a score that hooks log: that of the epoch whose weights a callback has restored."""
    epochs, loss = trial.model.progress.hook_scores, results.get("loss", math.nan)
    # Met in another order, the same partitions give a sum that is rounded otherwise.
    if alike := [each for each in epochs if math.isclose(each[0], loss, rel_tol=1e-4)]:
        return min(reversed(alike), key=lambda each: abs(each[0] - loss))[1]
    warnings.warn(
        "A model's final weights are those of none of its epochs, so its score, which a callback "
        "logs, is only that of its last epoch. A Scorer would be run on the final weights.",
        stacklevel=1,
    )
    return epochs[-1][1]


def _scored(trial: BuiltTrial, score: float, history: dict[str, Any]) -> Findings:
    model = trial.model
    return {
        "score": float(score),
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
        f"{suggestion(metric, names)} Use one of those, or add it to the Estimator's metrics. For "
        "a value that a callback logs at each epoch's end, give the search a mode."
    )


def _mode(trial: BuiltTrial) -> Mode:
    """Whether less or more of the search's metric is better."""
    shapes, metric, mode = trial.model.metric_shapes(), trial.settings.metric, trial.settings.mode
    if trial.scorer and metric in shapes:
        raise ConfigError(
            f'The model reports a metric named "{metric}" too. Give the Scorer another name.'
        )
    is_reported = shapes.keys() & {metric, metric.removeprefix("val_")}
    if mode and not is_reported and (trial.scorer or trial.model.has_callbacks):
        return mode
    name = reported_name(metric, list(shapes))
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


def _no_rows(trial: BuiltTrial, split: str) -> DataError:
    model, view = trial.model, trial.model.view
    causes = {
        f"row_filter {view.row_filter}": view.row_filter is not None,
        'missing="drop"': any(column.drop and column.missing for column in view.columns.values()),
        "transformation_fn": model.signature.transformed,
    }
    cause = " or ".join(text for text, applies in causes.items() if applies)
    if split == "training" and trial.settings.epochs_per_pass > 1:
        return DataError(
            f"{cause} left an epoch no rows. A lower epochs_per_pass may give it some."
        )
    return DataError(f"{cause} left no {split} rows.")


def _has_diverged(logs: Logs) -> bool:
    return _diverged(logs) or _diverged({"loss": logs.get("val_loss")})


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
