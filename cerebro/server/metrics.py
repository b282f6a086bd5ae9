"""Each trial's value of every metric, and the parameters' importances for any of them."""

import math
from typing import Any

from cerebro.errors import ConfigError
from cerebro.events import Mode
from cerebro.scheduling.row_sets import align_costs
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.tracking.display.standings import score_name, varying


def collect_metrics(state: SearchState, trial: TrialRecord) -> dict[str, float]:
    """The numbers that describe the trial's model: those of the epoch that gave its score."""
    if trial.error is not None or len(trial.epochs) == trial.inherited:
        return {}
    logs = trial.epochs[trial.kept_epochs - 1].logs | (trial.rescored or {})
    numbers = {name: float(each) for name, each in logs.items() if isinstance(each, int | float)}
    return numbers if trial.score is None else numbers | {score_name(state): trial.score}


def params_and_costs(
    state: SearchState, metric: str | None, mode: Mode | None
) -> tuple[list[dict[str, Any]], list[float]]:
    """What `importances` takes, of the trials that have the metric; by default the search's."""
    if metric is None or metric == score_name(state):
        metric, mode = score_name(state), mode or state.mode
    elif mode is None:
        raise ConfigError(f'"mode" must be "min" or "max", to say which way "{metric}" is better.')
    values = {
        trial.id: collect_metrics(state, trial).get(metric, math.nan) for trial in state.trials
    }
    trials = [trial for trial in state.trials if math.isfinite(values[trial.id])]
    costs = [-values[t.id] if mode == "max" else values[t.id] for t in trials]
    return varying(trials), align_costs(costs, [trial.row_set for trial in trials])
