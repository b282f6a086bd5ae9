"""Keras's `Serving`. Its methods import Keras only when they need it."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cerebro.errors import ConfigError
from cerebro.keras.backends import choice
from cerebro.models.artifact import Member, ModelArtifact
from cerebro.models.card import ModelCard
from cerebro.models.predictor import JointForward
from cerebro.models.signature import Signature
from cerebro.training import frameworks
from cerebro.training.export.interface import Interface, LoadedExport
from cerebro.training.serving.base import ExportForm, LoadedMember, Serving


class KerasServing(Serving):
    """A network is a `.keras` file, and an export is a SavedModel."""

    file_suffix = ".keras"
    export_form = ExportForm("a SavedModel's folder", "")

    def prefer(self, card: ModelCard) -> None:
        choice.prefer(str(card.backend))

    def load(self, member: Member) -> LoadedMember:
        from cerebro.keras.stored.loading import LoadedKeras

        return LoadedKeras(member)

    def combine(
        self, models: Sequence[Any], signatures: Sequence[Signature], weights: Sequence[float]
    ) -> Any:
        from cerebro.keras.stored.averaging import combine

        return combine(models, signatures, weights)

    def join_forwards(self, loaded: Sequence[Any]) -> JointForward | None:
        from cerebro.keras.stored.sharing import join_forwards

        return join_forwards(loaded)

    def pack(self, member: Member, strict: bool) -> Member:
        from cerebro.keras.stored.saving import pack

        return pack(member, strict)

    def digest_preprocessing(self, estimator: Any, signature: Signature) -> str:
        from cerebro.keras.stored.internals import KerasPickler

        return KerasPickler(signature).digest(estimator.transformation_fn)

    def join_files(self, artifact: ModelArtifact) -> bytes:
        frameworks.named("keras").load()
        from cerebro.keras.stored.saving import join_archives

        return join_archives(artifact)

    def release_file(self, content: bytes, description: str) -> bytes:
        from cerebro.keras.stored.archives import strip_training

        return strip_training(content, description)

    def write_network(self, artifact: ModelArtifact, path: Path) -> None:
        from cerebro.keras.stored.archives import names_any

        archive = self.dump_network(artifact)
        if names_any(archive, ["__lambda__"]):
            raise ConfigError("Its .keras file would hold a lambda, with all that that encloses.")
        path.write_bytes(archive)

    def write_export(self, loaded: Sequence[Any], interface: Interface, path: Path) -> LoadedExport:
        if importlib.util.find_spec("tensorflow") is None:
            raise ConfigError("Writing a SavedModel needs TensorFlow: pip install tensorflow")
        from cerebro.keras.stored.saved_model import write

        return write(loaded, interface, path)
