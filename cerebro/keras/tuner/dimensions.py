"""One of KerasTuner's hyperparameters, in Cerebro's terms."""

from typing import Any

import numpy as np

from cerebro.space.dimensions import Choice, Range, hp_choice
from cerebro.space.distributions import numbers, tabulated

_FEW = 12


def make_dimension(hyperparameter: Any) -> Any:
    """Makes a hyperparameter's dimension, or gives its value if it has only one."""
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


def value_at(hyperparameter: Any, unit: float) -> Any:
    """The value that a search draws that far through it. KerasTuner's own may round otherwise."""
    dimension = make_dimension(hyperparameter)
    if isinstance(dimension, Choice):
        return dimension.options[dimension.at(unit)]
    return dimension.at(unit) if isinstance(dimension, Range) else dimension


def list_few_values(hyperparameter: Any) -> list[Any] | None:
    """Lists a hyperparameter's values; None if they are many numbers."""
    dimension = make_dimension(hyperparameter)
    if isinstance(dimension, Range):
        return list(dimension.values()) if dimension.size <= _FEW else None
    values = list(dimension.options) if isinstance(dimension, Choice) else [dimension]
    return None if len(values) > _FEW and hasattr(hyperparameter, "step") else values


def read_conditions(hyperparameter: Any) -> dict[str, tuple[Any, ...]]:
    """The values that each parent must have. Nested scopes may name one parent twice."""
    when: dict[str, tuple[Any, ...]] = {}
    for each in hyperparameter.conditions:
        when[each.name] = tuple(v for v in each.values if v in when.get(each.name, each.values))
    return when


def is_active(hyperparameter: Any, values: dict[str, Any]) -> bool:
    return all(condition.is_active(values) for condition in hyperparameter.conditions)
