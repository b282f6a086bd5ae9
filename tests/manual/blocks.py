"""The code blocks of the README and of docs/. docs/developing/testing.md says how each runs."""

import linecache
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README, GUIDE = ROOT / "README.md", ROOT / "docs" / "getting-started.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    source: str
    why_not_run: str | None

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        """The file that its first line names, as `# model.py` does."""
        named = re.match(r"# ([\w-]+\.(?:py|toml|sh))\n", self.source)
        return named and named[1]

    def execute(self, names):
        """Run it as a notebook runs a cell."""
        title, lines = f"<{self}>", self.source.splitlines(keepends=True)
        linecache.cache[title] = (len(self.source), None, lines, title)
        exec(compile(self.source, title, "exec"), names)


def blocks_of(page):
    """Also those that are indented, or that name no language."""
    found = []
    for before, token in pairwise(MarkdownIt().parse("# Start\n" + page.read_text())):
        if token.type in ("fence", "code_block"):
            excuse = re.fullmatch(r"<!-- not run: (.+) -->", before.content.strip())
            found.append(Block(page, token.map[0], token.info, token.content, excuse and excuse[1]))
    return found


def runnable(page, *languages):
    return [b for b in blocks_of(page) if b.language in languages and not b.why_not_run]


def imports_of(page):
    """The import statements of a page's Python, in both frameworks."""
    sources = (block.source for block in runnable(page, "python", "py"))
    return re.findall(r"^(?:import|from) .*", "".join(sources), re.MULTILINE)


def jobs_name(block):
    """The file for a TOML block that is a whole job, and None for a part of one."""
    is_whole = re.search(r"^estimator =", block.source, re.MULTILINE)
    return (block.file_name or "this-job.toml") if is_whole else None
