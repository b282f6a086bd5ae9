"""The user's code counts by its source, which every version of Python reads alike."""

import linecache
import runpy

import pytest

from cerebro.usercode.digest import Digest

SCRIPT = '''
import dataclasses, enum, functools, typing
WIDTH = 8
@dataclasses.dataclass(frozen=True, order=True)
class Config:
    depth: int = 2
    names: list = dataclasses.field(default_factory=lambda: ["a"])
class Pair(typing.NamedTuple):
    left: int
    right: int = 1
class Kind(enum.IntEnum):
    A = 1
    def twice(self):
        return 2 * self
class Block:
    def __init__(self, n):
        self.sizes = [WIDTH * step for step in range(n) if step in {1, 2, 0}]
    @property
    def title(self):
        return f"{self.sizes!r:>{WIDTH}} wide"
    @staticmethod
    def __call__(x):
        return x * 2
@functools.cache
def cached():
    return 0
first, second = (lambda x: x + 1), (lambda x: lambda y: x - y)
def build(params):
    """Builds."""
    try:
        return Config(), Pair(0), Kind.A, Block(2), cached(), second
    except ValueError:
        return None
'''


def load(tmp_path, script):
    file = tmp_path / f"script{len(list(tmp_path.iterdir()))}.py"
    file.write_text(script)
    return runpy.run_path(str(file))


def digest(tmp_path, script):
    return Digest(load(tmp_path, script)["build"]).text


def test_every_python_gives_a_script_the_same_digest(tmp_path):
    assert digest(tmp_path, SCRIPT) == "e8b5a000e2e3ee4d"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("WIDTH = 8", "WIDTH = 9"),
        ("depth: int = 2", "depth: int = 3"),
        ('["a"]', '["b"]'),
        ("right: int = 1", "right: int = 0"),
        ("2 * self", "3 * self"),
        ("WIDTH * step", "WIDTH + step"),
        ("!r:>", "!r:<"),
        ("x * 2", "x * 2.0"),
        ("return 0", "return False"),
        ("x - y", "y - x"),
        ("cached(), second", "cached(), first"),
        ("except ValueError", "except KeyError"),
    ],
)
def test_what_the_code_says_counts(tmp_path, old, new):
    assert digest(tmp_path, SCRIPT.replace(old, new)) != digest(tmp_path, SCRIPT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("WIDTH = 8", "WIDTH = 8  # wide\n\n"),
        ('"""Builds."""', "# builds"),
        ("x * 2", "(\n x\n * 2)"),
        ("x + 1", "x + 100"),
    ],
)
def test_layout_and_unused_code_on_the_same_line_do_not(tmp_path, old, new):
    assert digest(tmp_path, SCRIPT.replace(old, new)) == digest(tmp_path, SCRIPT)


def test_a_file_that_was_edited_after_it_ran_does_not_stand_for_the_running_code(tmp_path):
    running, edited = load(tmp_path, SCRIPT)["build"], SCRIPT.replace("x * 2", "x * 3")
    (tmp_path / "script0.py").write_text(edited)
    assert Digest(running).text != digest(tmp_path, edited)


def test_a_notebooks_cell_counts_as_a_file_does(tmp_path, monkeypatch):
    lines = SCRIPT.splitlines(keepends=True)
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(SCRIPT), None, lines, "<cell 1>"))
    exec(compile(SCRIPT, "<cell 1>", "exec"), names := {"__name__": "__main__"})
    assert Digest(names["build"]).text == digest(tmp_path, SCRIPT)
