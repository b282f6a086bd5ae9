"""The handle through which a user watches and steers a search while it runs."""

from collections.abc import Mapping
from typing import Any

from cerebro import events
from cerebro.driver.run import explain_failure
from cerebro.errors import SearchFailed
from cerebro.scheduling import steering
from cerebro.scheduling.state import SearchState
from cerebro.space.locating import locate
from cerebro.tracking.display.standings import Standings, headline
from cerebro.tracking.display.steps import StepsTable
from cerebro.tune.background import NEVER_BEGAN, Background
from cerebro.tune.launch import Launch, OpenProvider
from cerebro.tune.result import ModelSelectionResult
from cerebro.tune.trial import Trial, trial_of


class LiveSearch:
    """What `search.start()` returns. Any thread may use it, and so may a `Logger`.

    An action is in the journal when its method returns. One that gives work to a search that has
    ended starts it again.

    >>> live = search.start(df)
    >>> live.stop(3)
    >>> live.clone(0, {"lr": 1e-4})
    >>> result = live.result()
    """

    def __init__(self, launch: Launch, open_provider: OpenProvider, verbose: int) -> None:
        self._background = Background(launch, open_provider, verbose)

    def __repr__(self) -> str:
        status = self.status
        with self._background.look() as state:
            standing = f": {headline(state, status == 'running')}" if state else ""
            lines = StepsTable.of(state, 10, status == "running").as_lines() if state else []
        return "\n  ".join([f"LiveSearch({self.name!r}, {status}{standing})", *lines])

    def _repr_html_(self) -> str | None:
        status = self.status
        with self._background.look() as state:
            if state is None:
                return None
            title = f'Search "{state.name}", {status}: {headline(state, status == "running")}'
            steps = StepsTable.of(state, 50, status == "running")
            return Standings.of(state, 50).as_html(title) + steps.as_html()

    @property
    def name(self) -> str | None:
        """The search's name. One that was given none gets it once its data has been read."""
        return self._background.launch.name

    @property
    def status(self) -> str:
        """One of "queued", "running", "paused", "completed", "stopped" and "failed"."""
        return self._background.status

    @property
    def trials(self) -> list[Trial]:
        """Each `Trial` as it stands now, in the order of creation."""
        with self._background.look() as state:
            stored_search = self._background.launch.stored_search
            if state is None or stored_search is None:
                return []
            return [trial_of(stored_search, state, trial.id) for trial in state.trials]

    def result(self, timeout: float | None = None) -> ModelSelectionResult:
        """Wait for the end, and return or raise what `fit` would.

        Args:
            timeout: Seconds after which to raise `TimeoutError`. The search goes on.
        """
        background = self._background
        if not background.wait(timeout):
            raise TimeoutError(f"The search is still {self.status} after {timeout:g} s.")
        if background.error is not None:
            raise background.error
        stored_search = background.launch.stored_search
        state = SearchState.fold(stored_search.folder.journal().read()) if stored_search else None
        if stored_search is None or state is None:
            raise SearchFailed(NEVER_BEGAN)
        if state.status == "failed":
            raise explain_failure(state)
        return ModelSelectionResult(stored_search, state)

    def pause(self, trial_id: int | None = None) -> None:
        """Let hops under way end, and send no more. A paused search frees its workers."""
        self._background.act(steering.Pause(trial_id))

    def resume(self, trial_id: int | None = None) -> None:
        """Undo `pause`. For the search, also go on after an error that ended its run."""
        self._background.act(steering.Resume(trial_id))

    def stop(self, trial_id: int | None = None) -> None:
        """End a trial, or cancel the search. Each trial keeps its last whole epoch, and can win."""
        self._background.act(steering.Stop(trial_id))

    def extend(self, trial_id: int, epochs: int) -> None:
        """Give a trial this many more epochs than it has had, or than it is now training for."""
        self._background.act(steering.Prolong(trial_id, epochs))

    def add(self, params: Mapping[str, Any], *, epochs: int | None = None) -> int:
        """Start a trial beside the searcher's own, and return its id.

        Args:
            params: They may lie outside the space. Those left out are drawn from it.
            epochs: The search's `num_epochs` by default.
        """
        space = self._background.launch.code.space
        locate(space, params, space.random_point(0, 0))  # a mistake need not wait for the search
        return _get_new_trial(self._background.act(steering.Add(params, epochs)))

    def clone(
        self,
        trial_id: int,
        params: Mapping[str, Any] | None = None,
        weights: bool = True,
        *,
        epochs: int | None = None,
    ) -> int:
        """Start a copy of a trial, and return its id.

        Args:
            trial_id: The trial to copy.
            params: Those that differ from its own.
            weights: Whether to go on from its last whole epoch, or to start anew.
            epochs: How many to train. By default up to `num_epochs`, or as many again if the
                trial has had them all.
        """
        changes = {} if params is None else params
        return _get_new_trial(
            self._background.act(steering.Clone(trial_id, changes, weights, epochs))
        )


def _get_new_trial(journalled: list[events.Event]) -> int:
    """The id of the trial that a user's action created."""
    return next(e.trial for e in journalled if isinstance(e, events.TrialCreated) and e.by_user)
