"""A trained model as plain content, ready to load here or to send to an executor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cerebro.data.summary import Summary
from cerebro.data.tensors.decoding import Array
from cerebro.errors import Damaged
from cerebro.events import Point
from cerebro.models import arrays
from cerebro.models.card import ModelCard
from cerebro.storage.checksums import verified
from cerebro.usercode import moved
from cerebro.usercode.code import UserCode

_SAVE_AGAIN = "Save it again, from a result that has its builder."


@dataclass(frozen=True)
class Rebuild:
    """How to call the builder again, for a model that its framework cannot load from a file."""

    code: Callable[[], UserCode]
    point: Point
    seed: int
    summary: Summary


class PredictingParts(NamedTuple):
    """What a model needs in order to predict, beside its card. See `ModelArtifact`."""

    model_file: bytes | None
    pickled: bytes | None = None
    libraries: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelArtifact:
    """All that is needed to load one trial's model, with no store.

    One that has left the store is standalone: it has only a card, a `model_file` and `pickled`.

    Attributes:
        model_file: The content of the framework's own file, such as a `.keras` archive.
        variables: The trial's last checkpoint of its variables.
        no_builder: What to tell a user who needs `rebuild`, when it is None.
        damage: Why there are no `variables`.
        other_folds: Of a cross-validated trial, whose first fold the rest describes. Its model
            averages the outputs of all.
        late_tensors: Those that became attributes of the model's layers as it trained.
        labelled_rows: Some training rows of a fold whose labels may go by its own summary.
        pickled: In place of the builder: the network, and the functions that prediction calls.
        libraries: The packages that `pickled` needs.
    """

    trial: int
    card: ModelCard
    model_file: bytes | None
    check_rows: bytes | None
    variables: bytes
    rebuild: Rebuild | None
    no_builder: str
    damage: str | None = None
    other_folds: tuple["ModelArtifact", ...] = ()
    late_tensors: bytes | None = None
    labelled_rows: bytes | None = None
    pickled: bytes | None = None
    libraries: tuple[str, ...] = ()

    @classmethod
    def of_members(cls, members: Sequence["ModelArtifact"]) -> "ModelArtifact":
        return replace(members[0], other_folds=tuple(members[1:]))

    @classmethod
    def of_predicting_parts(
        cls, trial: int, card: ModelCard, parts: PredictingParts
    ) -> "ModelArtifact":
        bare = cls(trial, card, None, None, b"", None, _SAVE_AGAIN)
        return replace(bare, **parts._asdict())

    @property
    def is_standalone(self) -> bool:
        return not (self.variables or self.damage)

    @property
    def members(self) -> list["ModelArtifact"]:
        """The single models whose outputs it averages: itself, or each fold's."""
        return [replace(self, other_folds=()), *self.other_folds] if self.other_folds else [self]

    def weights(self) -> list[Array]:
        if self.damage:
            raise Damaged(self.damage)
        return arrays.loads(self.variables).get("weights", [])

    def parts(self) -> dict[str, bytes]:
        """A standalone model's content, by the names that pipelines and MLflow keep."""
        assert self.is_standalone
        parts = {"card": self.card.dumps(), "archive": self.model_file, "pickled": self.pickled}
        for number, fold in enumerate(self.other_folds, 1):
            parts |= {f"fold{number}-{name}": content for name, content in fold.parts().items()}
        return {name: content for name, content in parts.items() if content}

    @classmethod
    def of_parts(
        cls,
        trial: int,
        parts: Mapping[str, bytes],
        checksums: Mapping[str, str],
        path_of: Callable[[str], str],
    ) -> "ModelArtifact":
        """The inverse of `parts`. `path_of` names a part, for an error.

        Formats 1 and 2 have the parts "probe", "variables" and "rebuild", and 1 has no `checksums`.
        """
        for name, checksum in checksums.items():
            verified(path_of(name), parts.get(name, b""), checksum)
        count = sum(name.endswith("card") for name in parts)
        members = [
            cls(
                trial,
                ModelCard.loads(parts[f"{fold}card"], path_of(f"{fold}card")),
                parts.get(f"{fold}archive"),
                parts.get(f"{fold}probe"),
                parts.get(f"{fold}variables", b""),
                moved.loads(parts[f"{fold}rebuild"]) if f"{fold}rebuild" in parts else None,
                _SAVE_AGAIN,
                pickled=parts.get(f"{fold}pickled"),
            )
            for fold in ["", *(f"fold{number}-" for number in range(1, count))]
        ]
        return cls.of_members(members)
