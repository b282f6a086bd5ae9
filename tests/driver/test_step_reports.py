import time

from cerebro.driver.step_reports import StepReports
from cerebro.events import StepReport, StepsTaken
from cerebro.tune import GridSearch, hp_choice
from tests import faults
from tests.linear import assert_sequential, linear


def test_a_week_on_a_hundred_workers_journals_few_reports():
    reports, now, counts, first_wait = StepReports(), 0.0, [], None
    while now < 7 * 24 * 3600:
        for worker in range(100):
            reports.hold(str(worker), StepReport(1, 1), now)
        first_wait, now = first_wait or reports.due_at, reports.due_at
        counts.append(len(reports.release().reports))
    assert first_wait == 1
    assert sum(counts) < 125_000


def test_a_handle_shows_steps_from_within_a_hop(numpy_backend, prepared, tmp_path):
    seen = tmp_path / "seen"

    def build(params):
        def dawdle(model, epoch, batch):
            time.sleep(0 if seen.exists() else 0.5)

        return linear(params, batch_size=1, on_batch_end=dawdle)

    space = {"lr": hp_choice([0.01])}
    live = GridSearch(numpy_backend, prepared, build, space, 1, shuffle=False).start()
    deadline = time.monotonic() + 30
    while "trial 0 step" not in (shown := repr(live)) and time.monotonic() < deadline:
        time.sleep(0.05)
    html = live._repr_html_()
    seen.touch()
    result = live.result()
    assert all(text in shown for text in ("/150: loss ", "learning rate 0.01", "% in", "s left"))
    assert '<progress max="150"' in html
    assert "step" not in repr(live)
    assert faults.journalled(prepared, live.name, StepsTaken)[0].report.steps < 75
    assert_sequential(result, build, prepared)
