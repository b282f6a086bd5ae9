"""An ensemble as users see it."""

from typing import Any

from cerebro.errors import ConfigError
from cerebro.models.artifact import Member, ModelArtifact
from cerebro.models.stored_model import StoredModel
from cerebro.scheduling.state import SearchState
from cerebro.tune.judging.evaluation import evaluate
from cerebro.tune.stored_search import StoredSearch
from cerebro.tune.trained import TrainedModel


class Ensemble(TrainedModel):
    """The weighted mean of some trials' outputs. It has a `TrainedModel`'s methods.

    It has no score, since the validation rows chose it. `evaluate` it on other rows.

    Attributes:
        weights: Each trial's share, by its id. They add up to 1.
    """

    def __init__(self, search: StoredSearch, state: SearchState, weights: dict[int, float]) -> None:
        self.weights, self._search, self._state = dict(weights), search, state
        self._shares = [
            (state.trials[n].finished or state.trials[n], w) for n, w in weights.items()
        ]
        store, val_folder = search.folder.store, state.layout.val.folder
        super().__init__({}, {}, self._join_members, self._open_lone_folder, store, val_folder)

    def __repr__(self) -> str:
        shares = ", ".join(f"{number}: {weight:.2f}" for number, weight in self.weights.items())
        return f"Ensemble({{{shares}}})"

    def evaluate(self, data: Any) -> Any:
        """A DataFrame with the columns metric, value, low and high: a 95% bootstrap interval.

        Args:
            data: A table with labels, as for `fit`, that the search has not seen.
        """
        import pandas as pd

        records = evaluate(self._search, self._state, [self._artifact], data)
        return pd.DataFrame(records).drop(columns="trial")

    def _join_members(self) -> ModelArtifact:
        members, weights = list[Member](), list[float]()
        for trial, weight in self._shares:
            own = self._search.artifact(self._state, trial).members
            members += own
            weights += [weight / len(own)] * len(own)
        return ModelArtifact(tuple(members), tuple(weights))

    def _open_lone_folder(self) -> list[StoredModel]:
        if len(self._shares) > 1:
            raise ConfigError("from_pretrained loads one model, and an ensemble has several.")
        return self._search.open_models(self._state, self._shares[0][0])
