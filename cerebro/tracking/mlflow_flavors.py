"""A framework's own flavor in an MLflow model, which has the network without its columns.

Where that takes the framework itself, a child process writes it: the driver loads none, and a
trace in its exporter's thread would disturb the user's own.
"""

import pickle
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cerebro.errors import ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.training import frameworks
from cerebro.training.export.interface import gist

_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import write_network; write_network(*pickle.load(sys.stdin.buffer))"
)
_TIMEOUT_S = 600


def flavors_of(artifact: ModelArtifact, folder: Path, data: str) -> dict[str, dict[str, Any]]:
    """The settings of the framework's flavor by its name, once its files are in `folder`.

    The artifact is portable, and its parts are in the subfolder `data`. A ConfigError says why the
    model cannot have the flavor.
    """
    card = artifact.card
    if card.framework_name == "torch":
        _write_in_child(artifact, folder / "pytorch" / "model.pt2")
        return {"pytorch": {"model_data": "pytorch", "pytorch_version": version("torch")}}
    if card.framework_name != "keras":
        return {}
    if artifact.model_file is None:
        raise ConfigError(f"It has no .keras file. {card.unsaved}")
    if artifact.other_folds:
        data = "keras"
        _write_in_child(artifact, folder / data / "model.keras")
    versions = {"keras_version": version("keras"), "keras_backend": card.backend or "tensorflow"}
    return {"keras": {"data": data, "save_exported_model": False, **versions}}


def write_network(artifact: ModelArtifact, setup: frameworks.Setup, file: Path) -> None:
    """What the child does. If it fails, the last line that it prints says why."""
    try:
        frameworks.adopt(setup)
        frameworks.of_model(artifact).write_network(artifact, file)
    except Exception as error:
        sys.exit(f"\n{gist(error)}.")


def _write_in_child(artifact: ModelArtifact, file: Path) -> None:
    order = artifact, frameworks.setup_of([artifact.card.framework_name]), file
    file.parent.mkdir()
    try:
        subprocess.run(
            [sys.executable, "-P", "-c", _BOOT],
            input=pickle.dumps([*map(str, sys.path)]) + pickle.dumps(order),
            capture_output=True,
            timeout=_TIMEOUT_S,
            check=True,
        )
    except subprocess.CalledProcessError as failure:
        file.unlink(missing_ok=True)
        said = failure.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ConfigError(said or f"Its process ended with status {failure.returncode}.") from None
    except subprocess.TimeoutExpired:
        file.unlink(missing_ok=True)
        raise ConfigError(f"Writing it took over {_TIMEOUT_S} seconds.") from None
