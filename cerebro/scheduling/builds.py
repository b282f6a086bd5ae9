"""What a search knows of its trials' builds: witnesses, losses, and the files of callbacks."""

from collections.abc import Iterator
from typing import Any

from cerebro.checks import listed
from cerebro.events import Opaque, Outcome
from cerebro.scheduling.trial import TrialRecord

MAX_WITNESSES = 16


class Builds:
    """Gathers what trials report as they begin.

    A later run builds the *witnesses* again, and compares. A builder mostly picks the files that
    it reads by a parameter that is no number, so each such value has a witness.

    Attributes:
        witnesses: By trial, the inventory of its build, or of its first fold's.
    """

    def __init__(self) -> None:
        self.witnesses: dict[int, dict[str, str | float]] = {}
        self._witnessed: set[str] = set()
        self._losses: dict[int | None, tuple[str, TrialRecord]] = {}  # the first, by fold
        self._writers: dict[str, tuple[int, int | None]] = {}  # by file, a trial and its fold

    def lacks_witness(self, trial: TrialRecord, fold: int | None) -> bool:
        if fold or len(self.witnesses) >= MAX_WITNESSES:
            return False
        return not self.witnesses or not self._witnessed.issuperset(_options(trial.params))

    def note(self, trial: TrialRecord, fold: int | None, outcome: Outcome) -> None:
        if outcome.inventory is not None and self.lacks_witness(trial, fold):
            self.witnesses[trial.id] = outcome.inventory
            self._witnessed.update(_options(outcome.params or trial.params))
        if outcome.loss is not None:
            self._losses.setdefault(fold, (outcome.loss, trial))
        for file in outcome.written_files or ():
            self._writers.setdefault(file, (trial.id, fold))

    def find_clash(self, trial: TrialRecord, fold: int | None, outcome: Outcome) -> str | None:
        """Why a trial that has just been built cannot be in one search with the others."""
        loss, first = self._losses.get(fold, (outcome.loss, trial))
        varied = outcome.loss_changers
        if outcome.loss not in (None, loss):
            params = outcome.params or trial.params
            varied = [name for name in params if repr(params[name]) != repr(first.params.get(name))]
        if varied is not None:
            names = listed(varied) if any(varied) else "their parameters"
            return (
                f"Trials are ranked by their loss, but those that differ in {names} have "
                "losses of another kind or setting, so a lower one need not be better. Give the "
                "Estimator a metric that is the same for all, and name it as evaluation_metric; or "
                "pass a Scorer."
            )
        for file in outcome.written_files or ():
            writer, writers_fold = self._writers.get(file, (trial.id, fold))
            if writer != trial.id:
                return (
                    f"The callbacks of trials {writer} and {trial.id} would both write to "
                    f"{file}, and leave there whichever came last. Give the builder a parameter "
                    "named trial_id, and put that in the file's name. Or leave them out: the store "
                    'has each model and history, and with keep="best" the best epoch\'s model.'
                )
            if writers_fold != fold:
                return (
                    f"The callbacks of all folds of trial {trial.id} would write to {file}, and "
                    "leave there whichever came last. Leave them out of a cross-validation."
                )
        return None


def _options(value: Any, path: str = "") -> Iterator[str]:
    """Each parameter that is no number, with its value."""
    if isinstance(value, dict):
        for name, entry in value.items():
            yield from _options(entry, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _options(entry, path)
    elif isinstance(value, Opaque):
        yield f"{path}={value.name} {value.index}"
    elif type(value) not in (int, float):
        yield f"{path}={value!r}"
