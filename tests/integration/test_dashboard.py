"""The dashboard of a real server, in a real browser."""

import re
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.integration.serving import TOKEN, home_in, job, server, trials_of

MARKUP = "<img src=x onerror=document.title='run'>"


def test_a_user_watches_a_search_stops_one_trial_and_clones_another(tmp_path):
    expect.set_options(timeout=120_000)
    with server(home_in(tmp_path)) as (process, client), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(120_000)
        origin, requested, errors = f"http://127.0.0.1:{client.base_url.port}/", [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: line.type == "warning" and errors.append(line.text))

        def row(number):
            return page.locator(f'#trials tr[data-key="{number}"]')

        def press(verb):
            page.get_by_role("dialog").get_by_role("button", name=verb).click()

        page.goto(origin)
        page.get_by_label("Token").fill("wrong")
        press("Sign in")
        expect(page.get_by_role("alert")).to_have_text("That is not this server's token.")
        page.get_by_label("Token").fill(TOKEN)
        press("Sign in")
        expect(page.get_by_text("This store has no searches yet.")).to_be_visible()

        client.post("/searches", json=job("my points", 10_000, 0.2, note=["plain", MARKUP]))
        expect(page.locator("#curves .curve")).to_have_count(2)
        expect(page.locator("#timeline .hop").first).to_be_attached()
        line = page.locator('.curve[data-trial="0"] .line')
        expect(line).not_to_have_attribute("d", line.get_attribute("d"))

        row(1).click(position={"x": 10, "y": 10})
        expect(page.locator("#detail .error")).to_contain_text(f"cannot build {MARKUP}")
        expect(page.locator("#traceback")).to_contain_text("slow.py")
        expect(row(1)).to_contain_text(MARKUP)
        assert page.locator("main img").count() == 0

        row(2).get_by_role("button", name="Stop").click()
        expect(row(2)).to_contain_text("stopped")
        row(0).get_by_role("button", name="Clone").click()
        page.get_by_label("lr", exact=True).fill("fast")
        press("Clone")
        expect(page.get_by_role("alert")).to_contain_text("params.lr must be a finite number")
        page.get_by_label("lr", exact=True).fill("0.02")
        page.get_by_label("Epochs to train").fill("3")
        press("Clone")
        expect(row(4)).to_contain_text(re.compile("from 0.*completed.*0.02"))
        expect(page.locator('.curve[data-trial="4"]')).to_be_attached()
        page.screenshot(path=tmp_path / "dashboard.png")
        trials = trials_of(client, "my points")
        assert [t["status"] for t in trials] == [
            "running",
            "failed",
            "stopped",
            "failed",
            "completed",
        ]
        assert (trials[4]["parent"], trials[4]["params"]["lr"]) == (0, 0.02)

        page.get_by_role("button", name="lr", exact=True).click()
        ids = page.locator("#trials tbody td:first-child")
        expect(ids).to_have_text(["2", "3", "0", "1", "4 from 0"])
        page.get_by_role("button", name="Cancel search").click()
        press("Cancel search")
        expect(page.locator("#status")).to_have_text("stopped")
        with page.expect_download() as download:
            page.get_by_role("button", name=re.compile("Download trial")).click()
        assert download.value.path().read_bytes().startswith(b"PK")

        folds = job("folds", 2)
        folds["data"] |= {"validation": {"k": 3}}
        client.post("/searches", json=folds)
        page.get_by_role("link", name="folds").click()
        expect(page.locator("#status")).to_have_text("completed")
        expect(row(0)).to_contain_text(re.compile(r"\d to \d"))
        with page.expect_download() as download:
            page.get_by_role("button", name="Download fold 2").click()
        assert "-fold-2." in download.value.suggested_filename
        page.screenshot(path=tmp_path / "folds.png")
        assert errors == []
        assert all(url.removeprefix("blob:").startswith(origin) for url in requested)

        process.terminate()
        expect(page.get_by_text("The server does not answer.")).to_be_visible()
        browser.close()
