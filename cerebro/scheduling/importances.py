"""How much each parameter had to do with the trials' scores, by Optuna's PED-ANOVA."""

import math
from collections.abc import Sequence
from typing import Any

from cerebro.errors import ConfigError
from cerebro.scheduling.policies.tpe import quiet_optuna

_LEAST_GOOD_TRIALS = 5
_MOST_LEVELS = 8  # numbers with no more values than this are taken as mere options


def importances(params: Sequence[dict[str, Any]], costs: Sequence[float]) -> dict[str, float]:
    """Each parameter's share, largest first, from each trial's flat parameters and its cost."""
    names = list(dict.fromkeys(name for own in params for name in own))
    if not names or len(set(costs)) < 2:
        raise ConfigError("Importances need trials that differ in their parameters and scores.")
    with quiet_optuna() as optuna:
        study, shapes = optuna.create_study(), {}
        values: list[dict[str, Any]] = [{} for _ in params]
        for name in names:
            own = [each[name] for each in params if name in each]
            numeric = all(type(value) in (int, float) and math.isfinite(value) for value in own)
            levels = sorted(set(own if numeric else map(repr, own)))
            if numeric and len(levels) > _MOST_LEVELS:  # by rank, which suits any scale
                shapes[name] = optuna.distributions.FloatDistribution(0, len(levels) - 1)
            else:
                shapes[name] = optuna.distributions.CategoricalDistribution(range(len(levels)))
            places = {level: place for place, level in enumerate(levels)}
            for trial, each in zip(values, params, strict=True):
                if name in each:
                    trial[name] = places[each[name] if numeric else repr(each[name])]
        for trial, cost in zip(values, costs, strict=True):
            own_shapes = {name: shapes[name] for name in trial}
            study.add_trial(optuna.create_trial(params=trial, distributions=own_shapes, value=cost))
        good = min(0.5, max(0.1, _LEAST_GOOD_TRIALS / len(costs)))
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=good)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator, params=names)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
