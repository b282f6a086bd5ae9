"""A simulated search whose hops are long, and report their steps."""

from dataclasses import replace

from cerebro.events import StepReport
from cerebro.scheduling import signals
from cerebro.scheduling.policies.full import FullTraining, random_sampler
from cerebro.space.tree import Space
from cerebro.tune import hp_uniform
from tests.simulation import Simulation

STEPS, SECONDS, REPORTS = 100, 50, 10
"""Of each hop of training."""


class Stepping(Simulation):
    """Each epoch has two partitions. Hops that do not train take a second."""

    def __init__(self, trials=2, epochs=1, **options):
        space = Space({"x": hp_uniform(0, 1)})
        options |= {"seconds": lambda hop: SECONDS if hop.kind == "train" else 1}
        super().__init__(FullTraining(random_sampler(space)), space, (trials, epochs), **options)

    def _start(self, worker, group):
        [hop] = group
        for n in range(1, REPORTS if hop.kind == "train" else 0):
            reports = {hop.attempt: self._report(hop, STEPS * n // REPORTS)}
            self.at(self.now + SECONDS * n / REPORTS, signals.StepsReported(reports))
        super()._start(worker, group)

    def _reply(self, hop, seconds, fate):
        reply = super()._reply(hop, seconds, fate)
        if hop.kind != "train" or fate == "raise":
            return reply
        return replace(reply, outcome=replace(reply.outcome, report=self._report(hop, STEPS)))

    def _report(self, hop, taken):
        met = len(self.state.get_model(hop.key).current.trained)
        steps, planned = STEPS * (2 * hop.epoch + met) + taken, 2 * STEPS * len(hop.own_epochs)
        return StepReport(steps, STEPS / SECONDS, planned, (hop.trial + 1) * 10 / steps, 1e-3)


def until(journal, seconds):
    return [event for event in journal if event.at <= seconds]


def losing_once(trial):
    """A `fate` by which the trial's second hop of training loses its worker, once."""
    lost = []

    def fate(hop):
        if (hop.trial, hop.kind, hop.last) == (trial, "train", True) and not lost:
            lost.append(hop)
            return "lose"
        return None

    return fate


def run(*arguments, **options):
    simulation = Stepping(*arguments, **options)
    simulation.run()
    return simulation.journal
