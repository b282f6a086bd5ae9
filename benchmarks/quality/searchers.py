"""Cerebro's searchers, as its own scheduler runs them on a simulated clock.

A contender gives a trace: the time and the accuracy of each epoch, in the order that they ended.
"""

import tempfile
from contextlib import suppress
from functools import partial

from benchmarks.quality.tables import EPOCHS, make_space
from cerebro.backend import LocalBackend
from cerebro.tune import ASHASearch, RandomSearch
from cerebro.tune.search import get_definition
from tests.simulation import Simulation


class Spent(Exception):
    """Ends a simulation at its budget."""


def trace(kind, task, workers, budget, seed, **options):
    with tempfile.TemporaryDirectory() as store:
        space = make_space(task.ranges)
        search = kind(LocalBackend(), store, lambda params: None, space, budget, EPOCHS, **options)
    request, found = get_definition(search).request, []

    def seconds(hop):
        return task.duration(request.space.params(hop.point)) / workers * (hop.kind == "train")

    def note(simulation):
        results = simulation.state.results
        found.extend((simulation.now, -result.cost) for result in results[len(found) : budget])
        if len(found) == budget:
            raise Spent

    simulation = Simulation(
        request.policy,
        request.space,
        request.limits,
        workers=workers,
        partitions=(workers, 1),
        objective=lambda params, epochs: -task.accuracy(params, min(epochs, EPOCHS)),
        seconds=seconds,
        seed=seed,
    )
    with suppress(Spent):
        simulation.run(note)
    return found


CONTENDERS = {
    "random": partial(trace, RandomSearch),
    "asha": partial(trace, ASHASearch, sampler="random"),
    "asha-tpe": partial(trace, ASHASearch, sampler="tpe"),
    "asha-model": partial(trace, ASHASearch),
}
