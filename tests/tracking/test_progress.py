import re

from cerebro.scheduling.policies.full import FullTraining, random_sampler
from cerebro.scheduling.state import SearchState
from cerebro.space.tree import Space
from cerebro.tracking.display.progress import ProgressDisplay
from cerebro.tracking.display.standings import Standings
from cerebro.tune import hp_uniform
from tests.simulation import Simulation
from tests.tracking import stepping

SPACE = Space({"x": hp_uniform(0, 1), "note": "[bold]as typed", "[b]<i>": hp_uniform(0, 1)})


def show(verbose, space=SPACE, limits=(3, 2), **options):
    simulation = Simulation(FullTraining(random_sampler(space)), space, limits, **options)
    simulation.run()
    state = SearchState(simulation.journal[0])
    with ProgressDisplay(verbose) as progress:
        for event in simulation.journal[1:]:
            state.apply(event)
            progress.hear(event, state)
    progress.conclude(state)
    return state


def test_without_a_terminal_progress_is_plain_lines_and_a_ranked_table(capsys):
    ranking = [str(trial.id) for trial in show(1).ranking()]
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert len(re.findall(r"^trial \d epoch \d: val_loss", out, re.M)) == 6
    assert re.findall(r"^ +(\d) +completed +\S+ +\S+ +x=\S+ \[b]<i>=", out, re.M) == ranking
    assert "[bold]as typed" in out.splitlines()[-1]
    assert f'Best of "s": trial {ranking[0]}' in out


def test_a_lone_trial_with_no_parameters_is_told_of_in_whole_phrases(capsys):
    show(1, Space({}), (1, 1), objective=lambda *_: 1.0)
    out = capsys.readouterr().out
    assert "1 trial of up to 1 epoch, on" in out
    assert "trial 0 completed" in out.splitlines()


def test_a_terminal_gets_a_live_table_and_no_lines(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    show(1)
    out = capsys.readouterr().out
    assert "3 completed; 6 epochs" in out
    assert "epoch 1:" not in out


def test_verbose_0_is_silent(capsys):
    show(0)
    assert capsys.readouterr().out == ""


def test_names_stay_text_in_html():
    html = Standings.of(show(0), 2).as_html("<title>")
    assert html.count("<tr>") == 3
    assert all(text in html for text in ("&lt;title&gt;", "[b]&lt;i&gt;", "and 1 more"))


def hear(journal):
    state = SearchState(journal[0])
    with ProgressDisplay(1) as progress:
        for event in journal[1:]:
            state.apply(event)
            progress.hear(event, state)


def test_a_log_gets_ever_fewer_lines_within_an_epoch(capsys):
    hear(stepping.run(trials=1))
    out = capsys.readouterr().out
    assert re.findall(r"^trial 0 step (\d+)/200", out, re.M) == [
        *("10", "20", "40", "70", "110", "170")
    ]
    assert "step 20/200: loss 0.5000, learning rate 0.001, 2 steps/s, 1 min 30 s left\n" in out
    assert "1 running; 10% in 11 s, about 1 min 30 s left\n" in out


def test_a_terminal_of_80_columns_has_a_line_for_each_trials_steps(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("cerebro.tracking.display.progress._REDRAW_S", -1)
    hear(stepping.until(stepping.run(), 30))
    out = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", capsys.readouterr().out)
    assert re.search(r"^ +1 +[━╸╺]+ +50/200 +0.4000 +0.001 +2 +1 min 15 s$", out, re.M)
