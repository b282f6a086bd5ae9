"""Points from a model of the results so far: scikit-learn's extremely randomized trees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from cerebro.events import EarlierTrial, Point
from cerebro.scheduling.policies.encoding import Encoding, Matrix
from cerebro.scheduling.policies.repeats import Tried
from cerebro.scheduling.row_sets import align_costs
from cerebro.scheduling.state import Result, SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.seeds import derive_seed
from cerebro.space.tree import Space

RANDOM_DRAWS = 8, 24
"""A third of the trials are drawn at random, but at least and at most so many."""

MAX_TRIALS = 300
"""Of more it learns from the best third of this number, and the latest."""

TREES = 12
CANDIDATES = 200  # anywhere, and as many again near the best trials
LEADERS = 5
STEP = 0.3  # from a leader, as a share of a dimension
OPTIMISM = 2  # standard deviations in a candidate's favour

SHORTLIST = 10
"""Of so many most promising candidates, it draws the one that is farthest from all trials.

The most promising itself is often a near copy of a trial, and would show nothing new.
"""


def count_random_draws(trials: int) -> int:
    least, most = RANDOM_DRAWS
    return min(max(trials // 3, least), most)


@dataclass(frozen=True)
class Evidence:
    """What a draw goes by: the search as it stood after the draw before.

    So its model can be fitted before it is due, and a resumed search finds the same one.
    """

    seed: int
    enough: int  # trials with a score, for a model of them
    trials: Sequence[TrialRecord]
    results: Sequence[Result]
    earlier: Sequence[EarlierTrial]

    @classmethod
    def of(cls, state: SearchState) -> "Evidence":
        number = len(state.searched)
        return cls(
            derive_seed(state.sampling_seed, "model", number),
            count_random_draws(state.planned_trials),
            state.trials[: state.searched[-1].id + 1 if number else 0],
            state.results[: state.results_at_last_draw],
            [trial for trial in state.warm_start if trial.cost is not None],
        )


class ModelSampler:
    """Draws an untried candidate whose rank the trees predict to be good, or are in doubt of."""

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
    if len(standings) + len(evidence.earlier) < evidence.enough:
        return np.empty(0)
    rng, ids = np.random.default_rng(evidence.seed), _choose_trials(standings)
    points = [evidence.trials[number].point for number in ids]
    units = encoding.units([*points, *(trial.point for trial in evidence.earlier)])
    ranks = np.r_[
        _rank([standings[n] for n in ids]), _rank([trial.cost for trial in evidence.earlier])
    ]
    # An earlier search's data may have differed, so the trees can tell its trials apart.
    known = np.c_[encoding.features(units), np.arange(len(units)) >= len(ids)]
    candidates = _draw_candidates(units[np.argsort(ranks, kind="stable")[:LEADERS]], rng)
    features = encoding.features(encoding.masked(candidates))
    found = predictions(known, ranks, np.c_[features, np.zeros(len(features))], TREES, rng)
    optimism = OPTIMISM if len(ids) >= evidence.enough else 0  # first follow up a warm start
    order = np.argsort(found.mean(axis=0) - optimism * found.std(axis=0), kind="stable")
    unscored = [t.point for t in evidence.trials if t.id not in standings and not t.added]
    taken = encoding.features(np.r_[units[: len(ids)], encoding.units(unscored[-MAX_TRIALS:])])
    gaps = ((features[order[:SHORTLIST], None] - taken) ** 2).sum(axis=2).min(axis=1, initial=1e9)
    order[:SHORTLIST] = order[np.argsort(-gaps, kind="stable")]
    return candidates[order]


def predictions(
    known: Matrix, ranks: Matrix, asked: Matrix, trees: int, rng: np.random.Generator
) -> Matrix:
    """Each tree's. scikit-learn's own forest takes several times as long, to set its trees up."""
    from sklearn import config_context  # which takes a second, and a small search never needs
    from sklearn.tree import ExtraTreeRegressor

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
    values = np.array(costs, "float64")
    ends = (np.searchsorted(np.sort(values), values, side) for side in ("left", "right"))
    ranks: Matrix = np.add(*ends) / 2 / max(len(values), 1)
    return ranks


def _draw_candidates(leaders: Matrix, rng: np.random.Generator) -> Matrix:
    near = rng.choice(leaders, CANDIDATES)
    steps = rng.normal(0, STEP, near.shape) * (rng.random(near.shape) < 0.5)
    near = np.where(np.isnan(near), rng.random(near.shape), np.clip(near + steps, 0, 1))
    return np.concatenate([rng.random(near.shape), near])
