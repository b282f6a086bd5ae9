"""KerasTuner's hyperparameters as a search space."""

from typing import Any

from cerebro.keras.tuner.dimensions import (
    is_active,
    list_few_values,
    make_dimension,
    read_conditions,
)
from cerebro.keras.tuner.discovery import Build
from cerebro.space.conditions import Case, Conditional


def make_space(builds: list[Build]) -> dict[str, Any]:
    """A flat space, in which a parameter exists only where the model uses it, if that is known.

    As in KerasTuner, the first definition of a name within a scope holds.
    """
    declared: dict[str, dict[str, Any]] = {}
    for each in (each for build in builds for each in build.declared):
        declared.setdefault(each.name, {}).setdefault(repr(read_conditions(each)), each)
    space: dict[str, Any] = {}

    def add(name: str) -> None:
        """Adds it after its parents."""
        if (definitions := declared.pop(name, None)) is None:
            return
        cases = []
        for each in definitions.values():
            for parent in read_conditions(each):
                add(parent)
            in_scope = [build for build in builds if is_active(each, build.values)]
            when = read_conditions(each) | _infer_condition(name, space, in_scope)
            cases.append(Case(when, make_dimension(each)))
        cases.sort(key=lambda case: not case.when)
        space[name] = Conditional(tuple(cases)) if cases[0].when else cases[0].node

    for name in list(declared):
        add(name)
    return space


def _infer_condition(name: str, earlier: dict[str, Any], builds: list[Build]) -> dict[str, Any]:
    """The condition of a parameter that only some builds ask for, as within an `if` or a loop.

    It is found only if one earlier parameter, all of whose values were built, explains each build.
    """
    whole = [build for build in builds if not build.error]
    using = [build.values for build in builds if name in build.values]
    others = [build.values for build in whole if name not in build.values]
    for parent in earlier if others else ():
        if not all(parent in values for values in using):
            continue
        used = tuple(dict.fromkeys(values[parent] for values in using))
        unused = [values[parent] for values in others if parent in values]
        ranges = [
            list_few_values(each) for b in builds for each in b.declared if each.name == parent
        ]
        all_built = all(each and set(each) <= {*used, *unused} for each in ranges)
        if unused and all_built and set(used).isdisjoint(unused):
            return {parent: used}
    return {}
