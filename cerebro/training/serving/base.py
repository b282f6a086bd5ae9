"""`Serving`: what Cerebro asks of a library in order to use the models that it has trained."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cerebro.errors import ConfigError
from cerebro.models.artifact import Member, ModelArtifact
from cerebro.models.card import ModelCard
from cerebro.models.check_rows import TOLERANCE
from cerebro.models.predictor import Forward, JointForward
from cerebro.models.signature import Signature
from cerebro.models.stored_model import StoredModel
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.export.interface import Interface, LoadedExport, describe_network, refusal

CHANGED_OUTSIDE = (
    "If you did, training may have changed a global or another variable that a layer's methods "
    "name, and those are not stored. Then result.replay(trial_id) gives the model. Keep such a "
    "value in an attribute of the layer."
)


class ExportForm(NamedTuple):
    """The kind of file or folder that a framework's exports are."""

    title: str
    suffix: str


class LoadedMember(ABC):
    """One network in memory, which its check rows have proved to be the one that was trained.

    Attributes:
        native: The library's own kind of model.
    """

    native: Any

    @abstractmethod
    def make_forward(self) -> Forward:
        """Makes the function that predicts with the network."""

    @abstractmethod
    def make_evaluator(self) -> Evaluator:
        """Joins the network with its loss and its metrics."""

    def find_tolerance(self) -> float:
        """Finds how far its outputs may differ between devices, as a share of the largest."""
        return TOLERANCE


class Serving(ABC):
    """Loads a framework's trained models, and writes them in the forms that leave the store.

    The driver and the server make one too, so its module must not import the library.

    Attributes:
        file_suffix: The suffix of the file, named "model", in which the library saves a network.
        export_form: What `write_export` writes, if the framework has that.
    """

    file_suffix: str
    export_form: ExportForm | None = None

    def prefer(self, card: ModelCard) -> None:  # noqa: B027
        """Chooses the environment that a model was trained in, unless the user has chosen one."""

    @abstractmethod
    def load(self, member: Member) -> LoadedMember:
        """Loads one network. The library is loaded already."""

    @abstractmethod
    def combine(
        self, models: Sequence[Any], signatures: Sequence[Signature], weights: Sequence[float]
    ) -> Any:
        """Makes a model of the library's own, which gives the weighted mean of these models."""

    def join_forwards(self, loaded: Sequence[Any]) -> JointForward | None:
        """Makes a function that runs a frozen base once for all members, if they share one."""
        return None

    def pack(self, member: Member, strict: bool) -> Member:
        """Keeps only what predicts, which needs no builder, checkpoint or check rows.

        If what is `strict` fails its check, it is asked again without that, and may then keep more.
        """
        self.load(member)
        content = self.dump_network(ModelArtifact.weigh_equally([member]))
        return Member(member.trial, member.card, content)

    # The user's function between the rows and the network

    def name_preprocessing(self, card: ModelCard) -> str | None:
        """Names that function in words, if the model may have one."""
        return "its transformation_fn" if card.signature.transformed else None

    def digest_preprocessing(self, estimator: Any, signature: Signature) -> str:
        """Digests that function, and all that it uses."""
        return ""

    # Files for programs that have the library, and not Cerebro

    def dump_network(self, artifact: ModelArtifact) -> bytes:
        """Gives the library's own file, with all members in it."""
        for member in artifact.members:
            if member.model_file is None:
                raise ConfigError(
                    f"Trial {member.trial} has no {self.file_suffix} file. {member.card.unsaved}"
                )
        description = describe_network(artifact.signatures, artifact.weights)
        return self.release_file(self.join_files(artifact), description)

    def join_files(self, artifact: ModelArtifact) -> bytes:
        """Makes one file of the members' files."""
        if len(artifact.members) > 1:
            raise ConfigError(
                f"Trial {artifact.trial} averages {len(artifact.members)} folds, which one "
                f"{self.file_suffix} file cannot hold. Export a refit instead."
            )
        return artifact.members[0].model_file or b""

    def release_file(self, content: bytes, description: str) -> bytes:
        """Readies the library's own file to leave the store, without loading the library."""
        return content

    def write_network(self, artifact: ModelArtifact, path: Path) -> None:
        """Writes the network alone, in a form that the library loads with no builder."""
        path.write_bytes(self.dump_network(artifact))

    def is_pretrained(self, stored: StoredModel) -> bool:
        """Whether `write_pretrained` takes the model."""
        return False

    def write_pretrained(self, stored: StoredModel, path: Path) -> None:
        """Writes the folder that Hugging Face's `from_pretrained` loads."""
        raise NotImplementedError

    def write_export(self, loaded: Sequence[Any], interface: Interface, path: Path) -> LoadedExport:
        """Writes the loaded members, with all from columns to classes, and loads that again."""
        raise refusal(interface.trial, "its framework has no form for that.")
