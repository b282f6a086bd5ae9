"""Parameters and logs as the flat names and values that tables and trackers take."""

from typing import Any

from cerebro.events import Logs


def flat_params(params: dict[str, Any]) -> dict[str, Any]:
    """The parameters as one flat dict, with a nested dict's values under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in params.items():
        if isinstance(value, dict) and value:
            flat |= {f"{name}.{inner}": each for inner, each in flat_params(value).items()}
        else:
            flat[str(name)] = value
    return flat


def scalars(logs: Logs) -> dict[str, float]:
    """The numbers in `logs`, by name.

    A short list, such as a score for each class, gives a scalar for each of its items.
    """
    found: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, list) and len(value) <= 100:
            found |= {f"{name}/{n}": item for n, item in enumerate(value)}
        else:
            found[name] = value
    return {name: float(value) for name, value in found.items() if isinstance(value, int | float)}
