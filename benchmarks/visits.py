"""What each hop in a journal had to do beside its computing."""

import math
from typing import NamedTuple

from cerebro.events import HopFinished


class Visit(NamedTuple):
    hop: HopFinished
    builds: bool  # the worker meets the trial for the first time
    arrives: bool  # the trial's last hop was not on this worker
    next_sent: float  # when the worker got its next hop; infinite for its last

    @property
    def occupied(self):
        """The seconds until the worker was free, which may be before the checkpoint is durable.

        A group's first member has all that the group took beside its computing.
        """
        start, end = self.hop.span
        if start != self.hop.sent:
            return self.hop.seconds
        return end - start - max(0, self.hop.at - self.next_sent)

    @property
    def beside(self):
        """The seconds for which the hop occupied its worker, less the computing."""
        return self.occupied - self.hop.seconds


def visits(hops):
    met, last, later, next_sent = set(), {}, {}, {}
    for sent, worker in sorted({(hop.sent, hop.place.worker) for hop in hops}, reverse=True):
        next_sent[worker, sent], later[worker] = later.get(worker, math.inf), sent
    for hop in hops:
        trial, worker = hop.trial, hop.place.worker
        builds, arrives = (trial, worker) not in met, last.get(trial) != worker
        yield Visit(hop, builds, arrives, next_sent[worker, hop.sent])
        met.add((trial, worker))
        last[trial] = worker
