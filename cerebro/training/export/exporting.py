"""Writing an export, checking it, and putting it in place."""

import os
from collections.abc import Sequence
from pathlib import Path

from cerebro.errors import ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.models.stored_model import StoredModel
from cerebro.storage.addresses import is_uri
from cerebro.storage.open_store import OpenStore, PathLike
from cerebro.training import frameworks
from cerebro.training.export.checking import check, make_cases
from cerebro.training.export.interface import Interface
from cerebro.training.export.placing import place_export
from cerebro.training.serving.members import find_serving, load_members, make_predictor

_MODEL_SUFFIXES = {".keras", ".h5", ".hdf5", ".pb", ".tflite", ".onnx", ".pkl", ".zip"}
_MODEL_SUFFIXES |= {".safetensors", ".pt", ".pth", ".pt2"}


def export(
    artifact: ModelArtifact,
    output_columns: list[str] | None,
    path: PathLike,
    store: OpenStore,
    prepared: str,
) -> None:
    """Exports a model. `prepared` is a folder in the store, with rows to check it by."""
    artifact.card.require_columns("export")
    serving = find_serving(artifact)
    form, target = serving.export_form, _check_path("export", path)
    if form and names_another_format(target, form.suffix):
        raise ConfigError(
            f"This model's export is {form.title}, so {target} would mislead. Name it "
            f"{target.with_suffix(form.suffix)}. The network alone, as {serving.file_suffix}, is "
            "written by the command: cerebro export STORE NAME -o "
            f"{target.with_suffix(serving.file_suffix)}"
        )
    interface = Interface.of(artifact, output_columns)
    with (
        place_export(target, form.suffix if form else "") as partial,
        frameworks.loaded([artifact.card.framework]),
    ):
        loaded = load_members(artifact)
        cases = make_cases(artifact, interface, make_predictor(artifact, loaded), store, prepared)
        tolerance = max(member.find_tolerance() for member in loaded)
        check(interface, serving.write_export(loaded, interface, partial), cases, tolerance)


def save_pretrained(models: Sequence[StoredModel], path: PathLike) -> None:
    """Writes a trial's model as the folder that `from_pretrained` loads."""
    serving = frameworks.named(models[0].card().framework).serving
    if not serving.is_pretrained(models[0]):
        raise ConfigError(
            "save_pretrained needs a trial whose model is itself one of transformers or peft, and "
            "was stored by this release. Use export; or take that part from the module that "
            ".torch() gives, and call its own save_pretrained."
        )
    if len(models) > 1:
        raise ConfigError(
            f"The trial averages {len(models)} folds, and from_pretrained loads one model. Train "
            "one on all rows, and save that: result.refit(data).save_pretrained(path)"
        )
    serving.write_pretrained(models[0], _check_path("save_pretrained", path))


def _check_path(method: str, path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not str(path) or is_uri(str(path)):
        raise ConfigError(f"{method} takes a path on this machine; got {path!r}.")
    return Path(path).expanduser()


def names_another_format(path: Path, suffix: str) -> bool:
    """Whether the path ends as some kind of model's file does, but not in `suffix`."""
    return path.suffix.lower() in _MODEL_SUFFIXES - {suffix}
