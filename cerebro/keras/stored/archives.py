"""Reading and rewriting a `.keras` file, without loading Keras."""

import io
import json
import zipfile
from typing import Any

import h5py  # type: ignore[import-untyped]

from cerebro.training.export.interface import DESCRIPTION_FILE

_CONFIG, _WEIGHTS = "config.json", "model.weights.h5"


def strip_training(archive: bytes, description: str) -> bytes:
    """Removes every model's optimizer, loss and metrics from the file, and adds a description."""
    stripped = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(stripped, "w") as new:
        for entry in old.infolist():
            content = old.read(entry)
            if entry.filename == _CONFIG:
                content = json.dumps(json.loads(content, object_hook=_uncompile)).encode()
            elif entry.filename == _WEIGHTS:
                content = _drop_optimizers(content)
            new.writestr(entry, content)
        new.writestr(zipfile.ZipInfo(DESCRIPTION_FILE), description)
    return stripped.getvalue()


def names_any(archive: bytes, names: list[str]) -> bool:
    """Whether the file's architecture has any of these names of classes or functions."""
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        config = files.read(_CONFIG).decode()
    return any(json.dumps(name) in config for name in names)


def _uncompile(config: dict[str, Any]) -> dict[str, Any]:
    config.pop("compile_config", None)
    return config


def _drop_optimizers(weights: bytes) -> bytes:
    """Copies all but the optimizers, since HDF5 keeps the bytes of what is deleted."""
    copied = io.BytesIO()
    with h5py.File(io.BytesIO(weights)) as old, h5py.File(copied, "w") as new:

        def copy(path: str, item: Any) -> None:
            if any(part.endswith("optimizer") for part in path.split("/")):
                return
            if isinstance(item, h5py.Group):
                new.create_group(path).attrs.update(item.attrs)
            else:
                old.copy(item, new, path)

        old.visititems(copy)
    return copied.getvalue()
