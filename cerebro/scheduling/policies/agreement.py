"""How well the trials' ranks after one epoch tell of their ranks after a later one."""

from functools import lru_cache

from cerebro.scheduling.row_sets import align_costs
from cerebro.scheduling.state import SearchState


def agreement(state: SearchState, early: int, late: int, panel: int, least: int) -> float | None:
    """Spearman's correlation among the first `panel` trials; None unless `least` had both epochs.

    Later trials are left out: a sampler makes them too alike to show it.
    """
    trials = [trial for trial in state.searched[:panel] if len(trial.epochs) >= late]

    def costs_after(epochs: int) -> list[float]:
        ends = [trial.epochs[epochs - 1] for trial in trials]
        return align_costs([state.cost(end.score) for end in ends], [end.row_set for end in ends])

    pairs = tuple(zip(costs_after(early), costs_after(late), strict=True))
    return _rank_correlation(pairs) if len(pairs) >= least else None


@lru_cache(16)
def _rank_correlation(pairs: tuple[tuple[float, float], ...]) -> float:
    from scipy.stats import spearmanr

    early, late = zip(*pairs, strict=True)
    if len(set(late)) == 1:  # then no early rank was wrong
        return 1.0
    return float(spearmanr(early, late).statistic) if len(set(early)) > 1 else 0.0
