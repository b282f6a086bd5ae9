"""A job's [space] as a search space."""

from collections.abc import Callable
from typing import Any

from cerebro.checks import listed, suggestion
from cerebro.errors import ConfigError
from cerebro.space import dimensions as hp

_RANGES: dict[str, tuple[str, Callable[..., Any]]] = {
    "uniform": ("[low, high]", hp.hp_uniform),
    "quniform": ("[low, high, step]", hp.hp_quniform),
    "loguniform": ("[low, high]", lambda a, b: hp.hp_loguniform(low=a, high=b)),
    "qloguniform": ("[low, high, step]", lambda a, b, q: hp.hp_qloguniform(low=a, high=b, q=q)),
}
_KINDS = [*_RANGES, "choice", "constant"]


def make_space(table: dict[str, Any], path: str = "space") -> dict[str, Any]:
    """The search space that a job's table describes.

    A list is a choice, a table names one kind of dimension, and anything else is a constant.
    """
    return {key: _dimension(value, f"{path}.{key}") for key, value in table.items()}


def _dimension(value: Any, path: str) -> Any:
    if isinstance(value, list):
        value = {"choice": value}
    if not isinstance(value, dict):
        return value
    if len(value) != 1 or next(iter(value)) not in _KINDS:
        raise ConfigError(
            f'"{path}" must have just one of the keys {listed(_KINDS)}; got {listed(value)}.'
            f"{suggestion(next(iter(value), ''), _KINDS) if len(value) == 1 else ''}"
        )
    ((kind, given),) = value.items()
    if kind == "constant":
        return given
    if kind == "choice":
        if not isinstance(given, list) or not given:
            raise ConfigError(f'"{path}" must list at least one option; got {given!r}.')
        return hp.hp_choice(
            make_space(option, f"{path}[{n}]") if isinstance(option, dict) else option
            for n, option in enumerate(given)
        )
    form, make = _RANGES[kind]
    if not isinstance(given, list) or len(given) != form.count(",") + 1:
        raise ConfigError(f'"{path}.{kind}" must be {form}; got {given!r}.')
    if "log" in kind and isinstance(given[0], int | float) and given[0] <= 0:
        raise ConfigError(
            f'"{path}.{kind}" takes the bounds themselves, above 0, and not exponents; got {given}.'
        )
    try:
        return make(*given)
    except ConfigError as error:
        raise ConfigError(f'"{path}": {error}') from None
