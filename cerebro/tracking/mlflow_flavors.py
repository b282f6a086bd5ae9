"""A framework's own flavor in an MLflow model, which has the network without its columns."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from cerebro.errors import ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.models.card import ModelCard
from cerebro.training.export.interface import gist
from cerebro.training.serving.members import find_serving, require_one_input
from cerebro.training.serving.standalone import make_standalone

_FILES = {"torch": "pytorch/model.pt2", "keras": "keras/model.keras"}


def describe_flavors(card: ModelCard) -> dict[str, dict[str, Any]]:
    """The settings of the framework's flavor, by its name."""
    if card.framework == "torch":
        return {"pytorch": {"model_data": "pytorch", "pytorch_version": version("torch")}}
    if card.framework != "keras":
        return {}
    versions = {"keras_version": version("keras"), "keras_backend": card.backend}
    return {"keras": {"data": "keras", "save_exported_model": False, **versions}}


def make_forms(artifact: ModelArtifact, folder: Path) -> tuple[ModelArtifact, str | None]:
    """Writes the flavor's file in `folder`. Gives the standalone model, and why there is no file.

    A child process calls this: the driver loads no framework, and a trace in its exporter's thread
    would disturb the user's own.
    """
    standalone = make_standalone(artifact)
    if name := _FILES.get(artifact.card.framework):
        (folder / name).parent.mkdir()
        try:
            require_one_input(artifact)
            find_serving(artifact).write_network(artifact, folder / name)
        except ConfigError as error:
            return standalone, str(error)
        except Exception as error:  # a user's module may raise anything
            return standalone, f"{gist(error)}."
    return standalone, None
