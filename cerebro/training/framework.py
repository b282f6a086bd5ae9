"""`Framework`: what Cerebro asks of Keras, or of any other library that trains models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.layout import Layout
from cerebro.models.artifact import ModelArtifact, PredictingParts
from cerebro.models.card import ModelCard
from cerebro.models.check_rows import TOLERANCE
from cerebro.models.predictor import Forward
from cerebro.models.signature import Signature
from cerebro.training.estimator import BaseEstimator
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.export.interface import Interface, LoadedExport, refusal
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.trial_model import TrialModel
from cerebro.usercode.code import GlobalState
from cerebro.usercode.surroundings import Setting

Environment = Mapping[str, str]
"""What must be decided before a framework's library is imported, such as Keras's backend."""


class Weight(NamedTuple):
    """One of a model's weights, as its builder made it."""

    value: Array
    trainable: bool


class ExportForm(NamedTuple):
    """The kind of file or folder that a framework's exports are."""

    title: str
    suffix: str


class Framework(ABC):
    """A library that trains models. `frameworks.named` finds each by its name.

    The driver makes one too, so its module must not import the library. The first three methods
    run there, and must not load it either.
    """

    name: str
    estimator: type[BaseEstimator]
    file_suffix: str
    """Of the file, named "model", in which the library saves a model."""
    export_form: ExportForm | None = None
    """What `write_export` writes, if the framework has that."""

    def environment(self) -> Environment:
        """This process's. It is part of a search's fingerprint, and every worker adopts it."""
        return {}

    def settings(self) -> GlobalState | None:
        """What the user's script has set in the library. It counts as part of the builder."""
        return None

    def registrations(self) -> GlobalState | None:
        """The user's own objects that the script has registered with the library."""
        return None

    def adopt(self, environment: Environment) -> None:  # noqa: B027
        """Makes the driver's environment this process's, before the library is loaded."""

    def prefer(self, card: ModelCard) -> None:  # noqa: B027
        """Chooses the environment that a model was trained in, unless the user has chosen one."""

    def check_replay(self, fingerprint: Mapping[str, str]) -> None:  # noqa: B027
        """Refuses to replay a search in an environment that would give other results."""

    def load(self) -> None:  # noqa: B027
        """Imports the library."""

    def contained(self) -> AbstractContextManager[object]:
        """Within this, building and training leave the process's global state as it was."""
        return nullcontext()

    def global_settings(self) -> Mapping[str, Setting]:
        """The library's process-wide settings, of which each trial gets its own."""
        return {}

    @abstractmethod
    def building(self, seed: int) -> AbstractContextManager[object]:
        """The builder is called within this. It seeds whatever draws a model's first weights."""

    def estimator_of(self, built: Any) -> BaseEstimator | None:
        """The Estimator for something else that a builder has returned, if that can have one."""
        return None

    @abstractmethod
    def trial_model(
        self, estimator: Any, layout: Layout, num_epochs: int, sharing: Sharing
    ) -> TrialModel:
        """Binds the Estimator's model to the table's columns, and gets it ready to train.

        It need not use `sharing`; its frozen weights then travel like the others.
        """

    @abstractmethod
    def initial_weights(self, estimator: Any, layout: Layout) -> list[Weight]:
        """The weights that `trial_model` would start from, found without getting ready to train."""

    @abstractmethod
    def load_model(self, artifact: ModelArtifact) -> Any:
        """The library's own kind of model, proved right by its check rows."""

    @abstractmethod
    def forward(self, artifact: ModelArtifact) -> Forward:
        """Loads the model, and gives the function that predicts with it."""

    @abstractmethod
    def evaluator(self, artifact: ModelArtifact) -> Evaluator:
        """Loads the model, with its loss and its metrics."""

    @abstractmethod
    def averaging(self, models: Sequence[Any], signatures: Sequence[Signature]) -> Any:
        """One of the library's own models, whose outputs are the means of these models'."""

    def tolerance(self, artifact: ModelArtifact) -> float:
        """How far the model's outputs may differ between devices, as a share of the largest."""
        return TOLERANCE

    def predicting_parts(self, artifact: ModelArtifact, strict: bool) -> PredictingParts:
        """What `forward` needs of one model, without its builder, checkpoint or check rows.

        If what is `strict` fails its check, it is asked again without that, and may then keep more.
        """
        self.load_model(artifact)
        return PredictingParts(self.exported(artifact))

    def digest_preprocessing(self, estimator: Any, signature: Signature) -> str:
        """A digest of the user's function between the rows and the model, and of all it uses."""
        return ""

    def release_file(self, content: bytes, signatures: Sequence[Signature]) -> bytes:
        """The library's own file as it leaves the store. It does not load the library."""
        return content

    def exported(self, artifact: ModelArtifact) -> bytes:
        """The model's file, for a program that has the library and not Cerebro."""
        if artifact.other_folds:
            raise ConfigError(
                f"Trial {artifact.trial} averages {len(artifact.members)} folds, which one "
                f"{self.file_suffix} file cannot hold. Export a refit instead."
            )
        if artifact.model_file is None:
            raise ConfigError(
                f"Trial {artifact.trial} has no {self.file_suffix} file. {artifact.card.unsaved}"
            )
        return self.release_file(artifact.model_file, [artifact.card.signature])

    def preprocessing(self, card: ModelCard) -> str | None:
        """The user's function between the rows and the model, in words, if it may have one."""
        return "its transformation_fn" if card.signature.transformed else None

    def write_export(
        self, artifact: ModelArtifact, interface: Interface, path: Path
    ) -> LoadedExport:
        """Writes the model, with all from its columns to its classes, and loads that again."""
        raise refusal(artifact.trial, f'the framework "{self.name}" has no form for that.')

    def write_network(self, artifact: ModelArtifact, path: Path) -> None:
        """Writes the network alone, in a form that the library loads with no builder."""
        path.write_bytes(self.exported(artifact))

    def requirements(self, card: ModelCard) -> list[str]:
        """The distributions that loading this model needs, beside Cerebro."""
        return []
