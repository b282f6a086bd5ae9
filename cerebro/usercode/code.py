"""The user's builder and search space, in this process and on their way to another."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from cerebro.events import Point
from cerebro.space.tree import Space
from cerebro.usercode.digest import Digest
from cerebro.usercode.modules import is_own_cache, is_own_name
from cerebro.usercode.scorer import Scorer
from cerebro.usercode.shipping import Definitions, pack, unpack_with_definitions

Builder = Callable[..., Any]
"""From a trial's parameters to an Estimator of any framework."""


class GlobalState(Protocol):
    """Something that a script sets in its framework before a search, such as a dtype policy."""

    def apply(self) -> None:
        """Sets it in this process too."""


@dataclass(frozen=True)
class UserCode:
    """A builder, with the space whose points it is given, and the search's `Scorer`, if any.

    Attributes:
        definitions: Those of a copy that has been unpickled. They go along with no other copy.
    """

    builder: Builder
    space: Space
    scorer: Scorer | None = None
    definitions: Definitions | None = field(default=None, init=False, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "definitions"}

    def params(self, point: Point) -> dict[str, Any]:
        return self.space.params(point)

    def copy(self) -> "UserCode":
        """A copy for one build in this process, which gets no object that another has trained.

        It has its own space, in which an optimizer may stand, and the builder's caches are emptied.
        """
        _CacheEmptier(self.builder)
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
        unpacked, definitions = unpack_with_definitions(self.content)
        code: UserCode = unpacked[0]
        vars(code)["definitions"] = definitions
        for state in unpacked[1:]:
            state.apply()
        return code


class _CacheEmptier(Digest):
    """Empties the cache of each function of the user's that a value reaches. It reads no data."""

    def _state(self, value: Any) -> Any:
        if is_own_cache(value):
            value.cache_clear()
        elif not (callable(value) or is_own_name(type(value).__module__)):
            return None
        return super()._state(value)


def list_extras(builder: Builder) -> list[str]:
    """What a builder asks for, beside its parameters."""
    parameters = inspect.signature(builder).parameters
    return [name for name in ("summary", "trial_id") if name in parameters]
