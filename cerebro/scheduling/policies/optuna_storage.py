"""An Optuna storage that starts with a history, at no cost for each trial in it."""

from collections.abc import Container
from copy import deepcopy as copied

from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState


class StorageWithHistory(InMemoryStorage):
    """Lists `history` ahead of its study's own trials.

    Adding those to the study would check and copy each, which costs far more than the draw.
    """

    def __init__(self, history: list[FrozenTrial]) -> None:
        super().__init__()
        self._history = history

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        earlier = [trial for trial in self._history if states is None or trial.state in states]
        own = super().get_all_trials(study_id, deepcopy, states)
        return (copied(earlier) if deepcopy else earlier) + own
