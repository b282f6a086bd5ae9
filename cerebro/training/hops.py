"""What each kind of hop does to a trial. Together they make up one plain training run."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from cerebro.checks import listed, suggestion
from cerebro.errors import ConfigError, DataError
from cerebro.events import Hop, HopKind, Logs, Mode
from cerebro.layout import column_names
from cerebro.models import arrays
from cerebro.models.frozen import GROUP as FROZEN
from cerebro.seeds import derive_seed
from cerebro.storage.checksums import checksum_pieces
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.evaluation.answers import score_answers, stack_answers
from cerebro.training.evaluation.label_digests import LabelCount, add_counts
from cerebro.training.evaluation.labels import warn_of_absent_classes
from cerebro.training.evaluation.predicted import concatenate_leaves
from cerebro.training.trial_model import TrialModel, flatten_logs

Findings = dict[str, Any]
"""The fields of an `Outcome`, other than its checkpoint."""


def check(trial: BuiltTrial, hop: Hop) -> Findings:
    """Makes every check that comes before the first hook, and says what kind of trial it is."""
    mode, view = _find_mode(trial), trial.model.view
    trial.model.check_order(trial.settings.in_order)
    trial.loader.filter_names(view, (hop.split, hop.partition))  # refuses a bad row_filter
    trial.capture()  # refuses state that cannot travel, before any hook has an effect
    trial.check_scorer()
    if hop.trial == 0 and trial.settings.held_out:
        warn_of_absent_classes(trial.model.signature, view, trial.loader, hop.fold)
    parallel = trial.estimator.data_parallel
    return {"mode": mode, "parallel": parallel.mode if parallel else None}


def begin(trial: BuiltTrial, hop: Hop) -> Findings:
    findings = check(trial, hop)
    trial.plan(hop)
    trial.model.begin_training()
    return findings


def open_epoch(trial: BuiltTrial, hop: Hop) -> None:
    trial.plan(hop)
    trial.model.begin_epoch(hop.epoch)
    trial.start_pass(training=True)


def visit(trial: BuiltTrial, hop: Hop) -> Findings:
    """Trains or validates on one partition."""
    stopping = open_hop(trial, hop)
    trial.run(hop, hop.partition)
    return close_hop(trial, hop, stopping)


def open_hop(trial: BuiltTrial, hop: Hop) -> bool:
    """Does what comes before a hop's batches. Returns whether a hook has asked to stop by now."""
    if hop.first and hop.kind == "train":
        open_epoch(trial, hop)
    elif hop.first:
        if hop.kind == "validate":
            trial.model.begin_validation()
        trial.start_pass(training=False)
    if hop.kind == "train":
        trial.start_meter(hop)
    return trial.model.progress.stop


def close_hop(trial: BuiltTrial, hop: Hop, stopping: bool) -> Findings:
    """Does what comes after a hop's batches. `stopping` is what `open_hop` returned."""
    if hop.kind == "train":
        return close_training(trial, hop, stopping)
    if not hop.last:
        return {}
    conclude = _end_epoch if hop.kind == "validate" else _rescore
    return conclude(trial, hop, _gather_results(trial))


def close_training(trial: BuiltTrial, hop: Hop, stopping: bool) -> Findings:
    """Closes a hop of training. `stopping` is whether a hook had asked to stop before it."""
    model, progress = trial.model, trial.model.progress
    progress.logs, progress.stale = model.results(training=True), True
    if hop.last and not model.rows:
        raise _no_rows_error(trial, "training")
    stop = trial.settings.held_out and (stopping or progress.stop)
    stop = stop or (_has_bad_loss(progress.logs) and bool(model.rows))
    return {
        "stop": bool(stop),
        "report": trial.stop_meter(),
        "planned_epochs": model.planned_epochs,
    }


def _end_epoch(trial: BuiltTrial, hop: Hop, results: Logs) -> Findings:
    model, progress = trial.model, trial.model.progress
    of_training = set(progress.logs)
    logs = progress.logs = progress.logs | _as_validation(results)
    diverged = _has_bad_loss(results) or _has_bad_loss(logs)
    validated = _digest_weights(model) if model.has_callbacks else ""
    progress.stale = False  # a framework sets it if hooks change more of the model than its weights
    with _forbid_going_back(trial, progress.epoch_weights):
        model.end_epoch(hop.epoch, dict(results), diverged)
    progress.stale |= model.has_callbacks and _digest_weights(model) != validated
    if model.has_callbacks:
        progress.epoch_weights.append(validated)
    score = _read_logged_score(trial, of_training, diverged)
    if progress.hook_scores or not (diverged or _is_models_own(trial, score, results)):
        progress.hook_scores.append((validated, score))
    history = flatten_logs({f"train_{k}" if k in of_training else k: v for k, v in logs.items()})
    history.setdefault(f"val_{trial.settings.metric.removeprefix('val_')}", score)
    stop = progress.stop and trial.settings.held_out
    return _report_score(trial, score, history) | {"stop": stop, "diverged": diverged}


def finish(trial: BuiltTrial, hop: Hop) -> Findings:
    model, before = trial.model, _digest_weights(trial.model)
    if not _has_diverged(model.progress.logs):  # if so, its hooks have seen the end already
        if hop.epoch:
            model.finalize_weights()
        with _forbid_going_back(trial, model.progress.epoch_weights[:-1]):
            model.end_training()
    return {"rescore": model.progress.stale or _digest_weights(model) != before}


def _rescore(trial: BuiltTrial, hop: Hop, results: Logs) -> Findings:
    """Scores a finished model whose weights are not those of its last epoch."""
    if trial.model.progress.hook_scores and trial.settings.held_out:
        score = _score_final_weights(trial, hop, results)
    else:
        score = results.get(_match_name(trial.settings.metric, results), math.nan)
    return _report_score(trial, score, _as_validation(results)) | {
        "diverged": _has_bad_loss(results)
    }


BY_KIND: dict[HopKind, Callable[[BuiltTrial, Hop], Findings]] = {
    "begin": begin,
    "train": visit,
    "validate": visit,
    "finish": finish,
    "rescore": visit,
}


def _gather_results(trial: BuiltTrial) -> Logs:
    """Gives validation's results over all partitions."""
    if not trial.model.rows:
        raise _no_rows_error(trial, "validation")
    count = _count_labels(trial)
    if count and not count.weighty:
        raise DataError(
            "No validation label counts, so the trial has no score: each is ignored, is masked or "
            "has a weight of 0. If rows are cut to a length, see that some labels are left."
        )
    results, progress = trial.model.results(training=False), trial.model.progress
    if scorer := trial.scorer:
        parts = progress.predicted
        if not scorer.predict:  # what that gives is small, and stays for the model's interval
            progress.predicted = {}
        if _has_bad_loss(results):
            score = math.nan
        elif scorer.predict:
            score = score_answers(scorer, stack_answers(parts))
        else:
            score = scorer(*concatenate_leaves([parts[number] for number in sorted(parts)]))
        results[trial.settings.metric] = score
    return results


def _digest_weights(model: TrialModel) -> str:
    return checksum_pieces(arrays.pieces({"weights": model.weights()}))


@contextmanager
def _forbid_going_back(trial: BuiltTrial, earlier: list[str]) -> Iterator[None]:
    """With no rows held out, hooks may not put back the `earlier` weights of some epoch."""
    model = trial.model
    if trial.settings.held_out or not model.has_callbacks:
        yield
        return
    _, before = model.capture()
    yield
    if _digest_weights(model) in earlier:
        extras, values = model.capture()
        model.restore(extras, values | {name: before.get(name, []) for name in ("weights", FROZEN)})


def _as_validation(results: Logs) -> Logs:
    return {f"val_{key}": value for key, value in results.items()}


def _read_logged_score(trial: BuiltTrial, of_training: set[str], diverged: bool) -> float:
    """The search's metric as the epoch's hooks have left it: they may add it, or replace it."""
    metric, logs = trial.settings.metric, trial.model.progress.logs
    logs = flatten_logs({key: value for key, value in logs.items() if key not in of_training})
    keys = sorted(logs, key=lambda key: (key.startswith("val_"), key))
    values = {key.removeprefix("val_"): logs[key] for key in keys}
    name = _match_name(metric, values)
    if name not in values and diverged:
        return math.nan
    if name not in values:
        raise _unknown_metric_error(metric, list(values))
    if not isinstance(score := _make_storable(values[name]), int | float):
        raise ConfigError(f'A callback logged "{name}" as {score!r:.60}, which is not one number.')
    return float(score)


def _is_models_own(trial: BuiltTrial, score: float, results: Logs) -> bool:
    """Whether the hooks left the score as validation gave it."""
    name = _match_name(trial.settings.metric, results)
    return name in results and np.array_equal(results[name], score, equal_nan=True)


def _score_final_weights(trial: BuiltTrial, hop: Hop, results: Logs) -> float:
    """What the hooks logged for these weights in an epoch, or else what they log for them now.

    The model is stored by now, so a failure leaves it with no score, and does not fail the trial.
    """
    model, progress, weights = trial.model, trial.model.progress, _digest_weights(trial.model)
    if weights in (scores := dict(progress.hook_scores)):
        return scores[weights]
    of_training = {key: value for key, value in progress.logs.items() if key in results}
    progress.logs = of_training | _as_validation(results)
    try:
        model.log_again(hop.epoch - 1, dict(results))
        if _digest_weights(model) != weights:
            raise ConfigError("A callback changed the weights as it did so.")
        return _read_logged_score(trial, set(of_training), diverged=False)
    except Exception as error:
        warnings.warn(
            f"A trial has no score, since its callbacks could not log one for its final weights: "
            f"{error!r}. Its model is kept. Rank trials by a Scorer instead.",
            stacklevel=1,
        )
        return math.nan


def _report_score(trial: BuiltTrial, score: float, history: dict[str, Any]) -> Findings:
    return {
        "score": float(score),
        "logs": {str(name): _make_storable(value) for name, value in history.items()},
        "val_rows": trial.model.rows,
        "row_set": f"{derive_seed(trial.model.progress.checksum, *_describe_row_set(trial)):08x}",
    }


def _describe_row_set(trial: BuiltTrial) -> list[int | str]:
    """Beside which rows it had, all that two trials must share for their scores to compare."""
    model, signature, count = trial.model, trial.model.signature, _count_labels(trial)
    wires = [w for n, w in enumerate(signature.wires) if n != signature.weights]
    labels = column_names(*(wire.columns for wire in wires[len(signature.input_wires) :]))
    parts: list[int | str] = [model.rows, *sorted(labels)]
    if count:
        parts.append(count.labels % 2**32)
    name = _match_name(trial.settings.metric, model.metric_shapes())
    if count and count.weights % 2**32 and model.is_weighted(name):
        parts += [count.weights % 2**32, str(trial.estimator.sample_weight_column)]
    return parts


def _count_labels(trial: BuiltTrial) -> LabelCount | None:
    """The count of all validation partitions' labels."""
    sums = add_counts(trial.model.progress.label_counts.values())
    if not sums:
        return None
    return LabelCount(*sums)


def _match_name(metric: str, names: Mapping[str, Any]) -> str:
    """`metric` as `names` would have it; "val_loss" is taken for "loss"."""
    return metric if metric in names else metric.removeprefix("val_")


def _unknown_metric_error(metric: str, names: list[str]) -> ConfigError:
    return ConfigError(
        f'evaluation_metric is "{metric}", but the model reports {listed(names)}.'
        f"{suggestion(metric, names)} Use one of those, or add it to the Estimator's metrics. For "
        "a value that a callback logs at each epoch's end, give the search a mode."
    )


def _find_mode(trial: BuiltTrial) -> Mode:
    """Whether less or more of the search's metric is better."""
    shapes, metric, mode = trial.model.metric_shapes(), trial.settings.metric, trial.settings.mode
    if trial.scorer and metric in shapes:
        raise ConfigError(
            f'The model reports a metric named "{metric}" too. Give the Scorer another name.'
        )
    name = _match_name(metric, shapes)
    is_reported = trial.model.may_report(name)
    if mode and not is_reported and (trial.scorer or trial.model.has_callbacks):
        return mode
    if not is_reported:
        raise _unknown_metric_error(metric, list(shapes))
    if shapes.get(name):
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


def _no_rows_error(trial: BuiltTrial, split: str) -> DataError:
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
    return _has_bad_loss(logs) or _has_bad_loss({"loss": logs.get("val_loss")})


def _has_bad_loss(logs: Logs) -> bool:
    return isinstance(logs.get("loss"), numbers.Real) and not math.isfinite(logs["loss"])


def _make_storable(value: Any) -> Any:
    """A logged value as the journal can hold it, since callbacks may put anything in the logs."""
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list) or hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array.tolist()
    return str(value)
