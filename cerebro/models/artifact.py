"""A trained model as plain content, ready to load here or to send to an executor."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from cerebro.data.summary import Summary
from cerebro.data.tensors.decoding import Array
from cerebro.errors import Damaged
from cerebro.events import Point
from cerebro.models import arrays
from cerebro.models.card import ModelCard
from cerebro.storage.checksums import verified
from cerebro.usercode import moved
from cerebro.usercode.code import UserCode


@dataclass(frozen=True)
class Rebuild:
    """How to call the builder again, for a model that its framework cannot load from a file."""

    code: Callable[[], UserCode]
    point: Point
    seed: int
    summary: Summary


@dataclass(frozen=True)
class ModelArtifact:
    """All that is needed to load one trial's model, with no store.

    Attributes:
        model_file: The content of the framework's own file, such as a `.keras` archive.
        variables: The trial's last checkpoint of its variables.
        no_builder: What to tell a user who needs `rebuild`, when it is None.
        damage: Why there are no `variables`.
        other_folds: Of a cross-validated trial, whose first fold the rest describes. Its model
            averages the outputs of all.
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

    @property
    def members(self) -> list["ModelArtifact"]:
        """The single models whose outputs it averages: itself, or each fold's."""
        return [replace(self, other_folds=()), *self.other_folds] if self.other_folds else [self]

    def weights(self) -> list[Array]:
        return arrays.loads(self._whole_variables()).get("weights", [])

    def parts(self) -> dict[str, bytes]:
        """Its content, by the names that pipelines and MLflow keep. It must be portable."""
        parts = {
            "card": self.card.dumps(),
            "archive": self.model_file,
            "probe": self.check_rows,
            "variables": self._whole_variables(),
            "rebuild": pickle.dumps(self.rebuild) if self.rebuild else None,
        }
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
        """The inverse of `parts`.

        `path_of` names a part, for an error. What earlier releases saved has no `checksums`.
        """
        for name, checksum in checksums.items():
            verified(path_of(name), parts.get(name, b""), checksum)
        first, *others = (
            cls(
                trial,
                ModelCard.loads(parts[f"{fold}card"], path_of(f"{fold}card")),
                parts.get(f"{fold}archive"),
                parts.get(f"{fold}probe"),
                parts[f"{fold}variables"],
                moved.loads(parts[f"{fold}rebuild"]) if f"{fold}rebuild" in parts else None,
                "Save it again, from a result that has its builder.",
            )
            for fold in [
                "",
                *(f"fold{n}-" for n in range(1, sum(k.endswith("card") for k in parts))),
            ]
        )
        return replace(first, other_folds=tuple(others))

    def _whole_variables(self) -> bytes:
        if self.damage:
            raise Damaged(self.damage)
        return self.variables
