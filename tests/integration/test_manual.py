"""The Keras code, the commands and the jobs in the manual. `-k jobs.md` runs one page."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cli.running import example_job
from tests.integration import servers
from tests.manual.blocks import GUIDE, PAGES, README, jobs_name, runnable
from tests.manual.names import GuideNames

LANGUAGES = ("python", "sh", "toml")
# CI has installed already, and tests/manual checks what pip and make are asked for.
SHELL = """
pip() { :; }
make() { :; }
curl() { command curl --fail-with-body --noproxy '*' "$@"; }
"""
SERVER = re.compile(r"^((?:cerebro serve|tensorboard) [^#\n]*)", re.MULTILINE)


class Reader:
    """Follows a page from top to bottom, in the current folder."""

    def __init__(self, names, request):
        self.names, self.printed = names, ""
        self._request, self._servers, self._port = request, ExitStack(), servers.free_port()
        request.addfinalizer(self._servers.close)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._environment = {"PATH": path, "CEREBRO_TOKEN": "test-token"}

    def follow(self, page):
        for block in runnable(page, *LANGUAGES):
            if block.language == "toml":
                self._check_job(block)
            elif block.file_name:
                Path(block.file_name).write_text(block.source)
            elif block.language == "sh":
                self._run_shell(block.source)
            else:
                self._run_python(block)

    def _run_python(self, block):
        source = block.source.replace('"pipeline"', repr(str(Path.cwd() / "pipeline")))  # for Java
        if "tcp://scheduler:8786" in source:
            address = self._request.getfixturevalue("dask_client").scheduler.address
            source = source.replace("tcp://scheduler:8786", address)
            self._request.addfinalizer(lambda: self.names["client"].close())
        if "mlflow.set_tracking_uri" in source:
            self._request.addfinalizer(lambda: self.names["mlflow"].set_tracking_uri(None))
        replace(block, source=source).execute(self.names)

    def _check_job(self, block):
        """Dry-run a whole job, unless the page runs it itself."""
        if name := jobs_name(block):
            Path(name).write_text(block.source)
            if not any(f"run {name}" in each.source for each in runnable(block.page, "sh")):
                self._run_shell(f"cerebro run {name} --dry-run")

    def _run_shell(self, source):
        if "digits" in source and isinstance(self.names, GuideNames):
            self.names.search_digits()
        script = SHELL + source.replace(":8642", f":{self._port}")
        if SERVER.search(source):
            script = SERVER.sub(rf"exec \1 --port {self._port} ", script)
            self._servers.close()
            arguments = ["sh", "-ec", script], Path.cwd() / "server.log", self._port
            self._servers.enter_context(servers.serving(*arguments, **self._environment))
            return
        environment = os.environ | self._environment
        done = subprocess.run(
            ["sh", "-ec", script], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, source + done.stdout[-3000:] + done.stderr[-3000:]
        self.printed += done.stdout


def write_the_files_that_pages_name(folder):
    example_job(folder)
    light, temperature = np.random.default_rng(0).normal(size=(2, 200))
    rooms = {"Temperature": temperature, "Light": light, "Occupancy": (light > 0).astype(int)}
    pd.DataFrame(rooms).to_csv(folder / "train.csv", index=False)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [README], ids=lambda page: page.name)
def test_the_readmes_search_runs_as_a_script(page):
    (block,) = runnable(page, "python")
    check = 'assert (scored["label__class"] == y).mean() > 0.9 and model.output_shape[1] == 10'
    Path("search.py").write_text(block.source + check)
    run = subprocess.run([sys.executable, "search.py"], capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("page", [GUIDE], ids=lambda page: page.name)
def test_the_guide_finds_good_models_and_its_commands_work(page, request):
    reader = Reader(names := {"__name__": "__main__"}, request)
    reader.follow(page)
    assert names["accuracy"] > 0.85
    assert [trial.status for trial in names["on_spark"].trials] == ["completed"] * 4
    assert 'Search "digits" is completed' in reader.printed
    assert names["keras"].saving.load_model("digits.keras").output_shape == (None, 10)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in (README, GUIDE) and runnable(page, *LANGUAGES)],
    ids=lambda page: page.name,
)
def test_a_page_runs_after_the_guide(page, tmp_path, request):
    if runnable(page, "sh", "toml"):
        write_the_files_that_pages_name(tmp_path)
    names = GuideNames("python", request)
    builder = names["build"]
    Reader(names, request).follow(page)
    if names["build"] is not builder:
        names.check_builder()
