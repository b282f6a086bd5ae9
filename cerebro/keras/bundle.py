"""A trained model as plain content, ready to load here or to send to an executor."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from cerebro.data.summary import Summary
from cerebro.errors import Damaged
from cerebro.events import Point
from cerebro.keras.blueprint import UserCode
from cerebro.keras.card import Card
from cerebro.storage.checksums import verified


@dataclass(frozen=True)
class Rebuild:
    """How to build the model anew, for when Keras cannot load it or its rows need a function."""

    code: Callable[[], UserCode]
    point: Point
    seed: int
    summary: Summary


@dataclass(frozen=True)
class Bundle:
    trial: int
    card: Card
    archive: bytes | None
    probe: bytes | None
    variables: bytes
    rebuild: Rebuild | None
    no_builder: str  # what to do, if one is needed and there is none
    damage: str | None = None  # why it has no variables

    def whole_variables(self) -> bytes:
        if self.damage:
            raise Damaged(self.damage)
        return self.variables

    def portable(self) -> "Bundle":
        if self.rebuild is None:
            return self
        return replace(self, rebuild=replace(self.rebuild, code=self.rebuild.code().packed()))

    def parts(self) -> dict[str, bytes]:
        """Of a portable bundle, to be kept outside the store. The builder's is a pickle."""
        parts = {
            "card": self.card.dumps(),
            "archive": self.archive,
            "probe": self.probe,
            "variables": self.whole_variables(),
            "rebuild": pickle.dumps(self.rebuild) if self.rebuild else None,
        }
        return {name: content for name, content in parts.items() if content}

    @classmethod
    def of_parts(
        cls,
        trial: int,
        parts: Mapping[str, bytes],
        checksums: Mapping[str, str],
        path_of: Callable[[str], str],
    ) -> "Bundle":
        """`path_of` names a part, for an error. What earlier releases saved has no `checksums`."""
        for name, checksum in checksums.items():
            verified(path_of(name), parts.get(name, b""), checksum)
        return cls(
            trial,
            Card.loads(parts["card"], path_of("card")),
            parts.get("archive"),
            parts.get("probe"),
            parts["variables"],
            pickle.loads(parts["rebuild"]) if "rebuild" in parts else None,
            "Save it again, from a result that has its builder.",
        )
