"""Extensions that fail, and budgets that end, on a simulated clock."""

import math

import pytest

from cerebro.events import Limits
from cerebro.scheduling import signals
from cerebro.scheduling.policies.asha import ASHA
from cerebro.scheduling.policies.full import FullTraining, random_sampler
from cerebro.scheduling.policies.pbt import PBT
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.steering import Prolong
from cerebro.space.tree import Space
from cerebro.tune import hp_uniform
from tests.simulation import Simulation

SPACE = Space({"x": hp_uniform(0, 1)})
FULL = FullTraining(random_sampler(SPACE))
FAILURES = {
    "raises": {"fate": lambda hop: "raise" if hop.epoch >= 2 and hop.kind == "train" else None},
    "crashes": {"fate": lambda hop: "lose" if hop.epoch >= 2 and hop.kind == "train" else None},
    "diverges": {"objective": lambda params, epochs: math.nan if epochs > 2 else params["x"]},
}


def standing(trial):
    return trial.score, trial.history, trial.models[0].folder, trial.files()


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(
    "policy", [FULL, ASHA(random_sampler(SPACE), 1, 2, 1), PBT(SPACE, 1, 0.25, 0.25)]
)
def test_every_searcher_keeps_what_was_finished(policy, failure):
    first = Simulation(policy, SPACE, (4, 2), objective=lambda params, epochs: params["x"])
    finished = {t.id: standing(t) for t in first.run().trials if len(t.epochs) == 2}
    options = {"objective": first.objective, **FAILURES[failure]}
    later = Simulation(policy, SPACE, (4, 4), journal=first.journal, **options)
    state = later.run()
    assert state.status == "completed"
    assert any(trial.extension_error for trial in state.trials)
    assert {number: standing(state.trials[number]) for number in finished} == finished
    assert SearchState.fold(later.journal).trials == state.trials


def test_a_trial_that_is_extended_on_its_way_ends_where_it_would_have():
    simulation = Simulation(FULL, SPACE, (1, 2), **FAILURES["raises"])
    simulation.at(0.1, signals.Steered(Prolong(0, 2)))
    (trial,) = simulation.run().trials
    assert (trial.status, len(trial.epochs), trial.is_stored) == ("stopped", 2, True)
    assert "Extending it to 4 epochs failed" in trial.failure


def test_the_budget_does_not_wait_for_a_hop_in_flight():
    def seconds(hop):
        return 10**6 if (hop.kind, hop.epoch, hop.partition) == ("train", 1, 0) else 1

    simulation = Simulation(FULL, SPACE, Limits(1, 9, 50), seconds=seconds)
    state = simulation.run()
    assert (state.status, len(state.best.epochs), simulation.now) == ("stopped", 1, 51)
