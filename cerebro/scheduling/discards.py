"""Choosing the trials that lose their files under `keep_models`."""

from collections import Counter

from cerebro.events import ModelsDiscarded
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord


def plan_discards(state: SearchState, keep: int | None) -> ModelsDiscarded | None:
    """Spares the best `keep` stored trials on each set of rows, and any that has yet to end."""
    if keep is None or not state.settings.held_out:
        return None
    places, beaten = Counter[str | None](), []
    for trial in state.sorted_by(_cost_if_stored):
        places[trial.row_set] += 1
        if places[trial.row_set] > keep:
            beaten.append(trial.id)
    return ModelsDiscarded(tuple(beaten), by_user=True) if beaten else None


def _cost_if_stored(state: SearchState, trial: TrialRecord) -> float | None:
    return state.cost(trial.score) if trial.is_stored else None
