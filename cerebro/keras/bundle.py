"""A trained model as plain content, ready to load here or to send to an executor."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from cerebro.data.summary import Summary
from cerebro.events import Point
from cerebro.keras.blueprint import UserCode
from cerebro.keras.card import Card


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
            "variables": self.variables,
            "rebuild": pickle.dumps(self.rebuild) if self.rebuild else None,
        }
        return {name: content for name, content in parts.items() if content}

    @classmethod
    def of_parts(cls, trial: int, parts: Mapping[str, bytes]) -> "Bundle":
        return cls(
            trial,
            Card.loads(parts["card"]),
            parts.get("archive"),
            parts.get("probe"),
            parts["variables"],
            pickle.loads(parts["rebuild"]) if "rebuild" in parts else None,
            "Save it again, from a result that has its builder.",
        )
