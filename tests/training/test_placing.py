"""An export takes its path whole or not at all, and replaces nothing but another."""

import zipfile
from pathlib import Path

import pytest

from cerebro.errors import ConfigError
from cerebro.training.export.placing import describe_folder, place_export


def write_folder(path, text):
    with place_export(path, "") as partial:
        (partial / "variables").mkdir(parents=True)
        (partial / "variables" / text).write_text(text)
        describe_folder(partial, {})


def write_archive(path, text):
    with place_export(path, ".pt2") as partial, zipfile.ZipFile(partial, "w") as archive:
        archive.writestr("model/extra/cerebro.json", text)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("first", [write_folder, write_archive])
@pytest.mark.parametrize("second", [write_folder, write_archive])
def test_an_earlier_export_is_replaced_whole(tmp_path, first, second):
    first(tmp_path / "best", "old")
    second(tmp_path / "best", "new")
    left = b"".join(contents(tmp_path).values())
    assert (b"new" in left, b"old" in left) == (True, False)
    assert list(tmp_path.iterdir()) == [tmp_path / "best"]


@pytest.mark.parametrize("path", ["notes.txt", "project", "added", "other.pt2"])
def test_nothing_else_is_replaced(tmp_path, path):
    write_folder(tmp_path / "added", "old")
    (tmp_path / "project").mkdir()
    for file in ("notes.txt", "project/saved_model.pb", "added/variables/notes.txt"):
        (tmp_path / file).write_text("mine")
    with zipfile.ZipFile(tmp_path / "other.pt2", "w") as archive:
        archive.writestr("model/version", "1")
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match="Remove it, or give another path"):
        write_folder(tmp_path / path, "new")
    assert contents(tmp_path) == before


def test_a_failure_at_the_last_step_leaves_the_earlier_export(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    write_folder(tmp_path / "best", "old")
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_folder(tmp_path / "best", "new")
    assert contents(tmp_path) == before


def test_a_link_goes_on_pointing_at_the_export(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "latest").symlink_to("1")
    write_folder(tmp_path / "latest", "new")
    assert (tmp_path / "latest").is_symlink()
    assert (tmp_path / "1/variables/new").is_file()
