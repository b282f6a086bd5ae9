import pytest

from cerebro import events
from cerebro.scheduling import signals, steering
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.step_log import CurvePoint, StepLog
from cerebro.tracking.outlook import TrialOutlook, assess_search, assess_trial
from tests.tracking.stepping import Stepping, losing_once, run, until


def test_a_trial_and_its_search_know_how_long_they_will_take_within_the_first_epoch():
    journal = run(trials=4)
    state = SearchState.fold(until(journal, 30))
    assert assess_trial(state.trials[0], True) == TrialOutlook(50, 200, 0.2, 1e-3, 2, 75, False)
    outlook = assess_search(state, True)
    assert (state.epochs_trained, outlook.planned_epochs) == (0, 4)
    assert outlook.fraction == pytest.approx(1 / 8)
    assert outlook.seconds_left == pytest.approx(journal[-1].at - state.elapsed, rel=0.1)


def test_the_steps_of_folds_add_up():
    state = SearchState.fold(until(run(trials=1, folds=3), 30))
    outlook = assess_trial(state.trials[0], True)
    assert (outlook.steps, outlook.planned_steps, outlook.seconds_left) == (100, 600, 250)


def test_a_trial_that_is_not_training_shows_nothing():
    journal = until(run(), 30)
    assert assess_trial(SearchState.fold(journal).trials[0], is_driven=False) is None
    assert assess_search(SearchState.fold(journal), is_driven=False).seconds_left is None
    for event in (
        events.TrialPaused(0),
        events.TrialStopped(0, "user"),
        events.TrialFailed(0, "", "code"),
        events.HopLost(0, events.Place(0), ""),
        events.RunStarted(events.Limits(2, 1)),
    ):
        assert assess_trial(SearchState.fold([*journal, event]).trials[0], True) is None


def test_a_lost_hop_goes_back_to_its_checkpoint_and_leaves_one_curve():
    journal = run(fate=losing_once(0))
    loss = next(n for n, event in enumerate(journal) if isinstance(event, events.HopLost))
    assert assess_trial(SearchState.fold(journal[:loss]).trials[0], True).steps == 190
    assert assess_trial(SearchState.fold(journal[: loss + 1]).trials[0], True).steps == 100
    curve = SearchState.fold(journal).trials[0].models[0].steps.curve
    assert [point.report.steps for point in curve] == list(range(10, 201, 10))


def test_the_reports_of_an_abandoned_hop_are_not_journaled():
    simulation = Stepping()
    simulation.at(30, signals.Steered(steering.Stop(0)))
    simulation.run()
    reports = [event for event in simulation.journal if isinstance(event, events.StepsTaken)]
    assert max(event.at for event in reports if event.trial == 0) < 30


def test_reports_change_no_decision():
    silent = Stepping(trials=5, epochs=2)
    agenda = silent.at
    silent.at = lambda at, signal: isinstance(signal, signals.StepsReported) or agenda(at, signal)
    silent.run()
    journal = run(trials=5, epochs=2)
    assert [each for each in journal if not isinstance(each, events.StepsTaken)] == silent.journal


def test_a_curve_grows_ever_more_slowly_and_brief_hops_share_a_point():
    long = brief = StepLog()
    for n in range(1, 10_001):
        point = CurvePoint(n, events.StepReport(100 * n, 1))
        long, brief = long.add_report(point), brief.end_hop(point, 1 / 1024)
    assert 500 < len(long.curve) < 600
    assert (len(brief.curve), brief.latest.steps) == (4, 1_000_000)
