"""The code in the README and in docs/, as it is written there."""

import json
import linecache
import os
import re
import subprocess
import sys
import tomllib
from contextlib import chdir
from pathlib import Path

import pytest

from cerebro.jobs import schema
from cerebro.jobs.spaces import space_of
from cerebro.storage import LocalStore
from cerebro.tune import GridSearch

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs" / "getting-started.md"
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if page != GUIDE]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def execute(source, title, names):
    """As a notebook runs a cell."""
    linecache.cache[title] = (len(source), None, source.splitlines(keepends=True), title)
    exec(compile(source, title, "exec"), names)


def test_the_readmes_search_runs_as_a_script(tmp_path):
    (script,) = blocks(ROOT / "README.md", "python")
    check = 'assert (scored["label__class"] == y).mean() > 0.9 and model.output_shape[1] == 10'
    (tmp_path / "search.py").write_text(script + check)
    run = subprocess.run([sys.executable, "search.py"], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


def test_the_readme_links_every_page_and_nothing_that_is_missing():
    links = set(re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text()))
    assert [link for link in links if not (ROOT / link).exists()] == []
    assert {f"docs/{page.name}" for page in (GUIDE, *PAGES)} - links == {"docs/index.md"}


@pytest.fixture(scope="module")
def guide(spark, tmp_path_factory):
    """The names that the guide defines."""
    names = {"__name__": "__main__"}
    with chdir(tmp_path_factory.mktemp("guide")):
        for number, source in enumerate(blocks(GUIDE, "python")):
            execute(source, f"<{GUIDE.name}, block {number}>", names)
    return names


def test_the_guide_finds_good_models_and_its_commands_work(guide):
    assert guide["accuracy"] > 0.85
    assert [trial.status for trial in guide["on_spark"].trials] == ["completed"] * 4
    folder = Path(guide["store"].prefix_path).parent
    (commands,) = (block for block in blocks(GUIDE, "sh") if block.startswith("cerebro"))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    shown = subprocess.check_output(["sh", "-ec", commands], cwd=folder, env=os.environ | path)
    assert b'Search "digits" is completed' in shown
    assert guide["keras"].saving.load_model(folder / "digits.keras").output_shape == (None, 10)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_a_pages_code_runs_after_the_guides(page, guide, backend, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    # A short search on warm workers stands in for the guide's.
    store, space = LocalStore("experiments"), {"lr": 0.01, "width": 16}
    search = GridSearch(backend, store, guide["build"], space, 1)
    names = guide | {"backend": backend, "store": store, "space": space, "search": search}
    if page.name == "results.md":
        names["result"] = search.fit(guide["df"])
    for number, source in enumerate(blocks(page, "python")):
        if "tcp://scheduler:8786" in source:
            address = request.getfixturevalue("dask_client").scheduler.address
            source = source.replace("tcp://scheduler:8786", address) + "client.close()"
        if "mlflow.set_tracking_uri" in source:
            request.addfinalizer(lambda: names["mlflow"].set_tracking_uri(None))
        source = source.replace('"pipeline"', repr(str(tmp_path / "pipeline")))  # Java has no chdir
        execute(source, f"<{page.name}, block {number}>", names)
    (trial,) = GridSearch(backend, store, names["build"], space, 1).fit(guide["df"]).trials
    assert trial.status == "completed"


def test_the_jobs_in_the_manual_are_sound():
    (job,) = blocks(ROOT / "docs/command-line.md", "toml")
    (body,) = re.findall(r"--json '(.*?)'", (ROOT / "docs/server.md").read_text(), re.DOTALL)
    for order in (schema.parse(tomllib.loads(job)), schema.Order.model_validate(json.loads(body))):
        assert set(space_of(order.space)) == {"lr", "width"}
