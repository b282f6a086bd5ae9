"""Each trial's value of every metric, and the trials that no other beats on several."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from cerebro.checks import listed, suggestion
from cerebro.errors import ConfigError
from cerebro.events import Mode
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.tracking.display.standings import score_name

COSTS = ("parameters", "seconds_per_row")

_DIRECTIONS: dict[Mode, str] = {
    "min": r"\w*(loss|error|crossentropy|divergence|hinge)|r?msl?e|map?e|brier(_score)?|[cw]er|"
    r"perplexity|false_(posi|nega)tives|parameters|seconds_per_row",
    "max": r"\w*(accuracy|precision|recall)|acc|f1(_score)?|au(ro)?c|roc_auc(_score)?|r2(_score)?",
}


def collect_metrics(state: SearchState, trial: TrialRecord) -> dict[str, float]:
    """The numbers that describe the trial's model: those of the epoch that gave its score.

    Its `COSTS` are those of all its folds together, since all of them predict.
    """
    if trial.error is not None or len(trial.epochs) == trial.inherited:
        return {}
    logs = trial.epochs[trial.kept_epochs - 1].logs | (trial.rescored or {})
    numbers = {name: float(each) for name, each in logs.items() if isinstance(each, int | float)}
    costs = [model.costs or {} for model in trial.models]
    numbers |= {
        name: sum(c[name] for c in costs) for name in COSTS if all(name in c for c in costs)
    }
    return numbers if trial.score is None else numbers | {score_name(state): trial.score}


def collect_fold_metrics(state: SearchState, trial: TrialRecord) -> dict[str, list[float]]:
    """Each fold's value of the metrics that `collect_metrics` gives the mean of."""
    if not trial.fold_scores or len(trial.epochs) == trial.inherited:
        return {}
    logs = [fold.epochs[fold.kept_epochs - 1].logs | (fold.rescored or {}) for fold in trial.folds]
    values = {name: [each.get(name) for each in logs] for name in logs[0]}
    numbers: Any = {k: v for k, v in values.items() if all(isinstance(x, int | float) for x in v)}
    return {**numbers, score_name(state): trial.fold_scores}


def find_direction(state: SearchState, name: str) -> Mode | None:
    """Which way a metric is better, if the search or the name makes that certain."""
    bare = re.sub("^(val|train)_", "", name)
    if score_name(state) in (name, f"val_{bare}"):
        return state.mode or "min"
    if re.search("(^|_)neg", bare):  # as in scikit-learn's neg_log_loss
        return None
    patterns = _DIRECTIONS.items()
    return next((m for m, p in patterns if re.fullmatch(rf"(\w+_)?({p})", bare.lower())), None)


def find_directions(state: SearchState, given: Sequence[str]) -> dict[str, Mode]:
    """Gives each metric's full name, and which way is better. "min:" or "max:" before it says."""
    known = {name: None for trial in state.trials for name in collect_metrics(state, trial)}
    found: dict[str, Mode] = {}
    if not given:
        raise ConfigError('Name what to compare, as in pareto("score", "parameters").')
    for each in given:
        stated, name = re.fullmatch(r"(?:(min|max):)?(.*)", str(each), re.DOTALL).groups()  # type: ignore[union-attr]
        name = score_name(state) if name == "score" else name
        name = f"val_{name}" if f"val_{name}" in known else name
        if name not in known:
            raise ConfigError(
                f'No trial has "{name}".{suggestion(name, known)} They have {listed(known)}.'
            )
        known_mode = find_direction(state, name)
        if not (stated or known_mode):
            raise ConfigError(
                f'Cerebro cannot tell whether a higher or a lower "{name}" is better. Write '
                f'"max:{name}" or "min:{name}".'
            )
        found[name] = stated or known_mode  # type: ignore[assignment]
    return found


def find_front(state: SearchState, directions: dict[str, Mode]) -> list[TrialRecord]:
    """Lists the finished trials that no other of their set of rows beats on every metric."""
    signs, front = np.array([1 if mode == "min" else -1 for mode in directions.values()]), []
    for ranking in state.rankings(with_discarded=True).values():
        metrics = [collect_metrics(state, trial) for trial in ranking]
        costs = signs * np.array([[each.get(n, math.nan) for n in directions] for each in metrics])
        for trial, own in zip(ranking, costs, strict=True):
            is_beaten = ((costs <= own).all(axis=1) & (costs < own).any(axis=1)).any()
            front += [] if is_beaten or np.isnan(own).any() else [trial]
    return front
