"""What can be told of the manual's code without running it. `-v` lists what is never run."""

import ast
import json
import re
import subprocess
import tomllib

import pytest
import yaml

from cerebro.jobs import schema
from cerebro.jobs.spaces import make_space
from tests.manual.blocks import PAGES, README, ROOT, blocks_of, jobs_name

BLOCKS = [block for page in PAGES for block in blocks_of(page)]
NOT_CODE = {"text", "bibtex", "{toctree}", "{eval-rst}"}


def parse_shell(block):
    """Also check what `pip` and `make` are asked for, since the manual's tests run neither."""
    subprocess.run(["sh", "-n"], input=block.source, text=True, check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r'"(?:\.|cerebro-hopper)\[(.*?)\]"', block.source):
        assert set(extras.split(",")) <= project["optional-dependencies"].keys()
    for target in re.findall(r"^make (\S+)", block.source, re.MULTILINE):
        subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)


def parse_job(block):
    """A part of a job is laid over the example's."""
    job = tomllib.loads(block.source)
    if not jobs_name(block):
        example = tomllib.loads((ROOT / "examples/job/job.toml").read_text())
        tables = {key: example[key] | job[key] for key in ("data", "search") if key in job}
        job = example | job | tables
    assert make_space(schema.parse(job).space)


PARSERS = {
    "python": lambda block: ast.parse(block.source),
    "py": lambda block: ast.parse(block.source),
    "sh": parse_shell,
    "toml": parse_job,
    "json": lambda block: json.loads(block.source),
    "yaml": lambda block: yaml.safe_load(block.source),
}


@pytest.mark.parametrize(
    "block",
    [block for block in BLOCKS if block.language not in NOT_CODE],
    ids=lambda block: (
        f"{block} (not run: {block.why_not_run})" if block.why_not_run else str(block)
    ),
)
def test_a_block_is_sound_in_a_language_that_the_tests_know(block):
    assert block.language in PARSERS
    PARSERS[block.language](block)


def test_no_program_passes_for_text():
    code = re.compile(r"^(import \w|from \S+ import |def \w|cerebro \w|\w+ = \S+\()", re.MULTILINE)
    assert [str(b) for b in BLOCKS if b.language == "text" and code.search(b.source)] == []


def test_blocks_are_found_however_they_are_written(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```sh\nls\n```\n\n- Item\n\n  <!-- not run: no cluster -->\n  ~~~py\n  # a.py\n  ~~~\n"
        "\nText\n\n    indented\n"
    )
    found = [(b.line, b.language, b.why_not_run, b.file_name) for b in blocks_of(page)]
    assert found == [(1, "sh", None, None), (8, "py", "no cluster", "a.py"), (14, "", None, None)]


def test_the_readme_links_every_page_and_nothing_that_is_missing():
    links = set(re.findall(r"\]\(([^)#]+)", README.read_text()))
    assert [link for link in links if not (ROOT / link).exists()] == []
    pages = {str(page.relative_to(ROOT)) for page in PAGES}
    assert pages - links == {"README.md", "docs/index.md"}
