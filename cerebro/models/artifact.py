"""A trained model as plain content, ready to load here or to send to an executor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cerebro.data.summary import Summary
from cerebro.data.tensors.decoding import Array
from cerebro.errors import Damaged
from cerebro.events import Point
from cerebro.models import arrays
from cerebro.models.card import ModelCard
from cerebro.models.check_rows import CheckRows
from cerebro.models.signature import Signature
from cerebro.usercode.code import UserCode


@dataclass(frozen=True)
class Rebuild:
    """How to call the builder again, for a model that its framework cannot load from a file.

    Attributes:
        trusts_store: Whether its search was run here, which has unpickled what the store holds.
    """

    code: Callable[[], UserCode]
    point: Point
    seed: int
    summary: Summary
    trusts_store: bool = False


@dataclass(frozen=True)
class Member:
    """All that is needed to load one network, such as a trial's or a fold's, with no store.

    A member that has left the store is standalone: it has only a card, a `model_file` and
    `pickled`.

    Attributes:
        model_file: The content of the framework's own file, such as a `.keras` archive.
        variables: The last checkpoint of its variables.
        no_builder: What to tell a user who needs `rebuild`, when that is None.
        damage: Why there are no `variables`.
        changes: What training has changed in it beside its weights, such as a new layer.
        raw_rows: Some training rows as the user's function gets them. They check an export, and
            show how a fold numbers its labels.
        pickled: In place of the builder: the network, and the functions that prediction calls.
        libraries: The packages that `pickled` needs.
    """

    trial: int
    card: ModelCard
    model_file: bytes | None = None
    check_rows: bytes | None = None
    variables: bytes = b""
    rebuild: Rebuild | None = None
    no_builder: str = "Save it again, from a result that has its builder."
    damage: str | None = None
    changes: bytes | None = None
    raw_rows: bytes | None = None
    pickled: bytes | None = None
    libraries: tuple[str, ...] = ()

    @property
    def is_standalone(self) -> bool:
        return not (self.variables or self.damage)

    def read_weights(self) -> list[Array]:
        if self.damage:
            raise Damaged(self.damage)
        return arrays.loads(self.variables).get("weights", [])

    def read_check_rows(self) -> CheckRows:
        """Parses the check rows. They are empty if the member has none."""
        return CheckRows.loads(self.check_rows) if self.check_rows else CheckRows([], [])


@dataclass(frozen=True)
class ModelArtifact:
    """A trained model, whose outputs are the weighted mean of its members' outputs.

    The members are one network, a trial's folds, or an ensemble's. They take the same columns, and
    give the same outputs, so the first one's trial and card speak for all.

    Attributes:
        weights: A positive number for each member. Only their ratios count.
    """

    members: tuple[Member, ...]
    weights: tuple[float, ...]

    @classmethod
    def weigh_equally(cls, members: Sequence[Member]) -> "ModelArtifact":
        return cls(tuple(members), (1.0,) * len(members))

    @property
    def trial(self) -> int:
        return self.members[0].trial

    @property
    def card(self) -> ModelCard:
        return self.members[0].card

    @property
    def signatures(self) -> list[Signature]:
        """The members' signatures, which may differ in their fills."""
        return [member.card.signature for member in self.members]


def average_outputs(outputs: Sequence[Any], weights: Sequence[float]) -> Any:
    """Takes the weighted mean of an output of each member, as arrays or any library's tensors."""
    if len(outputs) == 1:
        return outputs[0]
    terms = [each * weight for each, weight in zip(outputs, weights, strict=True)]
    return sum(terms[1:], terms[0]) / sum(weights)
