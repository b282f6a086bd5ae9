"""What each kind of hop does to a trainee. Together they make up one `model.fit`."""

import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from cerebro.data.feed import Feed
from cerebro.errors import DataError
from cerebro.events import Hop, HopKind, Logs, Mode, Settings
from cerebro.keras import direction, variables
from cerebro.keras.passes import run_partition, start_pass
from cerebro.keras.trainee import Trainee
from cerebro.layout import column_names
from cerebro.seeds import derive_seed

Findings = dict[str, Any]
"""The fields of an `Outcome`, other than its checkpoint."""


def check(trainee: Trainee, feed: Feed, hop: Hop, settings: Settings) -> Mode:
    mode = direction.mode_of(trainee.model, settings, trainee.test.shapes)
    feed.filter_names(trainee.view, (hop.split, hop.partition))
    trainee.sidecar()  # refuses state that cannot travel before any hook has an effect
    return mode


def begin(trainee: Trainee, feed: Feed, hop: Hop, settings: Settings) -> Findings:
    mode = check(trainee, feed, hop, settings)
    with trainee.hooks() as call:
        call("on_train_begin", {})
    parallel = trainee.estimator.data_parallel
    if parallel and trainee.callbacks.watch_batches("train"):
        warnings.warn(
            "A data-parallel trial has no one sequence of batches, so callbacks do not hear of its "
            "training batches. Their other hooks are called.",
            stacklevel=1,
        )
    read = {*trainee.view.names, *feed.filter_names(trainee.view, (hop.split, hop.partition))}
    others = read.difference(column_names(feed.layout.features, feed.layout.labels))
    return {
        "mode": mode,
        "parallel": parallel.mode if parallel else None,
        "other_columns": bool(others) or None,
    }


def open_epoch(trainee: Trainee, hop: Hop) -> None:
    with trainee.hooks() as call:
        call("on_epoch_begin", hop.epoch, {})
    start_pass(trainee, trainee.train)


def train(trainee: Trainee, feed: Feed, hop: Hop, settings: Settings) -> Findings:
    if hop.first:
        open_epoch(trainee, hop)
    stopping = trainee.progress.stop
    run_partition(trainee, trainee.train, feed, hop, settings)
    return trained(trainee, hop, stopping)


def trained(trainee: Trainee, hop: Hop, stopping: bool) -> Findings:
    progress = trainee.progress
    progress.logs, progress.stale = trainee.train.logs(progress.tally), True
    if hop.last and not progress.tally["rows"]:
        raise _no_rows(trainee, "training")
    cut_short = stopping or progress.stop or (_diverged(progress.logs) and progress.tally["rows"])
    return {"stop": bool(cut_short)}


def validate(trainee: Trainee, feed: Feed, hop: Hop, settings: Settings) -> Findings:
    progress = trainee.progress
    if hop.first:
        with trainee.hooks() as call:
            call("on_test_begin", {})
    results = _evaluate(trainee, feed, hop, settings)
    if results is None:
        return {}
    of_training = set(progress.logs)
    logs = progress.logs = progress.logs | {f"val_{key}": value for key, value in results.items()}
    diverged = _diverged(results) or _diverged(logs)
    validated = trainee.weights() if trainee.callbacks else None
    with trainee.hooks() as call:
        call("on_test_end", dict(results))
        call("on_epoch_end", hop.epoch, logs)
        if diverged:
            call("on_train_end", logs)
    progress.stale = validated is not None and not variables.same(validated, trainee.weights())
    history = {f"train_{key}" if key in of_training else key: value for key, value in logs.items()}
    return _scored(trainee, results, history, settings) | {
        "stop": progress.stop,
        "diverged": diverged,
    }


def finish(trainee: Trainee, feed: Feed, hop: Hop, settings: Settings) -> Findings:
    model, before = trainee.model, trainee.weights()
    if getattr(model.optimizer, "built", False) and hop.epoch:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    with trainee.hooks() as call:
        call("on_train_end", trainee.progress.logs)
    return {"rescore": trainee.progress.stale or not variables.same(before, trainee.weights())}


def rescore(trainee: Trainee, feed: Feed, hop: Hop, settings: Settings) -> Findings:
    results = _evaluate(trainee, feed, hop, settings)
    if results is None:
        return {}
    history = {f"val_{key}": value for key, value in results.items()}
    return _scored(trainee, results, history, settings) | {"diverged": _diverged(results)}


BY_KIND: dict[HopKind, Callable[[Trainee, Feed, Hop, Settings], Findings]] = {
    "begin": begin,
    "train": train,
    "validate": validate,
    "finish": finish,
    "rescore": rescore,
}


def _evaluate(trainee: Trainee, feed: Feed, hop: Hop, settings: Settings) -> Logs | None:
    """The results over all partitions, on the last of them."""
    if hop.first:
        start_pass(trainee, trainee.test)
    run_partition(trainee, trainee.test, feed, hop, settings)
    if not hop.last:
        return None
    if not trainee.progress.tally["rows"]:
        raise _no_rows(trainee, "validation")
    return trainee.test.logs(trainee.progress.tally)


def _scored(
    trainee: Trainee, results: Logs, history: dict[str, Any], settings: Settings
) -> Findings:
    rows = int(trainee.progress.tally["rows"])
    return {
        "score": float(results[direction.reported_name(settings.metric, list(results))]),
        "logs": {str(name): _storable(value) for name, value in history.items()},
        "val_rows": rows,
        "row_set": f"{derive_seed(trainee.progress.checksum, rows):08x}",
    }


def _no_rows(trainee: Trainee, split: str) -> DataError:
    view = trainee.view
    causes = {
        f"row_filter {view.row_filter}": view.row_filter is not None,
        'missing="drop"': any(column.drop and column.missing for column in view.columns.values()),
        "transformation_fn": trainee.signature.transformed,
    }
    return DataError(
        f"{' or '.join(c for c, used in causes.items() if used)} left no {split} rows."
    )


def _diverged(logs: Logs) -> bool:
    return isinstance(logs.get("loss"), float) and not math.isfinite(logs["loss"])


def _storable(value: Any) -> Any:
    """Callbacks may put anything in the logs."""
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list) or hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array.tolist()
    return str(value)
