"""The simulation, with workers that take time to read and write a trial's variables."""

from collections import defaultdict

from cerebro.events import Place
from cerebro.scheduling import signals
from tests.simulation import Simulation, reply_to


class SimulationWithWrites(Simulation):
    """With `overlap`, workers write in the background, and fetch what the scheduler finds likely.

    Validation reads the variables, but writes none.
    """

    def __init__(self, *arguments, write_s, read_s=0.0, overlap=True, **options):
        super().__init__(*arguments, **options)
        self.write_s, self.read_s, self.overlap = write_s, read_s, overlap
        self._disk_free = defaultdict(float)  # by worker, when its transfers end
        self._fetched = {}  # by worker, a checkpoint and when it is there
        self._loaded = {}  # by worker and trial, the training hops that its variables have had
        self._trained = defaultdict(int)
        self._likely = {}
        handle = self.scheduler.handle

        def noting_hints(signal, now):
            step = handle(signal, now)
            self._likely = step.likely
            return step

        self.scheduler.handle = noting_hints

    def run(self, check=lambda simulation: None):
        def fetch(simulation):
            for worker, ((trial, _), checkpoint) in self._likely.items():
                start = max(self.now, self._disk_free[worker])
                self._disk_free[worker] = start + self._reading(worker, trial)
                self._fetched[worker] = checkpoint, self._disk_free[worker]
            check(simulation)

        return super().run(fetch)

    def _reading(self, worker, trial):
        return self.read_s * (self._loaded.get((worker, trial)) != self._trained[trial])

    def _start(self, worker, group):
        [hop] = group
        if hop.share:
            return super()._start(worker, group)
        seconds, fate = self.seconds(hop), self.fate(hop)
        self.hops.append((self.now, worker, hop))
        start = self.now + self._reading(worker, hop.trial) * (hop.checkpoint is not None)
        checkpoint, there = self._fetched.get(worker, (None, 0))
        if checkpoint and checkpoint == hop.checkpoint:
            start = min(start, max(self.now, there))
        end, writes = start + seconds, hop.kind not in ("validate", "rescore")
        self._trained[hop.trial] += writes
        self._loaded[worker, hop.trial] = self._trained[hop.trial]
        if writes and self.overlap:
            end = max(end, self._disk_free[worker])
            self.at(end, signals.HopComputed(hop.attempt, seconds))
        if writes:
            end = self._disk_free[worker] = end + self.write_s
        if fate == "lose":
            self.at(end, signals.WorkerLost(worker, "was killed."))
            self.at(end + seconds, signals.WorkerJoined(Place(worker)))
        else:
            self.at(end, reply_to(hop, self._reply(hop, seconds, fate)))
        return None
