"""What a search says of its winner: whether it means anything, and whether it really won."""

import logging
import math

import numpy as np

from cerebro.scheduling.state import SearchState
from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking.display.standings import score_name
from cerebro.training.evaluation.bootstrap import find_jackknife_margin
from cerebro.training.evaluation.kept import read_predictions
from cerebro.tune.judging.units import Dependence

_NEGLIGIBLE_GAIN = 0.01  # of a loss or an error, which a model that learns only a bias may have

_log = logging.getLogger("cerebro")


def warn_if_meaningless(state: SearchState) -> None:
    ranking, name = state.ranking(with_discarded=True), score_name(state)
    score = ranking[0].score if ranking else None
    if score is None:
        return
    if ranking[0].is_discarded:
        _log.warning(
            "Trial %d now has the best score, but keep_models has taken its model, so it cannot "
            "win. result.replay(%d) trains it again.",
            *(ranking[0].id, ranking[0].id),
        )
    if len(ranking) > 1 and math.isclose(score, ranking[-1].score or 0, rel_tol=1e-6):
        _log.warning(
            "All %d trials tie, at %s %#.4g, so trial %d wins only by coming first. Use more "
            "validation rows, or a metric that tells them apart, such as the loss.",
            *(len(ranking), name, score, ranking[0].id),
        )
    baseline = state.cost(ranking[0].baseline)
    slack = abs(score) * (_NEGLIGIBLE_GAIN if state.mode == "min" else 1e-6)
    if baseline <= state.cost(score) + slack:
        _log.warning(
            "The winner is no better than a constant: its %s is %#.4g, and predicting the same for "
            "every row gives %#.4g. Check the columns and the metric, or train longer.",
            *(name, score, ranking[0].baseline),
        )


def describe_runner_up(state: SearchState, folder: SearchFolder) -> str | None:
    """Says whether the winner's lead is more than chance, if their kept predictions tell."""
    best = state.ranking()[:2]
    if len(best) < 2 or state.status != "completed" or Dependence.of(state):
        return None
    gaps, kept_rows = [], 0
    for models in zip(*(trial.models for trial in best), strict=True):
        one, other = (read_predictions(folder, model) for model in models)
        if not (one and other and one.scores and other.scores):
            return None
        if one.predicted.rows != other.predicted.rows:
            return None
        gaps.append(np.subtract(one.scores, other.scores))
        kept_rows += one.predicted.rows
    rows, gap = (
        best[0].last_epoch.val_rows or kept_rows,
        (best[0].score or 0) - (best[1].score or 0),
    )
    kept_gap, kept_margin = np.mean(gaps, axis=0)[0], find_jackknife_margin(np.array(gaps)[:, 1:])
    share = min(1, kept_rows / rows)
    margin, slack = kept_margin * math.sqrt(share), kept_margin * (0.2 + 2 * math.sqrt(1 - share))
    if math.isnan(margin) or not math.isclose(kept_gap, gap, rel_tol=0.01, abs_tol=slack + 1e-6):
        return None  # as for a loss that depends on its batch, which is then not the one measured
    verdict = "is behind" if abs(gap) > margin else "cannot be told from"
    return (
        f"The runner-up, trial {best[1].id}, {verdict} the winner: on {rows:,} validation rows, "
        f"the winner's {score_name(state)} less its own is {gap:+.3g}, with a 95% interval of "
        f"{gap - margin:+.3g} to {gap + margin:+.3g}."
    )
