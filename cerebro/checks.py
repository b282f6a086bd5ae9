"""Checks of arguments, and the phrases that messages share."""

import difflib
import numbers
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from cerebro.errors import ConfigError

T = TypeVar("T")


def check_integer(name: str, value: Any, least: int = 1, most: int = 2**128) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be an integer of at least {least}; got {value!r}.")
    if int(value) > most:
        raise ConfigError(f"{name} must be at most {most:,}; got {value!r}.")
    return int(value)


def finite_number(name: str, value: Any) -> float:
    """`value` as a Python number; an integer stays one."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not abs(value) <= sys.float_info.max:
        raise ConfigError(f"{name} must be a finite number; got {value!r}.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def positive_number(name: str, value: Any) -> float:
    number = finite_number(name, value)
    if number <= 0:
        raise ConfigError(f"{name} must be above 0; got {value!r}.")
    return number


def one_of(name: str, value: Any, allowed: Sequence[T]) -> T:
    if value not in allowed:
        raise ConfigError(f"{name} must be one of {listed(allowed)}; got {value!r}.")
    return allowed[allowed.index(value)]


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turns an import that fails in the block into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f'{feature} needs an extra: pip install "cerebro-hopper[{extra}]" ({error})'
        ) from error


def listed(values: Iterable[object], most: int = 30) -> str:
    """The values as a user would type them, cut short after `most`."""
    texts = [f'"{value}"' if isinstance(value, str) else repr(value) for value in values]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return (", ".join(texts[:most]) or "none") + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    folded = {name.lower(): name for name in known}
    near = difflib.get_close_matches(wrong.lower(), folded, n=1)
    near = near or [name for name in folded if name.endswith(f"_{wrong.lower()}")]
    return f' Did you mean "{folded[near[0]]}"?' if near else ""
