"""Keeping an outside record, such as TensorBoard's or MLflow's, equal to the journal."""

from abc import ABC, abstractmethod
from typing import Any

from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord


class Refused(Exception):
    """The tracker will never accept this, so trying again would only delay the rest."""


class Exporter(ABC):
    """Copies a search's progress to a tracker, such as MLflow.

    Each method brings one part of the record up to date, and so is safe to repeat. They run in a
    thread, one at a time. After an error, `open` is called again.
    """

    title: str
    key: str
    """Says which record this is, in a form that suits a file's name."""

    flush_timeout_s: float = 60

    @abstractmethod
    def open(self, state: SearchState) -> None:
        """Find what earlier runs left. Of `state`, read only what a search is created with."""

    @abstractmethod
    def update(self, trial: TrialRecord) -> None:
        """Write whatever the record lacks of this trial."""

    def close(self, status: str, best: TrialRecord | None) -> None:  # noqa: B027
        """Record that the run is over. This may take the rest of `flush_timeout_s`.

        `status` is "paused" if the run was cut short.
        """

    def receipt(self) -> dict[str, Any]:
        """What to keep, as JSON, of a record that is complete."""
        return {}

    def recall(self, receipt: dict[str, Any]) -> None:  # noqa: B027
        """Take back the `receipt` of a record that an earlier run completed.

        It is then called in place of all the other methods.
        """
