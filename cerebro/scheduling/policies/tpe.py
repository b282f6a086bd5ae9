"""Points from Optuna's Tree-structured Parzen Estimator."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cerebro.events import Given, Point
from cerebro.scheduling.state import SearchState
from cerebro.seeds import derive_seed
from cerebro.space.dimensions import Choice, Range
from cerebro.space.tree import Space


class TPESampler:
    """Tells a new study all that is known, then asks it for one trial.

    The journal is thus the sampler's only memory. Optuna sees each range as the unit interval,
    so a dimension keeps the scale and steps that it has under every other searcher.
    """

    def __init__(self, space: Space) -> None:
        self._space = space

    def __call__(self, state: SearchState) -> Point:
        seed, number = state.settings.seed, len(state.searched)
        enough = min(10, max(3, state.limits.num_models // 4))
        costs = _costs(state, enough)
        if not costs:
            return self._space.random_point(seed, number)
        with _quiet_optuna() as optuna:
            study = optuna.create_study(
                sampler=optuna.samplers.TPESampler(
                    n_startup_trials=0, constant_liar=True, seed=derive_seed(seed, "tpe", number)
                )
            )
            shapes = {
                path: optuna.distributions.CategoricalDistribution(range(len(dimension.options)))
                if isinstance(dimension, Choice)
                else optuna.distributions.FloatDistribution(0.0, 1.0)
                for path, dimension in self._space.dimensions.items()
            }
            for trial in state.trials:
                if any(isinstance(value, Given) for value in trial.point.values()):
                    continue
                if trial.id in costs or trial.active:  # TPE steers away from unfinished trials
                    study.enqueue_trial(self._units(trial.point))
                    told = study.ask({path: shapes[path] for path in trial.point})
                    if trial.id in costs:
                        study.tell(told, costs[trial.id])
            asked = study.ask()

            def suggest(path: str, dimension: Choice | Range) -> float:
                if isinstance(dimension, Choice):
                    return int(asked.suggest_categorical(path, shapes[path].choices))
                return dimension.at(asked.suggest_float(path, 0.0, 1.0))

            return self._space.point(suggest)

    def _units(self, point: Point) -> Point:
        dimensions = self._space.dimensions
        return {
            path: dim.unit_of(value) if isinstance(dim := dimensions[path], Range) else value
            for path, value in point.items()
        }


def _costs(state: SearchState, enough: int) -> dict[int, float]:
    """Costs at the greatest number of epochs that `enough` trials have a result for.

    Scores after unequal training are not compared, unless the shorter trial is completed.
    """
    for epochs in sorted({trial.target for trial in state.trials}, reverse=True):
        costs = {}
        for trial in state.trials:
            if trial.status == "failed":
                costs[trial.id] = math.inf
            elif trial.status == "completed" and len(trial.epochs) <= epochs:
                costs[trial.id] = state.cost(trial.score)
            elif len(trial.epochs) >= epochs:
                costs[trial.id] = state.cost(trial.epochs[epochs - 1].score)
        if sum(cost < math.inf for cost in costs.values()) >= enough:
            return costs
    return {}


@contextmanager
def _quiet_optuna() -> Iterator[Any]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield optuna
    finally:
        optuna.logging.set_verbosity(verbosity)
