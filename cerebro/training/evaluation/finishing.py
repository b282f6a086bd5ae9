"""What is measured of a model as it is stored, so that its search can be judged at the end."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from cerebro.training.built_trial import BuiltTrial
from cerebro.training.evaluation.answers import score_answers, stack_answers
from cerebro.training.evaluation.baseline import Baselines
from cerebro.training.evaluation.kept import (
    MAX_ROWS,
    PREDICTIONS_FILE,
    KeptPredictions,
    Measure,
    gather_predictions,
    score_less_each_block,
)
from cerebro.training.evaluation.predicted import Predicted, prepare_for_scorer
from cerebro.training.evaluation.speed import Speeds


def gather_evidence(
    trial: BuiltTrial, baselines: Baselines, is_stale: bool, resamples: bool
) -> tuple[float | None, dict[str, bytes]]:
    """Gives the score of the best constant prediction, and the files to store with the model.

    A model or a metric that fails here fails no trial. The trial's state may be left changed.

    Args:
        is_stale: Whether the weights have changed since they were validated.
        resamples: Whether to measure the `scores` of the kept predictions.
    """
    model, settings = trial.model, trial.settings
    name, measure, baseline, files = settings.metric.removeprefix("val_"), None, None, {}
    if not settings.held_out:
        return None, {}
    if trial.scorer and trial.scorer.predict:
        with _try_quietly():
            files = _keep_scores(trial) if resamples and not is_stale else {}
        return None, files
    with _try_quietly():
        measure = _find_measure(trial, name)
        if measure:
            mode = settings.mode or model.direction(name)
            baseline = baselines.score_constant(model, trial.loader, measure, mode)
    with _try_quietly():
        predicted, scores = gather_predictions(model, trial.loader, is_stale), []
        if predicted and measure and resamples:
            with _try_quietly():  # a Scorer may refuse some of the rows
                scores = score_less_each_block(predicted, measure)
        if predicted:
            files[PREDICTIONS_FILE] = KeptPredictions(predicted, scores).dumps()
    return baseline, files


def measure_costs(trial: BuiltTrial, speeds: Speeds, partition: int) -> dict[str, float]:
    """Gives the model's `parameters` and `seconds_per_row`, as far as they can be measured."""
    costs: dict[str, float] = {}
    with _try_quietly():
        costs["parameters"] = trial.model.count_parameters()
        costs["seconds_per_row"] = speeds.measure_seconds_per_row(trial, partition)
    return costs


def _keep_scores(trial: BuiltTrial) -> dict[str, bytes]:
    """Measures what the Scorer's `predict` gave in validation. Those values are not kept."""
    scorer, progress = trial.scorer, trial.model.progress
    if scorer is None or progress.hook_scores:
        return {}
    stacked = stack_answers(progress.predicted)
    first = stacked.take(np.arange(min(stacked.rows, MAX_ROWS)))
    scores = score_less_each_block(first, partial(score_answers, scorer))
    return {PREDICTIONS_FILE: KeptPredictions(Predicted(first.rows, None, None), scores).dumps()}


@contextmanager
def _try_quietly() -> Iterator[None]:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        yield


def _find_measure(trial: BuiltTrial, name: str) -> Measure | None:
    """Finds the search's metric as a function of predictions, if it is one."""
    model, scorer = trial.model, trial.scorer
    if model.progress.hook_scores:
        return None
    if scorer:
        return lambda predicted: scorer(*prepare_for_scorer(predicted, model.signature))
    evaluator = model.evaluator()
    if name == "loss" and not evaluator.measures_loss:
        return None
    return lambda predicted: evaluator.measure(predicted)[name]
