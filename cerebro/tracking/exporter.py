"""Keeping an outside record, such as TensorBoard's or MLflow's, equal to the journal."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord


class Refused(Exception):
    """The other side will never take this, so trying again would only hold up the rest."""


@dataclass(frozen=True)
class Ending:
    """`status` is "paused" if the run was cut short."""

    status: str
    best: TrialRecord | None


class Exporter(ABC):
    """Each method brings one part of the record up to date, and so is safe to repeat.

    They run in a thread, one at a time. After an error, `open` is called again.
    """

    title: str
    key: str
    """Says which record this is, in a form that suits a file's name."""

    flush_timeout_s: float = 60

    @abstractmethod
    def open(self, state: SearchState) -> None:
        """Find what earlier runs left. Of `state`, read only what a search is created with."""

    @abstractmethod
    def update(self, trial: TrialRecord) -> None: ...

    def close(self, ending: Ending) -> None:  # noqa: B027
        """The run is over. This may take the rest of `flush_timeout_s`."""

    def receipt(self) -> dict[str, Any]:
        """What to keep, as JSON, of a record that is complete."""
        return {}

    def recall(self, receipt: dict[str, Any]) -> None:  # noqa: B027
        """Called in place of all the rest, if an earlier run completed the record."""
