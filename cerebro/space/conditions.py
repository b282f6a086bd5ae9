"""Parameters that exist only at some values of others, as in KerasTuner's conditional scopes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Case(NamedTuple):
    """A dimension or a constant, for when each parameter in `when` has one of its values there."""

    when: dict[str, tuple[Any, ...]]
    node: Any


@dataclass(frozen=True)
class Conditional:
    """A value in a dict, whose cases go by the keys before it. If none holds, its key is absent.

    Unlike the branches of an `hp_choice`, it leaves the builder's parameters flat.
    """

    cases: tuple[Case, ...]

    @property
    def parents(self) -> set[str]:
        return {name for case in self.cases for name in case.when}

    def case_for(self, params: Mapping[Any, Any]) -> int | None:
        """The number of the first case that holds."""
        for number, case in enumerate(self.cases):
            if all(name in params and params[name] in values for name, values in case.when.items()):
                return number
        return None


def parents_in(node: Any) -> set[str]:
    """The keys of a dict that its conditional values go by."""
    values = node.values() if isinstance(node, dict) else ()
    return {name for value in values if isinstance(value, Conditional) for name in value.parents}
