"""A real TensorBoard, in a real browser."""

import json
import shutil
import sys
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect, sync_playwright

from cerebro.tune import hp_choice
from tests.faults import wait_until
from tests.integration import servers
from tests.integration.test_mlflow import Interrupter
from tests.linear import linear
from tests.models import search


def test_curves_and_hparams_of_a_resumed_search_are_shown(numpy_backend, prepared, tmp_path):
    space, port = {"lr": hp_choice([0.5, 0.03125])}, servers.free_port()
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", f"{prepared.runs_path}/logs"]
    command += ["--host", "127.0.0.1", "--port", port, "--reload_interval", 1]

    def points(trial):
        query = f"data/plugin/scalars/scalars?run=s/{trial}&tag=val_loss"
        try:
            with urlopen(f"http://127.0.0.1:{port}/{query}") as reply:
                return [point[1:] for point in json.load(reply)]
        except OSError:
            return []

    with pytest.raises(KeyboardInterrupt):
        search(numpy_backend, prepared, linear, space, 5, name="s", loggers=[Interrupter()])
    with servers.serving(command, tmp_path / "log", port), sync_playwright() as playwright:
        assert wait_until(lambda: points(0) or points(1))
        result = search(numpy_backend, prepared, linear, space, 5, name="s")
        assert wait_until(lambda: len(points(0)) >= 5 <= len(points(1)))
        for trial in result.trials:
            assert points(trial.id) == [
                [n, pytest.approx(v)] for n, v in enumerate(trial.history["val_loss"])
            ]

        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 800})
        page.goto(f"http://127.0.0.1:{port}/#scalars")
        lines = page.locator("tf-scalar-card").first.locator(".line-plot path")
        expect(lines.first).to_be_visible(timeout=60_000)
        page.screenshot(path=tmp_path / "curves.png")
        page.get_by_role("tab", name="hparams").click()
        table = page.locator("tf-hparams-table-view")
        expect(table.get_by_text("0.031250")).to_be_visible(timeout=60_000)
        expect(table.get_by_text("val_loss")).to_be_visible()
        page.screenshot(path=tmp_path / "hparams.png")
        browser.close()
