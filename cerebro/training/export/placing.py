"""Putting an export at its path: whole or not at all, and in place of nothing but another."""

import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cerebro.errors import ConfigError
from cerebro.training.export.interface import DESCRIPTION_FILE

_IN_FOLDER = f"assets.extra/{DESCRIPTION_FILE}"  # where a SavedModel may have files of any kind


@contextmanager
def place_export(path: Path, suffix: str) -> Iterator[Path]:
    """Gives a path with this suffix to write a file or a folder at, and moves that to `path`."""
    _require_free(path)
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".cerebro-", dir=target.parent) as scratch:
        new, old = Path(scratch, f"model{suffix}"), Path(scratch, "old")
        yield new
        _require_free(path)
        try:
            if target.exists() and (target.is_dir() or new.is_dir()):  # no rename replaces those
                target.rename(old)
            new.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def describe_folder(folder: Path, description: dict[str, Any]) -> None:
    """Adds the description to an export that is a folder, with the names of its files."""
    file = folder / _IN_FOLDER
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(description | {"files": sorted(_list_files(folder))}, indent=1))


def _require_free(path: Path) -> None:
    if path.exists() and not _is_replaceable(path):
        what = "holds files that are not an earlier export's" if path.is_dir() else "is no export"
        raise ConfigError(f"{path} exists, and {what}. Remove it, or give another path.")


def _is_replaceable(path: Path) -> bool:
    """Whether it is empty, or an export to which nobody has added."""
    with suppress(OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile):
        if path.is_dir():
            if not any(path.iterdir()):
                return True
            own = json.loads((path / _IN_FOLDER).read_text())["files"]
            return _list_files(path) <= {*own, _IN_FOLDER}
        if path.is_file() and path.stat().st_size:
            with zipfile.ZipFile(path) as archive:
                return f"extra/{DESCRIPTION_FILE}" in (
                    name.partition("/")[2] for name in archive.namelist()
                )
        return path.is_file()
    return False


def _list_files(folder: Path) -> set[str]:
    return {
        Path(parent, name).relative_to(folder).as_posix()
        for parent, _, names in os.walk(folder)
        for name in names
    }
