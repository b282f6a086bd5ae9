"""Comparing, filtering and plotting the trials of searches whose journals are simulated."""

import math
import re
from dataclasses import replace
from functools import partial

import pytest
from playwright.sync_api import expect

from cerebro.events import HopFinished, Outcome, TrialStopped
from cerebro.scheduling.policies.asha import ASHA
from cerebro.scheduling.state import SearchState
from cerebro.tune import hp_choice
from tests.integration.dashboard.journals import MARKUP, TREE, folder_of, simulated, written
from tests.integration.dashboard.reading import button, expect_rows, from_chart, row
from tests.tracking import stepping

ROWS = 15


@pytest.fixture(scope="module")
def trials(site):
    """Those of the search "forty", the best first."""
    written(site.home, "other", 2, 1)
    return written(site.home, "forty", 40, 3).ranking()


def first_page(trials, passes=lambda trial: True):
    return [trial.id for trial in trials if passes(trial)][:ROWS]


def test_ticked_trials_have_their_curves_a_legend_and_their_differences(visit, trials):
    page = visit("search=forty")
    one, other = [t for t in trials[:ROWS] if t.params["opt"] == {"name": "adam"}][:2]
    for trial in (other, one):
        page.get_by_label(f"Select trial {trial.id}", exact=True).check()
    expect(page.locator(".legend button")).to_have_text([str(other.id), str(one.id)])
    lines = "chart.data.datasets.map(line => [line.borderColor, line.data.map(point => point.y)])"
    colours, values = zip(*from_chart(page, "curves", lines), strict=True)
    assert list(values) == [other.history["val_loss"], one.history["val_loss"]]
    assert len(set(colours)) == 2
    differing = [name for name in ("lr", "width") if one.params[name] != other.params[name]]
    expect(page.locator(".differences th")).to_have_text(differing)
    expect(page.locator("#selection")).to_contain_text("opt.name=adam, note=the same")
    expect(page.locator("#selection strong")).to_have_text(f"{one.score:#.4g} best")
    button(page.get_by_label("Legend"), f"Trial {other.id}").click()
    expect(page.locator("#selection h2")).to_have_text(f"Trial {one.id}")


def test_the_table_and_the_importances_follow_the_metric(visit, site, trials):
    page = visit("search=forty")
    headings = ["trial", "val_loss", "status", "epochs", "lr", "width", "opt.name", "opt.momentum"]
    expect(page.locator("#trials thead button")).to_have_text(headings)
    expect_rows(page, first_page(trials))
    assert from_chart(page, "importances", "chart.data.labels")[0] == "lr"
    page.get_by_label("Metric").select_option("val_accuracy")
    by_accuracy = sorted(trials, key=lambda trial: -trial.history["val_accuracy"][-1])
    expect_rows(page, first_page(by_accuracy))
    expect(row(page, by_accuracy[0].id)).to_contain_text(
        f"{by_accuracy[0].history['val_accuracy'][-1]:#.4g}"
    )
    shares = site.client.get("/searches/forty/importances?metric=val_accuracy&mode=max").json()
    bars = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    expect(page.locator("#importances canvas")).to_have_attribute("aria-label", bars)
    page.get_by_label("Direction").select_option("min")
    expect_rows(page, first_page(reversed(by_accuracy)))


def test_the_filter_goes_by_value_even_under_the_pointer(visit, trials):
    page = visit("search=forty")
    page.locator("#trials tbody").hover()
    best = trials[0]
    for text, passes in {
        "width=8": lambda t: t.params["width"] == 8,
        "lr>0.01": lambda t: t.params["lr"] > 0.01,
        "lr <= 1e-3 width = 8,256": lambda t: t.params["lr"] <= 1e-3 and t.params["width"] != 80,
        "width!=8.0 opt.name=SGD": lambda t: t.params["width"] != 8 and len(t.params["opt"]) == 2,
        "opt.momentum<0.8": lambda t: t.params["opt"].get("momentum", 1) < 0.8,
        f"lr={best.params['lr']:.4g}": lambda t: t is best,
        'note="the same" val_loss>0.9 completed': lambda t: t.score > 0.9,
        "3": lambda t: t.id == 3,
        "ada": lambda t: t.params["opt"]["name"] == "adam",
        "failed": lambda t: False,
    }.items():
        page.get_by_label("Filter").fill(text)
        expect_rows(page, first_page(trials, passes))
        expect(page.locator("#filter-problem")).to_be_empty()
    for text, words in {
        "widht=8": "the names are trial, status",
        "lr>fast": "> needs a number",
        "lr=": "= needs a value",
        ">3": "write a term as in",
    }.items():
        page.get_by_label("Filter").fill(f"width=80 {text}")
        expect(page.locator("#filter-problem")).to_contain_text(f"“{text}” is left out: {words}")
        expect_rows(page, first_page(trials, lambda t: t.params["width"] == 80))


def test_what_was_chosen_survives_a_reload_and_the_token_leaves_the_url(visit, site, trials):
    page = visit("search=other")
    expect(page.locator("h1")).to_have_text("other")
    assert page.url == f"{site.origin}#search=other"
    page.get_by_role("link", name="forty").click()
    page.get_by_label("Metric").select_option("val_accuracy")
    page.get_by_label("Filter").fill("width>8")
    for _ in range(2):
        button(page, "lr").click()
    button(page, "Next").click()
    due = sorted((t for t in trials if t.params["width"] > 8), key=lambda t: -t.params["lr"])[ROWS:]
    row(page, due[0].id).get_by_text("completed").click()
    row(page, due[1].id).get_by_role("checkbox").check()
    page.reload()
    expect_rows(page, first_page(due))
    expect(page.get_by_label("Filter")).to_have_value("width>8")
    expect(page.get_by_label("Metric")).to_have_value("val_accuracy")
    expect(page.locator("#selection thead th")).to_have_text([f"Trial {t.id}" for t in due[:2]])
    page.go_back()
    expect(page.locator("h1")).to_have_text("other")


def test_a_link_that_has_gone_stale_shows_what_it_can(visit, trials):
    page = visit("search=forty&trials=1,999,x&sort=gone&metric=gone&page=99&span=x&order=x")
    expect_rows(page, [trial.id for trial in trials[2 * ROWS :]])
    expect(page.locator("#selection h2")).to_have_text("Trial 1")
    page.evaluate("location.hash = 'search=gone'")
    expect(page.locator("h1")).to_have_text('There is no search with the name "gone".')


def test_parallel_coordinates_filter_by_a_drag_and_open_a_trial_by_a_click(visit, trials):
    page = visit("search=forty")

    def point(axis, value):
        x = from_chart(page, "parallel", f"chart.scales.x.getPixelForValue({axis})")
        y = from_chart(page, "parallel", f"chart.scales.y{axis}.getPixelForValue({value})")
        box = page.locator("#parallel canvas").bounding_box()
        return box["x"] + x, box["y"] + y

    def drag(axis, low, high):
        page.mouse.move(*point(axis, low))
        page.mouse.down()
        page.mouse.move(*point(axis, high))
        page.mouse.up()

    highest = max(trials, key=lambda trial: trial.params["lr"])
    x, y = point(0, highest.params["lr"])
    page.mouse.click(x + 1, y)
    expect(page.locator("#selection h2")).to_have_text(f"Trial {highest.id}")
    drag(0, 0.0003, 0.001)
    drag(1, 0.5, 2.2)  # a level's place is its rank
    drag(0, 0.002, 0.02)
    text = page.get_by_label("Filter").input_value()
    low, high = map(float, re.fullmatch(r"width=80,256 lr>=(\S+) lr<=(\S+)", text).groups())
    assert (low, high) == pytest.approx((0.002, 0.02), rel=0.1)
    expect_rows(
        page, first_page(trials, lambda t: low <= t.params["lr"] <= high and t.params["width"] > 8)
    )


def test_no_line_looks_strong_for_a_trial_without_a_result(visit, site):
    written(site.home, "failures", 3, 1, fate=lambda hop: "raise")
    blue = """(copy => {
        copy.drawImage(chart.canvas, 0, 0);
        const { data } = copy.getImageData(0, 0, 1400, 400);
        return [data.some((red, n) => n % 4 == 0 && data[n + 3] > 99 && data[n + 2] - red > 99)];
    })(new OffscreenCanvas(1400, 400).getContext("2d"))"""
    assert from_chart(visit("search=failures"), "parallel", blue) == [False]
    written(site.home, "successes", 3, 1)
    assert from_chart(visit("search=successes"), "parallel", blue) == [True]


def test_folds_and_hops_are_plotted(visit, site):
    best = written(site.home, "folds", 3, 1, folds=3).best
    page = visit("search=folds")
    scores = from_chart(page, "folds", "chart.data.datasets[1].data.map(point => point.x)")
    assert scores == best.fold_scores
    expect(row(page, best.id)).to_contain_text(f"{min(scores):#.4g} to {max(scores):#.4g}")
    bars = from_chart(
        page, "timeline", "chart.data.datasets[2].data.map(bar => [+bar.y, ...bar.x])"
    )
    hops = site.client.get("/searches/folds/hops").json()
    assert bars == [[hop["worker"], hop["start"], hop["end"]] for hop in hops]


def test_what_is_no_finite_number_is_shown_as_missing(visit, site):
    journal, _ = simulated(2, 1, folds=2)
    ends = [n for n, e in enumerate(journal) if isinstance(e, HopFinished) and e.outcome.logs]
    for n in ends:
        journal[n].outcome.logs.update(warm=True, norm=math.inf, words="text", each=[1, 2])
    end = journal[ends[0]]
    journal[ends[0]] = replace(end, outcome=replace(end.outcome, score=math.nan))
    folder_of(site.home, "gaps").journal().append(journal)
    page = visit(f"search=gaps&trials={end.trial}")
    expect_rows(page, [1 - end.trial, end.trial])
    expect(row(page, end.trial).locator(".live")).to_have_text(["\N{EN DASH}", "", "1 / 1"])
    metrics = ["val_loss", "val_accuracy", "warm", "norm"]
    expect(page.get_by_label("Metric").locator("option")).to_have_text(metrics)


def test_values_that_differ_do_not_look_alike(visit, site):
    near = {"gamma": [0.99999, 1.0], "seed": [10**12 + 1, 10**12 + 2], "rate": [0.12341, 0.12342]}
    near["path"] = ["folder/" * 9 + last for last in "ab"]
    sides = [{name: values[n] for name, values in near.items()} for n in (0, 1)]
    state = written(site.home, "near", 8, 1, TREE | {"p": hp_choice(sides)})
    pair = [next(t for t in state.trials if t.params["p"] == side) for side in sides]
    page = visit(f"search=near&trials={pair[0].id},{pair[1].id}", phone=True)
    for name, values in near.items():
        cells = page.locator(".differences tr", has_text=f"p.{name}").locator("td")
        expect(cells).to_have_text([str(value).removesuffix(".0") for value in values])
        assert cells.evaluate_all("all => all.every(td => td.scrollWidth <= td.clientWidth)")
        assert cells.last.evaluate("td => td.getBoundingClientRect().right") < 400
    for text in ("p.gamma=1", f"p.seed={10**12 + 2}"):
        page.get_by_label("Filter").fill(text)
        expect_rows(page, first_page(state.ranking(), lambda t: t.params["p"] == sides[1]))
    row(page, pair[1].id).get_by_role("checkbox").uncheck()
    expect(page.locator("#selection dd").first).to_have_text(repr(pair[0].params["lr"]))


def test_a_trial_that_diverged_flattens_no_curves_unless_it_is_selected(visit, site):
    journal, state = simulated(5, 2)
    for event in journal:
        if isinstance(event, HopFinished) and event.outcome.logs and event.trial == 0:
            event.outcome.logs.update(val_loss=1e30, val_accuracy=-1e30)
    folder_of(site.home, "diverged").journal().append(journal)
    page = visit("search=diverged")
    scale = "chart.data.datasets[0].data.length && [chart.scales.y.min, chart.scales.y.max]"
    worst = max(trial.history["val_loss"][0] for trial in state.trials[1:])
    assert worst < from_chart(page, "curves", scale)[1] < 1.2 * worst
    expect(page.locator("#curves")).to_contain_text("run off the scale")
    page.get_by_label("Metric").select_option("val_accuracy")
    assert 0 < from_chart(page, "curves", scale)[0] < 0.5
    row(page, 0).get_by_role("checkbox").check()
    assert from_chart(page, "curves", scale)[0] <= -1e30
    expect(page.locator("#curves")).not_to_contain_text("run off the scale")


def test_users_text_stays_text(visit, site):
    odd = {MARKUP: hp_choice([MARKUP, 'a "b", c']), "__proto__": hp_choice([[1, 2], None])}
    state = written(site.home, "odd", 8, 1, TREE | odd | {"epochs": hp_choice([7, 9])})
    page = visit("search=odd&trials=0,1,2,3")
    expect(page.locator("#trials thead")).to_contain_text(MARKUP)
    assert MARKUP[:10] in from_chart(page, "parallel", "chart.data.labels.join()")
    for text, passes in {
        rf'"{MARKUP}"="a \"b\", c"': lambda t: t.params[MARKUP] != MARKUP,
        "__proto__=[1, 2]": lambda t: t.params["__proto__"],
        "params.epochs=7 epochs=1": lambda t: t.params["epochs"] == 7,
    }.items():
        page.get_by_label("Filter").fill(text)
        expect_rows(page, first_page(state.ranking(), passes))
    assert page.locator("main img").count() == 0


def test_the_head_tells_waiting_from_paused_and_the_stored_model_from_the_leader(visit, site):
    asha = partial(ASHA, min_epochs=1, eta=3, brackets=1)
    journal, _ = simulated(9, 9, policy=asha)
    folder = folder_of(site.home, "asha")
    states = ((n, SearchState.fold(journal[:n])) for n in range(2, len(journal)))
    cut, state = next((n, s) for n, s in states if sum(t.stage == "paused" for t in s.trials) == 3)
    worst = max((t for t in state.trials if t.stage == "paused"), key=lambda trial: trial.score)
    hop = replace(journal[cut - 1], trial=worst.id, kind="finish")
    stopped = [TrialStopped(worst.id, "user"), replace(hop, outcome=Outcome(None, model="m"))]
    folder.journal().append([*journal[:cut], *stopped])
    with folder.lock():
        page = visit("search=asha")
        expect(page.locator("#counts")).to_contain_text("1 stopped, 2 waiting")
        expect(page.locator("#counts")).not_to_contain_text("paused")
        leader = min((t for t in state.trials if t.epochs), key=lambda trial: trial.score)
        expect(page.locator("#model")).to_have_text(
            f"Best stored model, not the leaderDownload trial {worst.id}Scores {worst.score:#.4g}. "
            f"Trial {leader.id} leads, but has no model until it ends."
        )


def test_a_large_search_costs_a_page_of_rows_and_then_only_its_changes(visit, site):
    journal, state = simulated(2000, 1, workers=1)
    writer, folder = folder_of(site.home, "large").journal(), folder_of(site.home, "large")
    writer.append(journal[:-20])
    with folder.lock():
        page = visit("search=large")
        expect(page.locator("#trials tbody tr")).to_have_count(ROWS)
        with page.expect_response(re.compile(r"/trials\?after=[1-9]")) as reply:
            writer.append(journal[-20:-1])
        assert 0 < reply.value.json()["total"] < 20
        expect(page.locator("#counts")).to_contain_text("2,000 completed")
        expect_rows(page, first_page(state.ranking()))
        ticks = "chart.data.datasets[0].data.length && chart.scales.y.ticks.map(t => t.label)"
        labels = from_chart(page, "curves", ticks)
        assert len(set(labels)) == len(labels) > 2  # though the best scores are all but equal


def test_trials_on_different_rows_have_a_winner_for_each_set_and_none_of_all(site, visit):
    def findings(params, hop):
        return {"row_set": f"set{params['width']}", "val_rows": 10 * params["width"]}

    state = written(site.home, "filtered", 12, 2, findings=findings)
    winners = {rows: ranking[0].id for rows, ranking in state.rankings().items()}
    summary = site.client.get("/searches/filtered").json()
    assert (summary["best_trial"], summary["best_trials"]) == (None, winners)
    assert "different rows" in site.client.get("/searches/filtered/model").text
    page = visit("search=filtered")
    for width in (8, 80, 256):
        figure = page.locator(f"#winner-{winners[f'set{width}']}")
        expect(figure).to_contain_text(f"Best on {10 * width:,} rows")
    expect(page.locator("#leader")).to_have_count(0)


def test_steps_show_during_the_first_epoch_and_only_while_it_is_trained(visit, site):
    journal, folder = stepping.run(), folder_of(site.home, "long")
    early, writer = stepping.until(journal, 30), folder.journal()
    losses = "chart.data.datasets[0]?.data.length == 6 && chart.data.datasets[0].data.at(-1).y"
    with folder.lock():
        writer.append(early)
        page = visit("search=long&trials=0")
        expect(row(page, 0)).to_contain_text(re.compile("50 / 200.*0.2000.*1 min 15 s"))
        expect(page.locator("#progress")).to_contain_text("25% of about 2 epochs, about 1 min 15 s")
        expect(page.locator("#selection")).to_contain_text("learning rate0.001")
        writer.append(stepping.until(journal, 32)[len(early) :])
        assert from_chart(page, "curves", losses) == 10 / 60
    expect(row(page, 0)).not_to_contain_text("/ 200")
    page.get_by_label("Curve", exact=True).select_option("epochs")
    expect(page.locator("#curves")).to_contain_text("No epoch has ended yet.")
