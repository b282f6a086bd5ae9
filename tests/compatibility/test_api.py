"""The API changes only on purpose."""

import inspect
import re
from pathlib import Path

from tests.compatibility import surface

ROOT = Path(__file__).parents[2]


def test_the_public_names_and_signatures_are_those_that_are_listed():
    listed = Path(__file__).with_name("api.txt").read_text().splitlines()
    assert surface.lines() == listed, (
        "Programs rely on every name, argument and default in api.txt. Give any break its upgrade "
        "step in CHANGELOG.md, and run: python -m tests.compatibility.surface > "
        "tests/compatibility/api.txt"
    )


def test_no_other_module_declares_public_names():
    files = (ROOT / "cerebro").rglob("*.py")
    declaring = {file.relative_to(ROOT) for file in files if "__all__ =" in file.read_text()}
    modules = sorted(file.parts[1].removesuffix(".py") for file in declaring)
    assert modules == ["__init__", *surface.MODULES]


def test_the_reference_has_every_name_and_each_has_a_docstring():
    page = (ROOT / "docs" / "reference.md").read_text()
    shown = set(re.findall(r"^\.\. \w+:: (?:\w+\.)*(\w+)", page, re.MULTILINE))
    values = {name.rpartition(".")[2]: value for name, value in surface.exported()}
    for name, value in (values | {kind.__name__: kind for kind in surface.GIVEN}).items():
        assert name in shown or value.__module__ == "cerebro.errors", f"reference.md lacks {name}"
        assert value.__doc__
        members = surface.members(value) if isinstance(value, type) else {}
        assert [n for n, m in members.items() if n[0] != "_" and not inspect.getdoc(m)] == []
