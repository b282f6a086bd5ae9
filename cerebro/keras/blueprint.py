"""All that is needed to build any trial of a search."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cerebro.events import Point, Settings
from cerebro.keras.estimator import Builder
from cerebro.keras.session import Registry, Session
from cerebro.layout import Layout
from cerebro.space.tree import Space
from cerebro.usercode.shipping import pack, unpack


@dataclass(frozen=True)
class UserCode:
    builder: Builder
    space: Space

    def params(self, point: Point) -> dict[str, Any]:
        return self.space.params(point)

    def copy(self) -> "UserCode":
        """Training changes an optimizer or a callback that stands in the space."""
        return UserCode(self.builder, copy.deepcopy(self.space))

    def packed(self) -> "PackedCode":
        return PackedCode(pack((self, Registry.current())), Session.current())


@dataclass(frozen=True)
class PackedCode:
    """`UserCode` on its way to another process."""

    content: bytes
    session: Session

    def __call__(self) -> UserCode:
        """A copy for one build alone, so trials share no closure, global or object."""
        self.session.apply()
        shipped: tuple[UserCode, Registry] = unpack(self.content)
        code, registry = shipped
        registry.apply()
        return code


@dataclass(frozen=True)
class Blueprint:
    code: Callable[[], UserCode]
    settings: Settings
    layout: Layout
    num_epochs: int
