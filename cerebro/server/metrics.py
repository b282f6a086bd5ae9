"""What tells the parameters' importances for any metric."""

import math
from typing import Any

from cerebro.errors import ConfigError
from cerebro.events import Mode
from cerebro.scheduling.row_sets import align_costs
from cerebro.scheduling.state import SearchState
from cerebro.tracking.display.standings import score_name, varying
from cerebro.tracking.metrics import collect_metrics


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
