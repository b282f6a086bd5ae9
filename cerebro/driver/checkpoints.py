"""Keeping the files that trials still need, and no others."""

from collections import Counter
from collections.abc import Iterable

from cerebro import events
from cerebro.events import Checkpoint, Event
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import files_of
from cerebro.storage.search_folder import SearchFolder


class Checkpoints:
    """`held` are files that travel through the driver, and are not in the store."""

    def __init__(self, folder: SearchFolder, state: SearchState) -> None:
        self.held: dict[str, bytes] = {}
        self._folder = folder
        self._state = state
        self._needs = {trial.id: trial.files() for trial in state.trials}
        self._users = Counter(file for files in self._needs.values() for file in files)

    def held_of(self, checkpoint: Checkpoint | None) -> dict[str, bytes]:
        return {file: self.held[file] for file in files_of(checkpoint) if file in self.held}

    def release(self, journalled: Iterable[Event]) -> None:
        """Delete what these events have made obsolete."""
        trials = {event.trial for event in journalled if isinstance(event, events.TrialEvent)}
        before: set[str] = set()
        for number in trials:
            trial = self._state.trials[number]
            old, self._needs[number] = self._needs.get(number, set()), trial.files()
            self._users.subtract(old)
            self._users.update(self._needs[number])
            before |= old
            for file in self.held_of(trial.epoch_checkpoint):  # the worker has stored it
                del self.held[file]
        for file in before:
            if not self._users[file]:
                del self._users[file]
                if self.held.pop(file, None) is None:
                    self._folder.delete(file)

    def store_held(self) -> None:
        for file, content in self.held.items():
            self._folder.write(file, content)

    def sweep(self) -> None:
        self._folder.sweep(self._users)


def repairs(folder: SearchFolder, state: SearchState) -> list[Event]:
    """Send each trial whose checkpoint never reached the store back to one that did."""

    def stored(checkpoint: Checkpoint | None) -> bool:
        return all(map(folder.exists, files_of(checkpoint)))

    found: list[Event] = []
    for trial in state.trials:
        if trial.stage == "ended" and not trial.extendable:
            continue
        latest, origin = stored(trial.checkpoint), trial.origin.checkpoint if trial.origin else None
        if stored(trial.epoch_checkpoint) and stored(origin):
            found += [] if latest else [events.TrialRewound(trial.id, "epoch")]
        elif trial.origin:
            error = "Its checkpoints are missing from the store, and its parent has moved on."
            found.append(events.TrialFailed(trial.id, error, "crash"))
        else:
            found.append(events.TrialRewound(trial.id, "start"))
    return found
