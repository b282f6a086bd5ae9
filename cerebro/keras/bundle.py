"""A trained model as plain content, ready to load here or to send to an executor."""

from collections.abc import Callable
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
