"""Points from Optuna's Tree-structured Parzen Estimator."""

import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from cerebro.events import Point
from cerebro.scheduling.indexes import Index
from cerebro.scheduling.policies.agreement import agreement
from cerebro.scheduling.row_sets import align_costs
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.seeds import derive_seed
from cerebro.space.dimensions import Choice, Range
from cerebro.space.tree import Space

MAX_RESULTS = 200
"""The most results that one draw learns from, since its cost is in proportion to them."""

BEST_RESULTS = 20
"""How many results Optuna takes as good, of `MAX_RESULTS`."""

PANEL = 60
LEAST_AGREEMENT = 0.7

LATEST = 0
"""In place of a number of epochs: all that a trial has had, if it has left its first rung."""


class TPESampler:
    """Shows a new study what is known, then asks it for one trial.

    The journal is thus the sampler's only memory. Optuna sees each range as the unit interval,
    so a dimension keeps the scale and steps that it has under every other searcher.

    Under ASHA, give it the two lowest `rungs`. It goes by the lowest, where all trials have a
    score, only if ranks there agree with the next. Otherwise it would learn to draw quick starters,
    which crowd out better trials. It then goes by the latest scores of those that were promoted.
    """

    def __init__(self, space: Space, rungs: Sequence[int] = ()) -> None:
        self._space, self._rungs = space, rungs

    def __call__(self, state: SearchState) -> Point:
        seed, number = state.sampling_seed, len(state.searched)
        epochs = self._choose_epochs(state)
        if epochs is None:
            return self._space.random_point(seed, number)
        with quiet_optuna() as optuna:
            from cerebro.scheduling.policies.optuna_storage import StorageWithHistory

            history = state.indexes.get(_History, state, self._space, epochs)
            asked = optuna.create_study(
                storage=StorageWithHistory(history.of(_choose_trials(state, epochs))),
                sampler=optuna.samplers.TPESampler(
                    n_startup_trials=0,
                    constant_liar=True,
                    seed=derive_seed(seed, "tpe", number),
                    # A joint model of the few that were promoted would only repeat them.
                    **{"multivariate": False} if epochs == LATEST else dict[str, Any](),
                ),
            ).ask()

            def suggest(path: str, dimension: Choice | Range) -> float:
                if isinstance(dimension, Choice):
                    return int(asked.suggest_categorical(path, history.shapes[path].choices))
                return dimension.at(asked.suggest_float(path, 0.0, 1.0))

            return self._space.point(suggest)

    def _choose_epochs(self, state: SearchState) -> int | None:
        """None while too few trials have a score."""
        enough = min(10, max(3, state.limits.num_models // 4))
        is_warm = sum(trial.cost is not None for trial in state.warm_start) >= enough
        if len(self._rungs) < 2:
            epochs = _find_comparable_epochs(state, enough)
            if epochs is None and is_warm:
                return _find_comparable_epochs(state, 1) or state.limits.num_epochs
            return epochs
        found = agreement(state, self._rungs[0], self._rungs[1], PANEL, enough)
        if found is None:
            return LATEST if is_warm else None
        return self._rungs[0] if found >= LEAST_AGREEMENT else LATEST


class _History(Index):
    """The trials as Optuna's own, with their costs after `epochs`. Each is made when needed."""

    def __init__(self, state: SearchState, space: Space, epochs: int) -> None:
        from optuna import distributions

        self.shapes: dict[str, Any] = {
            path: distributions.CategoricalDistribution(range(len(dimension.options)))
            if isinstance(dimension, Choice)
            else distributions.FloatDistribution(0.0, 1.0)
            for path, dimension in space.dimensions.items()
        }
        self._state = state
        self._dimensions = space.dimensions
        self._epochs = epochs
        self._made: dict[int, Any] = {}

    def update(self, trial: TrialRecord) -> None:
        self._made.pop(trial.id, None)

    def of(self, ids: list[int]) -> list[Any]:
        """The given trials, after those of a `warm_start`."""
        trials = [self._state.trials[number] for number in ids]
        if len(self._state.row_sets) > 1:
            return self._rank_within_row_sets(trials)
        return self._list_earlier() + [
            self._made.get(trial.id) or self._add(trial) for trial in trials
        ]

    def _rank_within_row_sets(self, trials: list[TrialRecord]) -> list[Any]:
        costs = {trial.id: _cost(self._state, self._epochs, trial) for trial in trials}
        known = {number: cost for number, cost in costs.items() if cost is not None}
        row_sets = [_get_row_set(self._epochs, trial) for trial in trials if trial.id in known]
        costs |= zip(known, align_costs(list(known.values()), row_sets), strict=True)
        return [
            self._make_optuna_trial(trial.id + 1, trial.point, costs[trial.id]) for trial in trials
        ]

    def _list_earlier(self) -> list[Any]:
        """The trials of a `warm_start`.

        Their data may have been easier or harder. So their costs move by as much as those of the
        points that have been trained again have moved.
        """
        state, gaps = self._state, []
        for then, now in zip(state.warm_start, state.searched, strict=False):
            cost = _cost(state, self._epochs, now)
            again = now.point.items() >= then.point.items()
            if again and then.cost is not None and cost is not None and cost < math.inf:
                gaps.append(cost - then.cost)
        shift = statistics.median(gaps) if gaps else 0
        return [
            self._make_optuna_trial(-number, trial.point, trial.cost + shift)
            for number, trial in reversed([*enumerate(state.warm_start, 1)])
            if trial.cost is not None
        ]

    def _add(self, trial: TrialRecord) -> Any:
        cost = _cost(self._state, self._epochs, trial)
        self._made[trial.id] = self._make_optuna_trial(trial.id + 1, trial.point, cost)
        return self._made[trial.id]

    def _make_optuna_trial(self, number: int, point: Point, cost: float | None) -> Any:
        """The number 0 is that of the trial that is asked for."""
        from optuna.trial import TrialState, create_trial

        made = create_trial(
            state=TrialState.RUNNING if cost is None else TrialState.COMPLETE,
            value=cost,
            params={
                path: dim.unit_of(at) if isinstance(dim := self._dimensions[path], Range) else at
                for path, at in point.items()
            },
            distributions={path: self.shapes[path] for path in point},
        )
        made.number = number
        return made


def _find_comparable_epochs(state: SearchState, enough: int) -> int | None:
    """The greatest of the trials' targets for which `enough` trials have a finite cost."""
    by_target = state.sorted_by(_target)
    left = len(by_target)
    while left:
        epochs = by_target[left - 1].target
        if state.sorted_by(_cost, epochs).count_below(math.inf) >= enough:
            return epochs
        left = by_target.count_below(epochs)
    return None


def _choose_trials(state: SearchState, epochs: int) -> list[int]:
    """The ids of the trials that a draw goes by, in order.

    Of too many results it takes the best and the latest, as Optuna gives old ones little weight.
    Unfinished trials are among them too, since TPE steers away from those.
    """
    results = state.sorted_by(_id_if_result, epochs)
    best = islice((t for t in state.sorted_by(_cost, epochs) if t.is_in_space), BEST_RESULTS)
    chosen = {trial.id for trial in best}
    for trial in reversed(results):
        if len(chosen) >= MAX_RESULTS:
            break
        chosen.add(trial.id)
    return sorted(chosen.union(t.id for t in state.active.values() if t.is_in_space))


def _target(state: SearchState, trial: TrialRecord) -> int:
    return trial.target


def _cost(state: SearchState, epochs: int, trial: TrialRecord) -> float | None:
    """A trial's cost after `epochs`, if it has one.

    Scores after unequal training are not compared, unless the shorter trial is completed.
    """
    if trial.status == "failed":
        return math.inf
    if epochs == LATEST:
        is_judged = len(trial.epochs) >= min(trial.first_target + 1, state.limits.num_epochs)
        return state.cost(trial.epochs[-1].score) if is_judged else None
    if trial.status == "completed" and len(trial.epochs) <= epochs:
        return state.cost(trial.score)
    return state.cost(trial.epochs[epochs - 1].score) if len(trial.epochs) >= epochs else None


def _get_row_set(epochs: int, trial: TrialRecord) -> str | None:
    """The rows that a trial's cost after `epochs` is over."""
    if epochs == LATEST or len(trial.epochs) <= epochs:
        return trial.row_set
    return trial.epochs[epochs - 1].row_set


def _id_if_result(state: SearchState, epochs: int, trial: TrialRecord) -> int | None:
    return trial.id if _cost(state, epochs, trial) is not None and trial.is_in_space else None


@contextmanager
def quiet_optuna() -> Iterator[Any]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield optuna
    finally:
        optuna.logging.set_verbosity(verbosity)
