"""Installed as users install it, Cerebro runs the demo outside the checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def wheel(folder):
    shutil.copytree(ROOT / "cerebro", folder / "source" / "cerebro")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    subprocess.run([sys.executable, "-m", "build", "-o", folder, folder / "source"], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(("package", "java"), [(wheel, True), (git_url, False)])
def test_the_demo_runs_from_an_install(tmp_path, package, java):
    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--no-deps", package(tmp_path)], check=True)
    # The dependencies are borrowed from this environment; its own Cerebro is not on that path.
    packages = next((tmp_path / "venv").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert (packages / "cerebro" / "py.typed").exists()
    pages = "cerebro/server/dashboard"
    assert {f.name for f in (packages / pages).iterdir()} == {
        f.name for f in (ROOT / pages).iterdir()
    }

    environment = os.environ | ({} if java else {"JAVA_HOME": str(tmp_path / "no-java")})
    environment.pop("TF_CPP_MIN_LOG_LEVEL")
    demo = [python, shutil.copy(ROOT / "examples" / "digits.py", tmp_path)]
    run = subprocess.run(demo, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"Winner: .* accuracy ([\d.]+)%", run.stdout)[1]) > 90
    assert ("LocalBackend" in run.stdout) != java
    assert len(run.stderr.splitlines()) <= (10 if java else 0), "logs flood the terminal"
