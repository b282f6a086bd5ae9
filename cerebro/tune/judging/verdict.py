"""What a search says of its winner: whether it means anything, and whether it really won."""

import logging
import math
import time
from collections import defaultdict
from dataclasses import replace
from itertools import product

from cerebro.driver.worker_group import WorkerGroup
from cerebro.events import Hop, ModelKey
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.tracking.display.standings import score_name
from cerebro.training.evaluation.bootstrap import Interval
from cerebro.training.evaluation.predicted import Predicted
from cerebro.tune.judging.units import Dependence
from cerebro.worker.messages import Contrast, Predict

MAX_COMPARED_ROWS = 1_000_000

_NEGLIGIBLE_GAIN = 0.01  # of a loss or an error, which a model that learns only a bias may have
_LEAST_PATIENCE_S = 20

_log = logging.getLogger("cerebro")


def warn_if_meaningless(state: SearchState) -> None:
    ranking, name = state.ranking(), score_name(state)
    if not ranking or (score := ranking[0].score) is None:
        return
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


def on_runner_up(state: SearchState, workers: WorkerGroup) -> str | None:
    """A sentence on whether the winner's lead is more than chance; None if that is not known.

    The workers find out, since they have the rows, and the driver loads no framework.
    """
    best = state.ranking()[:2]
    if len(best) < 2 or state.status != "completed" or not workers.idle:
        return None
    if Dependence.of(state):  # the workers' interval takes the rows as independent
        return None
    rows = best[0].last_epoch.val_rows or 0
    if rows > MAX_COMPARED_ROWS or any(trial.logged_score for trial in best):
        return None
    found = _contrast(state, best, workers)
    if found is None or math.isnan(found.low):
        return None
    gap, noise = (best[0].score or 0) - (best[1].score or 0), (found.high - found.low) / 10
    if not math.isclose(found.value, gap, rel_tol=0.01, abs_tol=max(noise, 1e-6)):
        return None  # as for a loss that depends on its batch, which is then not the one measured
    is_clear = not found.low <= 0 <= found.high
    return (
        f"The runner-up, trial {best[1].id}, {'is behind' if is_clear else 'cannot be told from'} "
        f"the winner: on {rows:,} validation rows, the winner's {score_name(state)} less its own "
        f"is {gap:+.3g}, with a 95% interval of {found.low:+.3g} to {found.high:+.3g}."
    )


def _contrast(state: SearchState, best: list[TrialRecord], workers: WorkerGroup) -> Interval | None:
    until, idle = time.monotonic() + max(_LEAST_PATIENCE_S, state.elapsed / 20), workers.idle
    models = [
        Hop("", trial.id, "rescore", 0, 0, trial.point, each.checkpoint, fold=each.fold)
        for pair in zip(*(trial.models for trial in best), strict=True)
        for trial, each in zip(best, pair, strict=True)
    ]
    hops = defaultdict[int, list[Hop]](list)
    for model, partition in product(models, range(len(state.layout.val.partitions))):
        hops[idle[partition % len(idle)]].append(replace(model, partition=partition))
    answers = workers.ask({worker: Predict(own) for worker, own in hops.items()}, until)
    if answers is None:
        return None
    parts = defaultdict[ModelKey, list[Predicted]](list)
    for worker, own in hops.items():
        for hop, predicted in zip(own, answers[worker], strict=True):
            parts[hop.key] += predicted
    answers = workers.ask({idle[0]: Contrast([(hop, parts[hop.key]) for hop in models])}, until)
    return answers[idle[0]] if answers else None
