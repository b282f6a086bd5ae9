"""release.sh, on a copy of the project, against a package server on loopback."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration import servers

ROOT = Path(__file__).parents[2]


def git(folder, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=folder, text=True).strip()


@pytest.fixture
def project(tmp_path):
    """Its checks only leave a mark: the real ones are what is running this."""
    folder = tmp_path / "project"
    for name in git(ROOT, "ls-files").splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    (folder / ".ci/run").write_text(
        f"#!/bin/sh\necho ran >> {tmp_path}/checks\nexit ${{FAIL:-0}}\n"
    )
    git(folder, "init", "--quiet")
    git(folder, "config", "user.name", "test")
    git(folder, "config", "user.email", "test@localhost")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "All")
    return folder


@pytest.fixture
def release(project, tmp_path):
    (tmp_path / "packages").mkdir()
    port = servers.free_port()
    server = [sys.executable, "-m", "pypiserver", "run", "--host", "127.0.0.1", "--port", port]
    server += ["--disable-fallback", "-a", ".", "-P", ".", tmp_path / "packages"]
    settings = {"TWINE_REPOSITORY_URL": f"http://127.0.0.1:{port}", "VENV": sys.prefix}
    settings |= {"TWINE_USERNAME": "test", "TWINE_PASSWORD": "test"}
    settings["PIP_COMPILE"] = "0"  # compiling all of TensorFlow takes longer than importing it once

    def release(*arguments, **more):
        command, environment = [project / "release.sh", *arguments], os.environ | settings | more
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with servers.serving(server, tmp_path / "log", port):
        yield release


def test_it_refuses_a_bad_version_a_dirty_tree_a_used_tag_and_failed_checks(
    project, release, tmp_path
):
    git(project, "tag", "v1.0.0")
    for arguments, message in [
        (["1.0"], "like 1.2.3"),
        (["1.0.0"], "exists"),
        (["1.0.1", "-n"], "unknown"),
    ]:
        run = release(*arguments)
        assert (run.returncode, message in run.stderr) == (2, True)
    assert release("1.0.1", FAIL="3").returncode == 3
    (project / "stray").touch()
    assert "the tree has changes" in release("1.0.1", "--dry-run").stderr
    assert (git(project, "tag"), (tmp_path / "checks").read_text()) == ("v1.0.0", "ran\n")
    assert not list((tmp_path / "packages").iterdir())


@pytest.mark.timeout(1200)
def test_a_dry_run_does_all_but_tag_and_upload_and_a_release_does_those(project, release, tmp_path):
    # The release installs every dependency, so the dry run can borrow this environment's.
    borrowing = {"PIP_NO_DEPS": "1", "PIP_IGNORE_INSTALLED": "1"}
    borrowing["PYTHONPATH"] = os.pathsep.join(site.getsitepackages())
    for arguments, settings, tags, files in [
        (["--dry-run"], borrowing, "", 0),
        ([], {}, "v9.8.7", 2),
    ]:
        run = release("9.8.7", *arguments, **settings)
        assert run.returncode == 0, run.stdout + run.stderr
        assert 'Best of "rings"' in run.stdout
        assert (git(project, "tag"), git(project, "status", "--short")) == (tags, "")
        assert len(list((tmp_path / "packages").glob("cerebro_hopper-9.8.7*"))) == files
    assert '"9.8.7"' in git(project, "show", "v9.8.7:cerebro/__init__.py")
    assert (tmp_path / "checks").read_text() == "ran\n" * 2
