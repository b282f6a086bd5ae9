"""What each hop in a journal had to do beside its computing."""

from typing import NamedTuple

from cerebro.events import HopFinished


class Visit(NamedTuple):
    hop: HopFinished
    builds: bool  # the worker meets the trial for the first time
    arrives: bool  # the trial's last hop was not on this worker

    @property
    def beside(self):
        """The seconds from the driver's order to its hearing of the end, less the computing."""
        return self.hop.at - self.hop.sent - self.hop.seconds


def visits(hops):
    met, last = set(), {}
    for hop in hops:
        trial, worker = hop.trial, hop.place.worker
        yield Visit(hop, (trial, worker) not in met, last.get(trial) != worker)
        met.add((trial, worker))
        last[trial] = worker
