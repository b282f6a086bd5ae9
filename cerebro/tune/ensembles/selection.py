"""Choosing an ensemble's trials and weights, from their predictions for the validation rows."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.models import arrays
from cerebro.models.card import ModelCard
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.training.evaluation.kept import read_predictions
from cerebro.training.evaluation.predicted import Predicted, joined, mapped, prepare_for_scorer
from cerebro.training.evaluation.samples import average_predictions
from cerebro.training.serving.members import load_members
from cerebro.tune.ensembles.greedy import select
from cerebro.tune.judging.evaluation import list_validation_samplers
from cerebro.tune.stored_search import StoredSearch

MOST_CANDIDATES = 24


def choose_weights(search: StoredSearch, state: SearchState, size: int | None) -> dict[int, float]:
    """Gives each chosen trial's share, by its id, the largest first."""
    winner, *others = state.ranking()
    measure = _find_measure(search, state, winner)
    kind = _describe_kind(_read_card(search, state, winner))
    found = {winner.id: _read_predictions(search, state, winner)}
    for trial in others:
        if len(found) == max(MOST_CANDIDATES, size or 0):
            break
        if _describe_kind(_read_card(search, state, trial)) == kind:
            found[trial.id] = _read_predictions(search, state, trial)
    rows = np.min([[part.rows for part in parts] for parts in found.values()], axis=0)
    pool = {
        number: joined([part.take(np.arange(n)) for part, n in zip(parts, rows, strict=True)])
        for number, parts in found.items()
    }
    pool = {n: each for n, each in pool.items() if _have_same_labels(each, pool[winner.id])}
    ids, predictions = list(pool), list(pool.values())

    def cost(taken: Counter[int], rows: Array) -> float:
        mean = average_predictions([predictions[n] for n in taken], list(taken.values()))
        with warnings.catch_warnings(action="ignore"):
            return measure(replace(mean, logits=None).take(rows))

    taken = select(cost, len(ids), _number_units(state, int(rows.sum())), size)
    return {ids[number]: count / taken.total() for number, count in taken.most_common()}


def _find_measure(
    search: StoredSearch, state: SearchState, winner: TrialRecord
) -> Callable[[Predicted], float]:
    """Finds the cost to lower: the search's metric, or for a classifier its loss.

    A count of right answers moves in steps, so choosing by it would fit a few rows.
    """
    artifact = search.artifact(state, winner)
    signature, name = artifact.card.signature, state.settings.metric.removeprefix("val_")
    scorer = search.require_scorer("ensemble") if state.settings.has_scorer else None
    if artifact.card.stateful or (scorer and scorer.predict) or not signature.outputs:
        raise ConfigError(
            "An ensemble averages outputs row by row. A stateful model has none such, nor has one "
            "that is judged by what a Scorer's predict makes, or that only its own step can call."
        )
    if scorer:

        def score(predicted: Predicted) -> float:
            try:
                return state.cost(scorer(*prepare_for_scorer(predicted, signature)))
            except ValueError:  # as for half of the rows that have only one class
                return math.inf

        return score
    first = replace(artifact, members=artifact.members[:1])
    evaluator = load_members(first)[0].make_evaluator()
    classifies = all(output.classifies for output in signature.outputs)
    if evaluator.measures_loss and (classifies or name == "loss" or winner.logged_score):
        return lambda predicted: _or_inf(evaluator.measure(predicted)["loss"])
    if name == "loss" or winner.logged_score:
        raise ConfigError(
            f'"{name}" comes from a callback or from the model\'s own step, so it cannot be '
            "measured for a mean of outputs. Give the search a Scorer."
        )
    return lambda predicted: state.cost(evaluator.measure(predicted)[name])


def _or_inf(loss: float) -> float:
    return loss if math.isfinite(loss) else math.inf


def _read_card(search: StoredSearch, state: SearchState, trial: TrialRecord) -> ModelCard:
    return search.open_models(state, trial)[0].card()


def _describe_kind(card: ModelCard) -> Hashable:
    """Makes a key that is equal for models that take the same columns, and whose outputs add up."""
    signature = card.signature
    outputs = tuple(replace(output, name="") for output in signature.outputs)
    columns = frozenset((c.name, c.dtype, c.time) for c in signature.features)
    padding = frozenset((w.columns, w.shape, w.stretches) for w in signature.wires if w.padded_to)
    return card.framework, bool(card.stateful), outputs, columns, padding


def _read_predictions(
    search: StoredSearch, state: SearchState, trial: TrialRecord
) -> list[Predicted]:
    """Reads each model's kept predictions. A trial that has none predicts its rows again."""
    kept = [read_predictions(search.folder, model) for model in trial.models]
    if all(each and each.predicted.outputs is not None for each in kept):
        return [each.predicted for each in kept if each]
    samplers = list_validation_samplers(search, state, search.artifact(state, trial))
    return [sampler.predict(keeps_outputs=True).predicted for sampler in samplers]


def _have_same_labels(one: Predicted, other: Predicted) -> bool:
    """They differ if a function scales the labels otherwise, or puts the rows in another order."""
    return arrays.same(_list_leaves(one.labels), _list_leaves(other.labels))


def _list_leaves(nest: object) -> Sequence[Array]:
    leaves: list[Array] = []
    mapped(lambda leaf: leaves.append(np.nan_to_num(leaf)), nest)
    return leaves


def _number_units(state: SearchState, rows: int) -> Array:
    """Rows that keep the table's order are halved in long runs, since neighbours may be alike."""
    return np.arange(rows) * 4 // rows if state.settings.keeps_order else np.arange(rows)
