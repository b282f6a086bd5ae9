"""The ways in which a user can ask for validation rows."""

import numbers
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from cerebro.checks import check_integer, finite_number
from cerebro.errors import ConfigError
from cerebro.layout import SplitColumns

MAX_FOLDS = 100


class Splitter:
    """What `Holdout` and `KFold` share. Each cuts the rows into numbered *sections*."""

    stratify: str | None
    group: str | None
    time: str | None

    def __repr__(self) -> str:
        size, *options = ((f.name, getattr(self, f.name)) for f in fields(self))  # type: ignore[arg-type]
        given = "".join(f", {name}={value!r}" for name, value in options if value is not None)
        return f"{type(self).__name__}({size[1]!r}{given})"

    def _check_columns(self) -> None:
        for option in ("stratify", "group", "time"):
            value = getattr(self, option)
            if not isinstance(value, str | None):
                raise ConfigError(
                    f'{option} must be the name of a column, as in {option}="{_EXAMPLES[option]}"; '
                    f"got a {type(value).__name__}."
                )
        if self.time is not None and len(list_split_columns(self)) > 1:
            raise ConfigError(
                "time alone decides each row's side, so it cannot go with stratify or group. To "
                "keep groups whole, give all rows of a group one time, such as their first."
            )


_EXAMPLES = {"stratify": "label", "group": "patient", "time": "date"}


@dataclass(frozen=True, repr=False)
class Holdout(Splitter):
    """Holds out a fraction of the rows, for a search's `validation`.

    Args:
        fraction: The share of the rows to validate on.
        stratify: A column whose values each keep their share on both sides.
        group: A column whose values each lie wholly on one side.
        time: A column of dates, times or numbers. The latest rows are held out.

    >>> GridSearch(backend, store, build, space, 5, validation=Holdout(0.2, stratify="label"))
    """

    fraction: float
    _: KW_ONLY
    stratify: str | None = None
    group: str | None = None
    time: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "fraction", finite_number("Holdout's fraction", self.fraction))
        if not 0 < self.fraction < 1:
            raise ConfigError(
                f"Holdout's fraction must be above 0 and below 1; got {self.fraction!r}."
            )
        self._check_columns()


@dataclass(frozen=True, repr=False)
class KFold(Splitter):
    """Cross-validates each trial, for a search's `validation`. Its score is the folds' mean.

    Args:
        k: The number of folds, each of which trains a model of its own.
        stratify: A column whose values each keep their share in every fold.
        group: A column whose values are each validated on by just one fold.
        time: A column of dates, times or numbers. Each fold validates on rows that are later than
            all that it trains on.

    >>> GridSearch(backend, store, build, space, 5, validation=KFold(5, group="patient"))
    """

    k: int
    _: KW_ONLY
    stratify: str | None = None
    group: str | None = None
    time: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", check_integer("KFold's k", self.k, 2, MAX_FOLDS))
        self._check_columns()


Validation = float | str | Holdout | KFold
"""A search's argument: a fraction, a column that marks the rows, or a splitter."""


def check_validation(validation: Any) -> Validation:
    if isinstance(validation, Holdout) and not list_split_columns(validation):
        return validation.fraction
    if isinstance(validation, str | Holdout | KFold):
        return validation
    if not isinstance(validation, numbers.Real) or not 0 < float(validation) < 1:
        got, home = repr(validation), type(validation).__module__.partition(".")[0]
        if hasattr(validation, "get_n_splits"):
            got = f"{home}'s {type(validation).__name__}"
        if hasattr(validation, "columns"):
            got = f"a {type(validation).__name__}, which fit takes as validation_data"
        raise ConfigError(
            "validation must be a fraction above 0 and below 1, the name of a boolean or 0/1 "
            f"column, or a Holdout or KFold from cerebro.tune; got {got}. Trials are compared on "
            "the validation rows."
        )
    return float(validation)


def list_split_columns(validation: Validation | Splitter | None) -> tuple[str, ...]:
    """The columns that decide the split."""
    if isinstance(validation, Splitter):
        named = validation.stratify, validation.group, validation.time
        return tuple(name for name in named if name is not None)
    return (validation,) if isinstance(validation, str) else ()


def split_by(validation: Validation | None) -> SplitColumns:
    """What the search's layout records of its split."""
    if isinstance(validation, Splitter):
        return SplitColumns(group=validation.group, time=validation.time)
    return SplitColumns(*list_split_columns(validation))


def count_sections(splitter: Holdout | KFold) -> int:
    """The last is for validation. Folds by time need one more, for the first to train on."""
    return 2 if isinstance(splitter, Holdout) else splitter.k + (splitter.time is not None)


def sections_of_folds(folds: KFold) -> list[tuple[list[int], int]]:
    """The sections that each fold trains on, and the one that it validates on."""
    if folds.time is not None:
        return [(list(range(own)), own) for own in range(1, folds.k + 1)]
    return [([n for n in range(folds.k) if n != own], own) for own in range(folds.k)]
