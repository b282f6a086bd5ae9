"""Keras as a `Framework`. Its methods import Keras only when they need it."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cerebro.errors import ConfigError
from cerebro.keras import backends
from cerebro.keras.backends import choice
from cerebro.keras.estimator import Estimator
from cerebro.keras.session import Registry, Session, global_settings
from cerebro.layout import Layout
from cerebro.models.artifact import ModelArtifact, PredictingParts
from cerebro.models.card import ModelCard
from cerebro.models.predictor import Forward
from cerebro.models.signature import Signature
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.export.interface import Interface, LoadedExport
from cerebro.training.export.network import describe_network
from cerebro.training.framework import Environment, ExportForm, Framework, Weight
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.trial_model import TrialModel
from cerebro.usercode.quiet import quiet_import
from cerebro.usercode.surroundings import Setting

_BACKEND = "keras_backend"


class Keras(Framework):
    """Keras 3, on TensorFlow or JAX."""

    name, estimator, file_suffix = "keras", Estimator, ".keras"
    export_form = ExportForm("a SavedModel's folder", "")

    def environment(self) -> Environment:
        _require_keras()
        return {_BACKEND: choice.chosen_backend()}

    def settings(self) -> Session:
        return Session.current()

    def registrations(self) -> Registry:
        return Registry.current()

    def adopt(self, environment: Environment) -> None:
        _require_keras()
        choice.adopt(environment[_BACKEND])

    def prefer(self, card: ModelCard) -> None:
        choice.prefer(card.backend or choice.DEFAULT)

    def check_replay(self, fingerprint: Mapping[str, str]) -> None:
        then, now = fingerprint.get(_BACKEND, choice.DEFAULT), choice.chosen_backend()
        if then != now:
            raise ConfigError(
                f"The search ran on {then}, and Keras's backend is now {now}, which draws other "
                f"random numbers. To replay it, set KERAS_BACKEND={then}."
            )

    def load(self) -> None:
        _require_keras()
        with quiet_import():
            backends.current()
            import cerebro.keras.trial_model  # noqa: F401

    @contextmanager
    def contained(self) -> Iterator[None]:
        from cerebro.keras.building import contained

        with contained():
            yield

    def global_settings(self) -> Mapping[str, Setting]:
        return global_settings() | backends.current().global_settings()

    @contextmanager
    def building(self, seed: int) -> Iterator[None]:
        from cerebro.keras.internals import start_afresh

        start_afresh(seed)
        try:
            yield
        except ImportError as error:
            if "requires TensorFlow" not in str(error):
                raise
            raise ConfigError(
                f"{str(error).partition('. ')[0]}, and Keras's backend is "
                f"{choice.chosen_backend()}. Set KERAS_BACKEND=tensorflow, or turn the column "
                "into numbers before the search."
            ) from error

    def estimator_of(self, built: Any) -> Estimator | None:
        import keras

        if not isinstance(built, keras.Model):
            return None
        if not built.compiled:
            raise ConfigError(
                f"The builder returned {type(built).__name__} uncompiled, but it must return a "
                "compiled model or a cerebro.keras.Estimator. Call model.compile first, or end it "
                "with: return Estimator(model=model, optimizer=..., loss=...)"
            )
        return Estimator(model=built)

    def trial_model(
        self, estimator: Any, layout: Layout, num_epochs: int, sharing: Sharing
    ) -> TrialModel:
        from cerebro.keras.trial_model import KerasTrialModel

        return KerasTrialModel(estimator, layout, num_epochs, sharing)

    def initial_weights(self, estimator: Any, layout: Layout) -> list[Weight]:
        from cerebro.keras.binding import bind
        from cerebro.keras.building import compiled

        bind(compiled(estimator), layout)
        return [Weight(np.asarray(w.numpy()), w.trainable) for w in estimator.model.weights]

    def load_model(self, artifact: ModelArtifact) -> Any:
        self.load()
        from cerebro.keras.stored.loading import load_model

        return load_model(artifact)

    def tolerance(self, artifact: ModelArtifact) -> float:
        from cerebro.keras.stored.checking import tolerance_of

        return tolerance_of(self.load_model(artifact))

    def forward(self, artifact: ModelArtifact) -> Forward:
        self.load()
        from cerebro.keras.stored.predicting import KerasForward

        return KerasForward(artifact)

    def evaluator(self, artifact: ModelArtifact) -> Evaluator:
        self.load()
        from cerebro.keras.stored.predicting import evaluator_of

        return evaluator_of(artifact)

    def averaging(self, models: Sequence[Any], signatures: Sequence[Signature]) -> Any:
        from cerebro.keras.stored.averaging import averaging

        with self.contained():
            return averaging(models, signatures)

    def predicting_parts(self, artifact: ModelArtifact, strict: bool) -> PredictingParts:
        from cerebro.keras.stored.standalone import predicting_parts

        return predicting_parts(artifact, strict)

    def digest_preprocessing(self, estimator: Any, signature: Signature) -> str:
        from cerebro.keras.stored.internals import KerasPickler

        return KerasPickler(signature).digest(estimator.transformation_fn)

    def release_file(self, content: bytes, signatures: Sequence[Signature]) -> bytes:
        from cerebro.keras.stored.archives import strip_training

        return strip_training(content, describe_network(signatures))

    def exported(self, artifact: ModelArtifact) -> bytes:
        if artifact.other_folds:
            for fold in artifact.members:
                super().exported(fold)  # which refuses one that has no sound file
            self.load()
            from cerebro.keras.stored.averaging import averaged_archive

            signatures = [member.card.signature for member in artifact.members]
            return self.release_file(averaged_archive(artifact), signatures)
        archive = super().exported(artifact)
        self.load()
        from cerebro.keras.stored.loading import check_archive

        check_archive(artifact, archive)
        return archive

    def write_export(
        self, artifact: ModelArtifact, interface: Interface, path: Path
    ) -> LoadedExport:
        if importlib.util.find_spec("tensorflow") is None:
            raise ConfigError("Writing a SavedModel needs TensorFlow: pip install tensorflow")
        from cerebro.keras.stored.saved_model import write

        return write(artifact, interface, path)

    def write_network(self, artifact: ModelArtifact, path: Path) -> None:
        from cerebro.keras.stored.archives import names_any

        archive = self.exported(artifact)
        if names_any(archive, ["__lambda__"]):
            raise ConfigError("Its .keras file would hold a lambda, with all that that encloses.")
        path.write_bytes(archive)

    def requirements(self, card: ModelCard) -> list[str]:
        return ["keras", card.backend or choice.DEFAULT]


def _require_keras() -> None:
    if importlib.util.find_spec("keras") is None:
        raise ConfigError('Keras needs an extra: pip install "cerebro-hopper[keras]"')


FRAMEWORK = Keras()
