"""Running an exporter in a thread, so that a slow or absent tracker does not delay the search."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from cerebro import events
from cerebro.credentials import hide_credentials
from cerebro.errors import Damaged, StoreError
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.status import search_status
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.formats import dump_header, load_header
from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking.exporter import Exporter, Refused
from cerebro.tracking.listener import ends_epoch, ends_trial
from cerebro.tracking.outlook import find_latest_point

PATIENCE_S = 10.0

_log = logging.getLogger("cerebro")


class ExportThread:
    """A listener that passes each changed trial to an `Exporter`, in a thread.

    An update that waits is replaced by a newer one of the same trial, so none pile up.
    """

    def __init__(self, exporter: Exporter, folder: SearchFolder) -> None:
        self._exporter = exporter
        self._folder = folder
        self._receipt_file = f"mirrors/{exporter.key}"
        self._state: SearchState | None = None
        self._pending: dict[int | None, Callable[[], None]] = {}  # by trial; None for the ending
        self._change = threading.Condition()
        self._progressed_at = self._ended_at = 0.0
        self._closing = self._stopped = self._complained = self._refused = False

    def hear(self, event: events.Event, state: SearchState) -> None:
        if isinstance(event, events.RunStarted):
            self._start(state)
        elif isinstance(event, events.TrialEvent):
            begins = isinstance(event, events.HopFinished) and event.kind == "begin"
            moves = isinstance(event, events.TrialExtended | events.TrialRewound)
            trial = state.trials[event.trial]
            plots = find_latest_point(trial) == event.at
            if begins or moves or plots or ends_epoch(event, state) or ends_trial(event, state):
                self._update(trial)

    def catch_up(self, state: SearchState) -> None:
        """Export a search that had ended before this run, unless a receipt shows it complete."""
        if self._state is None:
            receipt = {}
            with suppress(Damaged):  # without it, the record is only checked again
                receipt = load_header(self._receipt_file, self._folder.read(self._receipt_file))
            if receipt.get("of") == _stamp(state):
                self._exporter.recall(receipt)
            else:
                self._start(state)

    def end(self) -> None:
        """Queue the exporter's `close`, and start the time that `flush` allows."""
        state = self._state
        if state is not None:
            status = search_status(state, is_driven=lambda: False)
            self._post(None, partial(self._exporter.close, status, state.best))
            self._progressed_at = self._ended_at = time.monotonic()

    def flush(self) -> None:
        """Wait while the exporter makes progress, up to its timeout, and stop the thread.

        If the search has ended and all was exported, it stores a receipt that says so.
        """
        if self._state is None:
            return
        deadline = self._ended_at + self._exporter.flush_timeout_s
        with self._change:
            try:
                while self._pending and (now := time.monotonic()) < deadline:
                    if now > self._progressed_at + PATIENCE_S and not self._closing:
                        break
                    self._change.wait(0.1)
            finally:
                self._stopped = True
                self._change.notify_all()
        if self._pending:
            _log.warning(
                '%s lacks the end of "%s". Run the search again under that name to send it.',
                *(self._exporter.title, self._state.name),
            )
        elif self._state.ended and not self._refused:
            receipt = {"of": _stamp(self._state), **self._exporter.receipt()}
            with suppress(StoreError):
                self._folder.write(self._receipt_file, dump_header(receipt))

    def _start(self, state: SearchState) -> None:
        self._state = state
        for trial in state.trials:
            self._update(trial)
        threading.Thread(
            target=self._work, args=(state,), name="cerebro-export", daemon=True
        ).start()

    def _update(self, trial: TrialRecord) -> None:
        if trial.stage != "begin" or not trial.origin:  # a child's parameters may still change
            self._post(trial.id, partial(self._exporter.update, trial.snapshot()))

    def _post(self, key: int | None, call: Callable[[], None]) -> None:
        with self._change:
            self._pending[key] = call
            self._change.notify_all()

    def _work(self, state: SearchState) -> None:
        opened = False
        while True:
            with self._change:
                self._change.wait_for(lambda: self._pending or self._stopped)
                if self._stopped:
                    return
                key = next((key for key in self._pending if key is not None), None)
                call = self._pending[key]
            try:
                if not opened:
                    self._exporter.open(state)
                opened, self._closing = True, key is None
                call()
            except Exception as error:
                self._complain(error)
                if not (opened and isinstance(error, Refused)):
                    opened = self._closing = False
                    time.sleep(1)
                    continue
                self._refused = True  # so that a later run tries again
            with self._change:
                newest = self._pending.pop(key)
                if newest is not call:
                    self._pending[key] = (
                        newest  # at the back, so that a quick trial starves no other
                    )
                self._progressed_at = time.monotonic()
                self._change.notify_all()

    def _complain(self, error: Exception) -> None:
        if not self._complained or isinstance(error, Refused):
            self._complained = True
            cause = hide_credentials(str(error))[:500]  # one that is cut would not be recognised
            _log.warning("%s failed, and the search goes on: %s", self._exporter.title, cause)


def _stamp(state: SearchState) -> str:
    """What ties a receipt to one search, and to its latest run."""
    return f"{state.created_at} {state.runs}"
