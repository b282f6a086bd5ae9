"""The user's builder and search space, in this process and on their way to another."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from cerebro.events import Point
from cerebro.space.tree import Space
from cerebro.usercode.scorer import Scorer
from cerebro.usercode.shipping import pack, unpack

Builder = Callable[..., Any]
"""From a trial's parameters to an Estimator of any framework."""


class GlobalState(Protocol):
    """Something that a script sets in its framework before a search, such as a dtype policy."""

    def apply(self) -> None:
        """Sets it in this process too."""


@dataclass(frozen=True)
class UserCode:
    """A builder, with the space whose points it is given, and the search's `Scorer`, if any."""

    builder: Builder
    space: Space
    scorer: Scorer | None = None

    def params(self, point: Point) -> dict[str, Any]:
        return self.space.params(point)

    def copy(self) -> "UserCode":
        """A copy with its own space, since training changes an optimizer that stands in one."""
        return replace(self, space=copy.deepcopy(self.space))

    def packed(
        self, settings: Sequence[GlobalState] = (), registrations: Sequence[GlobalState] = ()
    ) -> "PackedCode":
        """The code, pickled for another process.

        `registrations` hold the user's own classes, and so are pickled along with the code.
        """
        return PackedCode(pack((self, *registrations)), tuple(settings))


@dataclass(frozen=True)
class PackedCode:
    """Pickled `UserCode`, with the settings to apply before it is unpickled."""

    content: bytes
    settings: tuple[GlobalState, ...] = ()

    def __call__(self) -> UserCode:
        """A copy for one build alone, so trials share no closure, global or object."""
        for state in self.settings:
            state.apply()
        unpacked = unpack(self.content)
        code: UserCode = unpacked[0]
        for state in unpacked[1:]:
            state.apply()
        return code

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "session" in state:  # format 1 had Keras's settings alone
            state["settings"] = (state.pop("session"),)
        vars(self).update(state)


def extras_of(builder: Builder) -> list[str]:
    """What a builder asks for, beside its parameters."""
    parameters = inspect.signature(builder).parameters
    return [name for name in ("summary", "trial_id") if name in parameters]
