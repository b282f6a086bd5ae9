"""Migrating a search of format 1 or 2, as the first run that would write to it takes it up.

Its whole history is written again, as one new segment of its journal. That one write is the
migration: no other file changes, and a checkpoint is upgraded by the hop that next reads it.
"""

import logging
import pickletools
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace

import safetensors

from cerebro.data.prepare.partitions import require_unchanged
from cerebro.driver.providers import DataProvider
from cerebro.driver.resuming.fingerprints import PYTHON, TABLE, OtherSearch, Parts, refuse_changes
from cerebro.driver.run import Request
from cerebro.driver.worker_group import WorkerGroup
from cerebro.errors import Damaged, DamagedData
from cerebro.events import Checkpoint, Event, HopFinished, SearchCreated
from cerebro.layout import Layout
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.checksums import checksum
from cerebro.storage.migrations import scores
from cerebro.storage.migrations.code import compare_code
from cerebro.storage.migrations.journals import EARLIER, UNMEASURED, VERSION
from cerebro.storage.migrations.tables import EarlierTable
from cerebro.storage.search_folder import SearchFolder
from cerebro.usercode.code import UserCode

_UNCHECKED = (
    '"%s" was stored by an earlier release, so its builder was checked by its results, and not by '
    "its code. If you have changed how the builder trains, give the search another name."
)
_UNCONFIRMED = (
    'An earlier release left "%s" unfinished, and its results do not show whether it had this '
    'builder. So this search starts afresh. To go on with that one, pass name="%s".'
)

_log = logging.getLogger("cerebro")


def is_due(stored: SearchState, parts: Parts) -> bool:
    """Whether the search is not migrated, or was by a server, which had fewer of these parts."""
    return any(key in stored.fingerprint for key in [UNMEASURED, *(EARLIER + key for key in parts)])


@dataclass(frozen=True)
class Migration:
    """One run's attempt to take up a locked search.

    Attributes:
        code_parts: The run's fingerprint, less the data's parts. Empty for a server's kept builder.
        start_workers: Starts workers on the search, with that layout.
    """

    folder: SearchFolder
    stored: SearchState
    request: Request
    code: UserCode
    code_parts: Parts
    provider: DataProvider
    open_provider: Callable[[Request], DataProvider]
    start_workers: Callable[[Layout], AbstractContextManager[WorkerGroup]]

    def check(self) -> None:
        """Refuse another search, for a run that will not train. It writes nothing."""
        history = list(self.folder.journal().read())
        self._recognise(history)
        winners = [ranking[0] for ranking in self.stored.rankings().values()]
        if winners and self.code_parts:
            with suppress(DamagedData):  # a finished search needs no rows
                run = self.request.engine.map
                layout = require_unchanged(self.folder.store, self.stored.layout, run)
                self._measure(history, layout, winners)
            _log.warning(_UNCHECKED, self.stored.name)

    def carry_out(self, is_named: bool) -> SearchState:
        """Refuse another search, or else migrate this one, and return its new state.

        A run that has not named the search takes it only if its results confirm the builder.
        """
        created, *history = self.folder.journal().read()
        assert isinstance(created, SearchCreated)
        table, data_parts = self._recognise(history)
        layout = table.find_rows()
        history = _add_checksums(self.folder, self.stored, _restart_passes(self.stored, history))
        state = SearchState.fold([created, *history])
        assert state is not None
        measured = self._measure(history, layout, state.trials)
        if not (is_named or scores.confirm_network(history, measured)):
            _log.warning(_UNCONFIRMED, state.name, state.name)
            raise OtherSearch

        layout = table.withhold_unused(layout) if data_parts else layout
        fingerprint = _merge_parts(created.fingerprint, self.code_parts | data_parts)
        created = replace(created, fingerprint=fingerprint, layout=layout)
        migrated = [created, *scores.amend(state, history, measured)]
        state = SearchState.fold(migrated)
        assert state is not None
        self.folder.journal().restart(migrated)
        if self.code_parts:
            _log.warning(_UNCHECKED, state.name)
        if not scores.are_reproduced(history, measured):
            _log.warning(
                'This release scores "%s" otherwise, so each trial has been validated again. The '
                "history of earlier epochs is as it was.",
                state.name,
            )
        return state

    def _recognise(self, history: list[Event]) -> tuple[EarlierTable, Parts]:
        """Make the checks that need no worker. Returns the table, and its parts."""
        stored, request = self.stored, self.request
        if self.code_parts:
            refuse_changes(stored.name, compare_code(stored, self.code, request.limits))
        table = EarlierTable(
            self.folder.store, stored, history, request, self.provider, self.open_provider
        )
        parts = table.recognise()
        refuse_changes(stored.name, ["the data"] if parts is None else [])
        return table, parts or {}

    def _measure(
        self, history: list[Event], layout: Layout, trials: list[TrialRecord]
    ) -> scores.Measured:
        with self.start_workers(layout) as workers:
            measured = scores.measure(workers, self.stored, trials, self.request.max_retries)
        if self.code_parts:
            scores.require_same_network(self.folder, self.stored, history, measured)
        return measured


def _merge_parts(old: Parts, new: Parts) -> Parts:
    """The stored fingerprint, with today's digests in place of the earlier ones that they match."""
    replaced = {EARLIER + key for key in new} | {UNMEASURED}
    if "data" in new:
        replaced.add(EARLIER + TABLE)
    kept = {key: old[key] for key in old if key not in replaced}
    merged = kept | new | {PYTHON: old.get(PYTHON, "")}  # which a kept builder needs
    if "builder" in merged and "data" in merged:
        return {key: merged[key] for key in merged if not key.startswith(EARLIER)}
    return merged


def _restart_passes(state: SearchState, history: list[Event]) -> list[Event]:
    """The history without the hops of unfinished validation passes, whose totals are of no use.

    The hop before them takes their checkpoint, since its own is gone.
    """
    trailing = defaultdict[tuple[int, int | None], list[tuple[int, HopFinished]]](list)
    for position, event in enumerate(history):
        if isinstance(event, HopFinished):
            hops = trailing[event.trial, event.fold]
            if event.kind not in ("validate", "rescore") or event.outcome.logs is not None:
                hops.clear()
            hops.append((position, event))
    mended = dict(enumerate(history))
    for (position, before), *unfinished in trailing.values():
        latest = unfinished[-1][1].outcome.checkpoint if unfinished else None
        if latest and latest.sidecar in state.trials[before.trial].files():
            mended[position] = replace(before, outcome=replace(before.outcome, checkpoint=latest))
            for dropped, _ in unfinished:
                del mended[dropped]
    return list(mended.values())


def _add_checksums(folder: SearchFolder, state: SearchState, history: list[Event]) -> list[Event]:
    """The history, with checksums for those checkpoints of format 1 that are still needed."""
    if state.fingerprint[VERSION] != "1":
        return history
    needed = {file for trial in state.trials for file in trial.files()}

    def add(checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.sidecar not in needed or checkpoint.sidecar_checksum:
            return checkpoint
        files = checkpoint.variables, checkpoint.sidecar
        return Checkpoint(*files, *(_sum_if_sound(folder, file) for file in files))

    return [
        replace(event, outcome=replace(event.outcome, checkpoint=add(event.outcome.checkpoint)))
        if isinstance(event, HopFinished)
        else event
        for event in history
    ]


def _sum_if_sound(folder: SearchFolder, file: str) -> str:
    """The file's checksum; or if it cannot be parsed, one that marks it as damaged."""
    try:
        content = folder.read(file)
        if file.endswith(".safetensors"):
            safetensors.deserialize(content)  # type: ignore[no-untyped-call]
        else:
            deque(pickletools.genops(content), maxlen=0)
    except (Damaged, safetensors.SafetensorError, ValueError):
        return "damaged"
    return checksum(content)
