"""KerasTuner's hyperparameters as a search space."""

from typing import Any

import numpy as np

from cerebro.keras.tuner.discovery import Build, conditions_of, few_values
from cerebro.space.conditions import Case, Conditional
from cerebro.space.dimensions import hp_choice
from cerebro.space.distributions import numbers, tabulated


def space_of(builds: list[Build]) -> dict[str, Any]:
    """A flat space, in which a parameter exists only where the model uses it, if that is known.

    As in KerasTuner, the first definition of a name within a scope holds.
    """
    declared: dict[str, dict[str, Any]] = {}
    for each in (each for build in builds for each in build.declared):
        declared.setdefault(each.name, {}).setdefault(repr(conditions_of(each)), each)
    space: dict[str, Any] = {}

    def add(name: str) -> None:
        """Adds it after its parents."""
        if name in space or (definitions := declared.pop(name, None)) is None:
            return
        cases = []
        for each in definitions.values():
            when = conditions_of(each) or _inferred(name, space, builds)
            for parent in when:
                add(parent)
            cases.append(Case(when, _dimension(each)))
        cases.sort(key=lambda case: not case.when)
        space[name] = Conditional(tuple(cases)) if cases[0].when else cases[0].node

    for name in list(declared):
        add(name)
    return space


def _inferred(name: str, earlier: dict[str, Any], builds: list[Build]) -> dict[str, Any]:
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
        ranges = [few_values(each) for b in builds for each in b.declared if each.name == parent]
        all_built = all(each and set(each) <= {*used, *unused} for each in ranges)
        if all_built and set(used).isdisjoint(unused):
            return {parent: used}
    return {}


def _dimension(hyperparameter: Any) -> Any:
    kind = type(hyperparameter).__name__
    if kind not in ("Int", "Float"):
        values = list(hyperparameter.values)
        return hp_choice(values) if len(values) > 1 else values[0]
    low, high, step = hyperparameter.min_value, hyperparameter.max_value, hyperparameter.step
    if hyperparameter.sampling == "linear":
        return numbers(low, high, step if step is None or kind == "Int" else float(step))
    if step is not None:  # each value is a multiple of the one before
        return hp_choice(round(v) if kind == "Int" else v for v in hyperparameter.values)
    if hyperparameter.sampling == "log":
        return numbers(low, high, 1 if kind == "Int" else None, log=True)
    return tabulated(np.vectorize(hyperparameter.prob_to_value), discrete=kind == "Int")
