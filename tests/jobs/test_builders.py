import subprocess
import sys

MODEL = """
import logging, os, sys, warnings
warnings.warn("a warning")
logging.warning("a log line")
print("a print", file=sys.stderr)
os.write(2, b"native chatter")
def build(params):
    logging.warning("a later line")
"""


def test_what_a_module_says_as_it_is_imported_is_heard(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    script = "import pathlib; from cerebro.jobs.builders import load_builder; "
    script += "load_builder('model.py:build', pathlib.Path.cwd())({})"
    said = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    for words in ("a warning", "a log line", "a print", "a later line"):
        assert words in said.stderr
    assert "chatter" not in said.stderr
