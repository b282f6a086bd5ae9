"""What a new search takes from an earlier one."""

import logging
import math
from collections import Counter
from typing import Any

from cerebro.checks import counted, listed, suggestion
from cerebro.errors import ConfigError
from cerebro.events import EarlierTrial, Settings
from cerebro.scheduling.state import SearchState
from cerebro.space.nearest import nearest_point
from cerebro.space.tree import Space
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder, check_name, search_names

MAX_EARLIER = 200
"""Of more trials it keeps the best half of this number, and an even spread of the others."""

_log = logging.getLogger("cerebro")


class WarmStart:
    """A search's `warm_start`: a result's state, or the name of a search in its store."""

    def __init__(self, given: Any, store: OpenStore, own_name: str | None) -> None:
        self._store, self._state = store, given if isinstance(given, SearchState) else None
        if self._state:
            self.name = self._state.name
            return
        if not isinstance(given, str):
            raise ConfigError(
                "warm_start must be a search's result, or the name of a search in this store; got "
                f"{given!r:.100}."
            )
        check_name(given)
        if given == own_name:
            raise ConfigError(
                f'warm_start names this very search, "{given}". Give the new one another name.'
            )
        self.name = given

    def trials(self, space: Space, settings: Settings) -> tuple[EarlierTrial, ...]:
        """The earlier trials that have a score, best first. It warns of what it cannot use."""
        state = self._state or self._read()
        costs = state.aligned_costs()
        scored = [state.trials[number] for number in sorted(costs, key=costs.__getitem__)]
        metrics = [each.metric.removeprefix("val_") for each in (state.settings, settings)]
        same_metric = metrics[0] == metrics[1] and settings.mode in (None, state.mode)
        same_metric &= state.comparable
        found: dict[frozenset[Any], EarlierTrial] = {}
        changes = Counter[str]()
        for trial in scored:
            point, lost, moved = nearest_point(space, trial.params)
            changes.update(lost)
            cost = state.cost(trial.score) if same_metric and not moved else None
            if point:
                found.setdefault(frozenset(point.items()), EarlierTrial(point, cost))
        notes = [f"{change} ({counted(count, 'trial')})" for change, count in changes.items()]
        if not same_metric:
            notes.append("its scores are of another metric or of unlike rows, so only points count")
        if not found:
            notes.append("it has no trial with a score and a parameter of this space")
        if notes:
            _log.warning('warm_start cannot use all of "%s": %s.', self.name, "; ".join(notes))
        trials, best = list(found.values()), MAX_EARLIER // 2
        return (*trials[:best], *trials[best :: max(1, math.ceil((len(trials) - best) / best))])

    def _read(self) -> SearchState:
        state = SearchState.fold(SearchFolder(self._store, self.name).journal().read())
        if state is None:
            names = search_names(self._store)
            raise ConfigError(
                f'warm_start names "{self.name}", but the store has no such search.'
                f"{suggestion(self.name, names)} It has {listed(names)}."
            )
        return state
