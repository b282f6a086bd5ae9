"""Points from a model of the results so far: scikit-learn's extremely randomized trees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from scipy.stats import rankdata
from sklearn import config_context
from sklearn.tree import ExtraTreeRegressor

from cerebro.events import EarlierTrial, Point
from cerebro.scheduling.policies.encoding import Encoding, Matrix
from cerebro.scheduling.policies.repeats import Tried
from cerebro.scheduling.row_sets import align_costs
from cerebro.scheduling.state import Result, SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.seeds import derive_seed
from cerebro.space.tree import Space

LEAST_TRIALS = 8
MAX_TRIALS = 300
"""Of more it learns from the best third of this number, and the latest."""

TREES = 24
CANDIDATES = 400  # anywhere, and as many again near the best trials
LEADERS = 5
STEP = 0.3  # from a leader, as a share of a dimension

EXPLORING, REFINING = (3.0, 6.0), (0.5, 1.5)
"""Standard deviations in a candidate's favour, which draws take in turn.

Refining early would fill the higher rungs with near copies of a trial that is soon beaten.
"""

MOST_EXPLORED = 90
"""The sampler explores for two thirds of the trials, or for this many."""


@dataclass(frozen=True)
class Evidence:
    """What a draw goes by: the search as it stood after the draw before.

    So its model can be fitted before it is due, and a resumed search finds the same one.
    """

    seed: int
    optimism: float
    trials: Sequence[TrialRecord]
    results: Sequence[Result]
    earlier: Sequence[EarlierTrial]

    @classmethod
    def of(cls, state: SearchState) -> "Evidence":
        number = len(state.searched)
        explores = number < min(MOST_EXPLORED, 2 * state.planned_trials / 3)
        return cls(
            derive_seed(state.sampling_seed, "model", number),
            (EXPLORING if explores else REFINING)[number % 2],
            state.trials[: state.searched[-1].id + 1 if number else 0],
            state.results[: state.results_at_last_draw],
            [trial for trial in state.warm_start if trial.cost is not None],
        )


class ModelSampler:
    """Draws the untried candidate whose rank the trees predict best, allowing for their doubt."""

    def __init__(self, space: Space) -> None:
        self._space, self._encoding = space, Encoding(space)
        self._next: tuple[object, Callable[[], Matrix]] | None = None

    def __call__(self, state: SearchState) -> Point:
        tried = state.indexes.get(Tried)
        for row in self.groundwork(state)():
            if (point := self._encoding.point(row)) not in tried:
                return point
        return self._space.random_point(state.sampling_seed, len(state.searched))

    def groundwork(self, state: SearchState) -> Callable[[], Matrix]:
        """What ranks the next draw's candidates, once. It reads nothing that can change."""
        due = state, state.runs, len(state.searched)
        if self._next is None or self._next[0] != due:
            self._next = due, cache(partial(rank_candidates, self._encoding, Evidence.of(state)))
        return self._next[1]


def rank_candidates(encoding: Encoding, evidence: Evidence) -> Matrix:
    """Rows of units, best first. There are none until enough trials have a score."""
    standings = _rank_trials(evidence)
    if len(standings) + len(evidence.earlier) < LEAST_TRIALS:
        return np.empty(0)
    rng, ids = np.random.default_rng(evidence.seed), _choose_trials(standings)
    points = [evidence.trials[number].point for number in ids]
    units = encoding.units([*points, *(trial.point for trial in evidence.earlier)])
    ranks = np.r_[
        _rank([standings[n] for n in ids]), _rank([trial.cost for trial in evidence.earlier])
    ]
    # An earlier search's data may have differed, so the trees can tell its trials apart.
    known = np.c_[encoding.features(units), np.arange(len(units)) >= len(ids)]

    def features(rows: Matrix) -> Matrix:
        return np.column_stack([encoding.features(rows), np.zeros(len(rows))])

    candidates = _draw_candidates(units[np.argsort(ranks, kind="stable")[:LEADERS]], rng)
    unscored = [t.point for t in evidence.trials if t.id not in standings and not t.added]
    if unscored:  # they count as scoring what is predicted, which takes away the doubt near them
        running = features(encoding.units(unscored[-MAX_TRIALS:]))
        believed = predictions(known, ranks, running, TREES // 4, rng).mean(axis=0)
        known, ranks = np.r_[known, running], np.r_[ranks, believed]
    found = predictions(known, ranks, features(encoding.masked(candidates)), TREES, rng)
    hopes = found.mean(axis=0) - evidence.optimism * found.std(axis=0)
    return candidates[np.argsort(hopes, kind="stable")]


def predictions(
    known: Matrix, ranks: Matrix, asked: Matrix, trees: int, rng: np.random.Generator
) -> Matrix:
    """Each tree's. scikit-learn's own forest takes several times as long, to set its trees up."""
    known, asked = (np.ascontiguousarray(rows, "float32") for rows in (known, asked))
    random_state, found = np.random.RandomState(rng.integers(2**31)), []
    with config_context(skip_parameter_validation=True):
        for _ in range(trees):
            tree = ExtraTreeRegressor(random_state=random_state)
            found.append(tree.fit(known, ranks, check_input=False).predict(asked, False))
    return np.array(found)


def _rank_trials(evidence: Evidence) -> dict[int, float]:
    """By id, the mean rank of a trial's epochs among all epochs. A trial that failed ranks last.

    An epoch weighs as the cube of its number, since early scores say least. A trial that a user
    added counts only if it lies in the space and trained from the start.
    """
    if not evidence.results:
        return {}
    numbers, lengths, own_costs, row_sets = zip(*evidence.results, strict=True)
    trials, epochs, costs = np.array([numbers, lengths, align_costs(own_costs, row_sets)])
    trials, weights = trials.astype(int), np.maximum(epochs, 1) ** 3
    ids = np.unique(trials)
    means = np.bincount(trials, weights * _rank(costs))[ids] / np.bincount(trials, weights)[ids]
    means[np.isin(ids, trials[epochs == 0])] = 1
    pairs = zip(ids.tolist(), means.tolist(), strict=True)
    return {
        n: mean for n, mean in pairs if n < len(evidence.trials) and _counts(evidence.trials[n])
    }


def _counts(trial: TrialRecord) -> bool:
    return not trial.added or (trial.origin is None and trial.is_in_space)


def _choose_trials(standings: dict[int, float]) -> list[int]:
    best = set(sorted(standings, key=standings.__getitem__)[: MAX_TRIALS // 3])
    others = [number for number in standings if number not in best]
    return sorted(best.union(others[len(best) - MAX_TRIALS :]))


def _rank(costs: Sequence[float | None] | Matrix) -> Matrix:
    """From 0, the best, to 1. Ranks suit any metric, and an outlier does not sway them."""
    ranks: Matrix = (rankdata(costs) - 0.5) / max(len(costs), 1)
    return ranks


def _draw_candidates(leaders: Matrix, rng: np.random.Generator) -> Matrix:
    near = rng.choice(leaders, CANDIDATES)
    steps = rng.normal(0, STEP, near.shape) * (rng.random(near.shape) < 0.5)
    near = np.where(np.isnan(near), rng.random(near.shape), np.clip(near + steps, 0, 1))
    return np.concatenate([rng.random(near.shape), near])
