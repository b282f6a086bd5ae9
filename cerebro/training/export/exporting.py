"""Writing an export, checking it, and putting it in place."""

import os
from pathlib import Path

from cerebro.errors import ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.storage.addresses import is_uri
from cerebro.storage.open_store import OpenStore, PathLike
from cerebro.training import frameworks
from cerebro.training.export.checking import cases_of, check
from cerebro.training.export.interface import Interface
from cerebro.training.export.placing import placed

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
    framework = frameworks.of_model(artifact)
    if not isinstance(path, str | os.PathLike) or not str(path) or is_uri(str(path)):
        raise ConfigError(f"export takes a path on this machine; got {path!r}.")
    form, target = framework.export_form, Path(path).expanduser()
    if form and names_another_format(target, form.suffix):
        raise ConfigError(
            f"This model's export is {form.title}, so {target} would mislead. Name it "
            f"{target.with_suffix(form.suffix)}. The network alone, as {framework.file_suffix}, is "
            "written by the command: cerebro export STORE NAME -o "
            f"{target.with_suffix(framework.file_suffix)}"
        )
    interface = Interface.of(artifact, output_columns)
    with (
        placed(target, form.suffix if form else "") as partial,
        frameworks.loaded([framework.name]),
    ):
        cases = cases_of(interface, frameworks.predictor_of(artifact), store, prepared)
        written = framework.write_export(artifact, interface, partial)
        check(interface, written, cases, framework.tolerance(artifact))


def names_another_format(path: Path, suffix: str) -> bool:
    """Whether the path ends as some kind of model's file does, but not in `suffix`."""
    return path.suffix.lower() in _MODEL_SUFFIXES - {suffix}
