"""Keeping the files that trials still need, and no others, and going back past a damaged one."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cerebro import events
from cerebro.driver.deleter import Deleter
from cerebro.errors import StoreError
from cerebro.events import Checkpoint, Event, Hop
from cerebro.scheduling.model_record import list_files
from cerebro.scheduling.signals import CheckpointUnread
from cerebro.scheduling.state import SearchState
from cerebro.storage.checkpoint_files import DamagedCheckpoint, read_checkpoint_file
from cerebro.storage.search_folder import SearchFolder

MAX_RECOVERIES = 3
"""How often one trial may recover in one run. A store that goes on damaging files ends the run."""

_log = logging.getLogger("cerebro")


class Checkpoints:
    """Tracks the checkpoint files that each trial needs, and deletes the others.

    `in_memory` are files that travel through the driver, and are not in the store. `release`
    may be called only within `with deleter`.
    """

    def __init__(self, folder: SearchFolder, state: SearchState) -> None:
        self.in_memory: dict[str, bytes] = {}
        self.deleter = Deleter(folder)
        self._folder = folder
        self._state = state
        self._recoveries = Counter[int]()
        self._files_by_trial = {trial.id: trial.files() for trial in state.trials}
        self._references = Counter(
            file for files in self._files_by_trial.values() for file in files
        )

    def find_in_memory(self, *checkpoints: Checkpoint | None) -> dict[str, bytes]:
        files = (file for checkpoint in checkpoints for file in list_files(checkpoint))
        return {file: self.in_memory[file] for file in files if file in self.in_memory}

    def release(self, journalled: Sequence[Event]) -> None:
        """Delete what these events have made obsolete."""
        trials = {event.trial for event in journalled if isinstance(event, events.TrialEvent)}
        trials.update(*(e.trials for e in journalled if isinstance(e, events.ModelsDiscarded)))
        before: set[str] = set()
        for number in trials:
            trial = self._state.trials[number]
            old, self._files_by_trial[number] = (
                self._files_by_trial.get(number, set()),
                trial.files(),
            )
            self._references.subtract(old)
            self._references.update(self._files_by_trial[number])
            before |= old
            for model in trial.models:
                for file in self.find_in_memory(model.epoch_checkpoint):  # the worker has stored it
                    del self.in_memory[file]
        for file in before:
            if not self._references[file]:
                del self._references[file]
                if self.in_memory.pop(file, None) is None:
                    self.deleter.delete(file)

    def store_in_memory(self) -> None:
        for file, content in self.in_memory.items():
            self._folder.write(file, content)

    def sweep(self) -> None:
        """Delete the stored files that no trial needs."""
        self._folder.sweep(self._references)

    def recover(self, hop: Hop, unread: CheckpointUnread) -> CheckpointUnread:
        """Decide where the trial goes back to, or raise if it could not then end as it should.

        The driver reads the files itself, so that a worker which has lost its way to the store
        cannot make a trial give up whole ones.
        """
        trial, damage = self._state.trials[hop.trial], self._damage(hop.checkpoint, hop.best)
        self._recoveries[trial.id] += 1
        if self._recoveries[trial.id] > MAX_RECOVERIES:
            cause = "the store keeps what is written" if damage else "all workers see the store"
            raise StoreError(f"{unread.error} That keeps happening, so check that {cause}.")
        if damage is None:
            _log.warning("%s The driver finds it whole, so the hop is tried again.", unread.error)
            return unread
        own = trial.get_model(hop.fold).epoch_checkpoint
        earlier = self._damage(own, hop.best) if own else damage
        if earlier is None:
            _log.warning("%s Trial %d goes back to the end of its last epoch.", damage, trial.id)
            return replace(unread, back_to="epoch")
        if trial.origin or trial.reason in ("user", "cancelled", "budget", "replaced"):
            raise StoreError(
                f"{earlier} Trial {trial.id} cannot go on without it. Restore it from a copy; or "
                "delete it, and the next run gives up what that trial had learnt."
            )
        _log.warning("%s Trial %d has no whole checkpoint, and starts again.", earlier, trial.id)
        return replace(unread, back_to="start")

    def _damage(self, *checkpoints: Checkpoint | None) -> str | None:
        """What is wrong with the checkpoints' files, or None if all are whole."""
        try:
            for checkpoint in filter(None, checkpoints):
                for file in list_files(checkpoint):
                    read_checkpoint_file(self._folder, checkpoint, file, self.in_memory)
        except DamagedCheckpoint as damage:
            return str(damage)
        return None


def plan_repairs(folder: SearchFolder, state: SearchState) -> list[Event]:
    """The events that send each trial whose checkpoint was never stored back to one that was."""

    def are_stored(checkpoints: Iterable[Checkpoint | None]) -> bool:
        return all(folder.exists(file) for each in checkpoints for file in list_files(each))

    found: list[Event] = []
    for trial in state.trials:
        models = trial.models
        has_models = all(model.folder and folder.exists(model.folder) for model in models)
        if trial.stage == "ended" and (has_models or trial.is_discarded or not trial.extendable):
            continue  # if it is extended, `recover` sees to it, and its model is kept meanwhile
        latest = are_stored(model.checkpoint for model in models)
        if all(are_stored(model.kept_checkpoints) for model in models):
            found += [] if latest else [events.TrialRewound(trial.id, "epoch")]
        elif trial.origin:
            error = "Its checkpoints are missing from the store, and its parent has moved on."
            found.append(events.TrialFailed(trial.id, error, "crash"))
        else:
            gone = folder.path(f"trials/{trial.id}")
            _log.warning("Checkpoints are missing from %s, so that trial starts again.", gone)
            found.append(events.TrialRewound(trial.id, "start"))
    return found
