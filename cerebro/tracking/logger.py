"""Users' own listeners."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from cerebro import events
from cerebro.scheduling.state import SearchState
from cerebro.tracking.listener import ends_epoch, ends_trial

_log = logging.getLogger("cerebro")


class Logger:
    """Hears of a search on the driver. Override any of the methods.

    They run in the driver's loop, so keep them quick. An error in one is logged, and the search
    goes on. `trial` is a `cerebro.tune.trial.Trial`, and `result` a `ModelSelectionResult`.

    >>> class PrintLosses(Logger):
    ...     def on_epoch_end(self, trial, epoch, logs):
    ...         print(trial.id, epoch, logs["val_loss"])
    >>> GridSearch(backend, store, build, space, 5, loggers=[PrintLosses()])
    """

    def on_search_begin(self, name: str) -> None:
        """The search starts or resumes."""

    def on_trial_begin(self, trial: Any) -> None:
        """Comes before anything else that this run of the search says of the trial."""

    def on_epoch_end(self, trial: Any, epoch: int, logs: dict[str, Any]) -> None:
        """`epoch` counts from 0, and `logs` has the names that `trial.history` has."""

    def on_trial_end(self, trial: Any) -> None:
        """The trial completed, was stopped or failed."""

    def on_search_end(self, result: Any) -> None:
        """`fit` is about to return this result."""


class Loggers:
    """Turns the journal's events into calls of each logger."""

    def __init__(self, loggers: Sequence[Logger], view: Callable[[SearchState, int], Any]) -> None:
        self._loggers = loggers
        self._view = view
        self._begun: set[int] = set()
        self._reported: set[tuple[int, str]] = set()

    def hear(self, event: events.Event, state: SearchState) -> None:
        if isinstance(event, events.RunStarted):
            self.call("on_search_begin", state.name)
        if not self._loggers or not isinstance(event, events.TrialEvent):
            return
        ended = ends_trial(event, state)
        if event.trial not in self._begun and (ended or isinstance(event, events.HopFinished)):
            self._begun.add(event.trial)
            self.call("on_trial_begin", self._view(state, event.trial))
        if ends_epoch(event, state):
            trial, epochs = self._view(state, event.trial), state.trials[event.trial].epochs
            self.call("on_epoch_end", trial, len(epochs) - 1, dict(epochs[-1].logs))
        if ended:
            self.call("on_trial_end", self._view(state, event.trial))

    def call(self, hook: str, *args: Any) -> None:
        """Call one method of every logger. Only a method's first error is logged."""
        for logger in self._loggers:
            try:
                getattr(logger, hook)(*args)
            except Exception:
                if (id(logger), hook) not in self._reported:
                    self._reported.add((id(logger), hook))
                    _log.exception("%s.%s failed; the search goes on.", type(logger).__name__, hook)
