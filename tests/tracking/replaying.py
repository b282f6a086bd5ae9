"""A simulated search, told to listeners as the driver tells a real one."""

from dataclasses import replace

from cerebro.scheduling.policies.full import FullTraining, random_sampler
from cerebro.scheduling.state import SearchState
from cerebro.space.tree import Space
from cerebro.tracking.export_thread import ExportThread
from cerebro.tune import hp_uniform
from tests.simulation import Simulation


def get_journal(trials=3, epochs=4, created_at=1.7e9, **constants):
    space = Space({"x": hp_uniform(0, 1), **constants})
    simulation = Simulation(FullTraining(random_sampler(space)), space, (trials, epochs))
    simulation.run()
    return [replace(event, at=created_at + n) for n, event in enumerate(simulation.journal)]


def tell(exporter, folder, journal, start=2, stop=None):
    """One run, which finds `journal[:start]` stored and is cut short at `stop`."""
    state, export_thread = SearchState.fold(journal[:start]), ExportThread(exporter, folder)
    export_thread.hear(journal[1], state)
    for event in journal[start:stop]:
        state.apply(event)
        export_thread.hear(event, state)
    export_thread.end()
    export_thread.flush()
    return state
