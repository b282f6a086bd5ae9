"""The manual's PyTorch code, as it is written there."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHECK = '\nassert (scored["label__class"] == y).mean() > 0.9'


def block(page, language):
    (found,) = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return found


def run(script, folder):
    (folder / "search.py").write_text(script + CHECK)
    done = subprocess.run([sys.executable, "search.py"], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stderr if done.returncode else ""


def test_the_pages_search(tmp_path):
    assert run(block("docs/pytorch.md", "py"), tmp_path) == (0, "")


def test_the_readmes_builder_takes_the_place_of_kerass(tmp_path):
    script = re.sub(r".*import keras\n|from cerebro.keras.*", "", block("README.md", "python"))
    script = script.replace("x, y =", block("README.md", "py") + "x, y =")
    assert run(script.replace("result.keras()", "result.torch()"), tmp_path) == (0, "")
