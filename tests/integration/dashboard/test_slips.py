"""What a hurried user does, and pages that could mislead one."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from cerebro import events
from cerebro.tune import hp_choice
from tests.faults import wait_until
from tests.integration.dashboard.journals import TREE, folder_of, simulated, written
from tests.integration.dashboard.reading import (
    button,
    expect_rows,
    from_chart,
    ids_in_table,
    press,
    row,
)
from tests.integration.serving import TOKEN, await_status, job, trials_of

BASES = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "bert-base-uncased",
]


@pytest.fixture(scope="module")
def varied(site):
    """Cross-validated trials. Those of width 8 have an accuracy of 0.83, as Keras gives it."""
    tree = TREE | {"base": hp_choice(BASES), "dropout": hp_choice([None, 0.5])}
    tree["layers"] = hp_choice([[8], [16, 32], [[1, 2], [3]]])
    journal, state = simulated(14, 1, tree, folds=2)
    for event in journal:
        if isinstance(event, events.HopFinished) and (logs := event.outcome.logs):
            width = state.trials[event.trial].params["width"]
            logs["val_accuracy"] = float(np.float32(0.83)) if width == 8 else 0.5
            logs |= {"val_wer": event.trial + event.fold / 2, "val_knack": event.trial % 5}
            logs["val_leaves"] = 42
    folder_of(site.home, "varied").journal().append(journal)
    return state.trials


def test_a_filter_takes_numbers_and_lists_as_people_write_them(visit, varied):
    page = visit("search=varied&sort=trial")
    for text, passes in {
        "val_accuracy>=0.83": lambda p: p["width"] == 8,
        "val_accuracy<0.83": lambda p: p["width"] != 8,
        "width=8, 80": lambda p: p["width"] != 256,
        "width=8 , 80, lr>0.001, completed": lambda p: p["width"] != 256 and p["lr"] > 0.001,
        "dropout=None": lambda p: p["dropout"] is None,
        "layers=[8],[16,32]": lambda p: p["layers"] != [[1, 2], [3]],
        "layers=[[1, 2], [3]], [8]": lambda p: p["layers"] != [16, 32],
        "status=failed, completed": lambda p: True,
        "status!=failed,stopped width=8": lambda p: p["width"] == 8,
        "val_accuracy>0.83": lambda p: False,
    }.items():
        page.get_by_label("Filter").fill(text)
        expect_rows(page, [trial.id for trial in varied if passes(trial.params)])
        expect(page.locator("#filter-problem")).to_be_empty()
    for card in ("curves", "selection"):
        expect(page.locator(f"#{card}")).to_contain_text("No trial passes the filter.")


def test_another_metric_has_its_own_folds_and_no_guessed_direction(visit, varied):
    page = visit("search=varied&metric=val_wer")
    expect_rows(page, range(14))
    expect(button(page, "val_wer over folds")).to_be_visible()
    expect(row(page, 3).locator(".folds")).to_have_text("3.000 to 3.500")
    assert from_chart(page, "folds", "chart.data.datasets[2].data.map(p => p.x)") == [1, 1.5]
    page = visit("search=varied&metric=val_knack&trials=1,2")
    expect(page.get_by_label("Direction")).to_have_value("")
    expect_rows(page, range(14))
    expect(page.locator("#selection")).not_to_contain_text("best")
    page.get_by_label("Direction").select_option("max")
    expect_rows(page, sorted(range(14), key=lambda trial: -(trial % 5)))


def test_a_count_has_no_decimals(visit, varied):
    page = visit("search=varied&metric=val_leaves")
    expect(row(page, 0).locator(".score")).to_have_text("42")


def test_long_names_that_begin_alike_are_told_apart(visit, varied):
    page = visit("search=varied")
    cells = page.locator("#trials td span[title*='-v2']")
    expect(cells.first).to_be_visible()
    assert cells.evaluate_all(
        "all => all.every(e => e.parentNode.scrollWidth <= e.parentNode.clientWidth)"
    )
    assert len(set(cells.all_inner_texts())) == 3
    scales = "Object.values(chart.scales).map(scale => scale.ticks.map(tick => tick.label))"
    (labels,) = (each for each in from_chart(page, "parallel", scales) if "L12" in str(each))
    assert len(set(filter(None, labels))) == 4


def test_an_opened_trial_comes_into_view_and_back_returns_to_a_comparison(visit, varied):
    page = visit("search=varied")
    page.set_viewport_size({"width": 960, "height": 600})
    expect(page.locator("#trials tbody tr")).to_have_count(len(varied))
    last = ids_in_table(page)[-1]
    row(page, last).locator(".epochs").click()
    expect(page.locator("#selection h2")).to_have_text(f"Trial {last}")
    expect(page.locator("#selection h2")).to_be_in_viewport()
    row(page, ids_in_table(page)[0]).get_by_role("checkbox").check()
    button(page, f"Open trial {last}").click()
    expect(page.locator("#selection h2")).to_have_text(f"Trial {last}")
    page.go_back()
    expect(page.locator("#selection h2")).to_have_text("Comparing 2 trials")


@pytest.fixture(scope="module")
def running(site):
    site.client.post("/searches", json=job("many", 10_000, 0.2, seed=list(range(6))))
    wait_until(lambda: any(trial["epochs"] for trial in trials_of(site.client, "many")), 300)
    yield lambda: trials_of(site.client, "many")
    site.client.post("/searches/many/stop")


def click_twice(page, target, between):
    """The two clicks of a double click, of which the first takes effect before the second."""
    target.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        between()


def test_a_double_click_acts_once(visit, running):
    page, posted = visit("search=many&sort=trial"), []
    page.set_viewport_size({"width": 960, "height": 700})
    page.on("request", lambda each: each.method == "POST" and posted.append(each.url[-8:]))
    resume = button(row(page, 1), "Resume trial 1")
    click_twice(page, button(row(page, 1), "Pause trial 1"), expect(resume).to_be_visible)
    button(row(page, 9), "Stop trial 9").click()
    dialog, url = page.get_by_role("dialog"), page.url
    click_twice(page, button(dialog, "Stop trial 9"), expect(dialog).to_be_hidden)
    expect(row(page, 9)).to_contain_text("stopped")
    assert (posted, page.url) == (["/1/pause", "s/9/stop"], url)
    assert [trial["id"] for trial in running() if trial["held"]] == [1]


def test_a_trial_that_gets_work_in_a_paused_search_says_what_it_waits_for(visit, site, running):
    site.client.post("/searches/many/trials/2/pause")
    site.client.post("/searches/many/pause")
    await_status(site.client, "many", "paused")
    page = visit("search=many&sort=trial")
    button(row(page, 2), "Resume trial 2").click()
    expect(page.locator("#toast")).to_contain_text("The whole search is paused")
    for verb, done in [("Extend", "extended"), ("Clone", "created")]:
        button(row(page, 2), f"{verb} trial 2").click()
        press(page, verb)
        expect(page.locator("#toast")).to_contain_text(f"{done}. The whole search is paused")


@pytest.fixture(scope="module")
def thrifty(site):
    """The trial that has lost its model, in a search that was submitted with `overwrite`."""
    order = job("thrifty", 1)
    order["search"] |= {"keep_models": 1, "overwrite": True}
    site.client.post("/searches", json=order)
    return 1 - await_status(site.client, "thrifty", "completed")["best_trial"]


def test_run_again_does_not_inherit_leave_to_overwrite(visit, thrifty):
    page = visit("search=thrifty")
    button(page, "Run again").click()
    text = page.get_by_role("textbox", name="Job")
    text.fill(text.input_value().replace("thrifty-again-1", "thrifty"))
    press(page, "Submit")
    expect(page.get_by_role("alert")).to_contain_text("is taken")


def test_a_discarded_trial_offers_only_what_needs_no_weights(visit, thrifty):
    page = visit(f"search=thrifty&trials={thrifty}")
    expect(page.locator("#selection")).to_contain_text("its model is gone")
    expect(page.locator("#selection .actions button")).to_have_text(["Clone"])
    button(row(page, thrifty), f"Clone trial {thrifty}").click()
    press(page, "Clone")
    expect(page.locator("#toast")).to_have_text("Trial 2 was created.")


@pytest.fixture(scope="module")
def failed(site):
    order = job("wrong", 1)
    order["data"] |= {"labels": ["sied"]}
    site.client.post("/searches", json=order)
    await_status(site.client, "wrong", "failed")


@pytest.mark.usefixtures("failed")
def test_resuming_a_search_whose_cause_remains_gives_the_cause(visit):
    page = visit("search=wrong")
    button(page, "Resume").click()
    expect(page.locator("#toast")).to_contain_text("has failed again")
    expect(page.locator("#toast")).to_contain_text("sied")


@pytest.mark.usefixtures("failed")
@pytest.mark.parametrize("name", ["twice", None])
def test_a_job_that_is_sent_again_after_a_lost_reply_is_one_search(visit, site, name):
    page, before = visit("search=wrong"), site.client.get("/searches").json()["total"]
    button(page, "Run again").click()
    text = page.get_by_role("textbox", name="Job")
    text.fill(json.dumps(json.loads(text.input_value()) | {"name": name}))
    page.route("**/api/v1/searches", lambda route: (route.fetch(), route.abort()), times=1)
    press(page, "Submit")
    expect(page.get_by_role("alert")).to_contain_text("No reply came")
    press(page, "Submit")
    expect(page.locator("h1")).to_contain_text(name or "grid-")
    assert site.client.get("/searches").json()["total"] == before + 1


@pytest.mark.usefixtures("failed")
def test_a_form_outlasts_a_new_token_and_an_old_link_signs_nobody_out(visit, site):
    written(site.home, "other", 1, 1)
    page = visit("search=wrong")
    expect(page.locator("h1")).to_have_text("wrong")
    second = page.context.new_page()
    second.goto(f"{site.origin}#token=old&search=other")
    expect(second.locator("h1")).to_have_text("other")
    second.close()
    button(page, "Run again").click()
    text = page.get_by_role("textbox", name="Job")
    text.fill(text.input_value().replace('"wrong"', '"kept"'))
    page.evaluate("localStorage.setItem('cerebro-token', 'of the server before')")
    page.get_by_role("dialog", name="Sign in").get_by_label("Token").fill(TOKEN)
    button(page, "Sign in").click()
    expect(page.get_by_role("dialog", name="Sign in")).to_be_hidden()
    press(page, "Submit")
    expect(page.locator("h1")).to_have_text("kept")
