"""What the Estimators of all frameworks have in common, and the checks of it."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import pyarrow.compute as pc

from cerebro.checks import check_integer, finite_number, listed, one_of
from cerebro.data.tensors.wiring import as_selection
from cerebro.errors import ConfigError
from cerebro.layout import column_names
from cerebro.parallel.settings import DataParallel

_KINDS = {
    "row_filter": (pc.Expression, 'an expression, such as pyarrow.compute.field("age") > 17'),
    "data_parallel": (DataParallel, 'such as DataParallel("average", sync_every=10)'),
    "sample_weight_column": (str, "the name of a column"),
    "class_weight": (Mapping, "a dict from labels to weights, such as {0: 1, 1: 5}"),
}


class LossParts(NamedTuple):
    """What defines an Estimator's validation loss.

    Attributes:
        loss: The objects and functions that compute it.
        labelling: The function that makes its labels.
        in_model: Whether the model's own code may take part.
    """

    loss: Any = None
    labelling: Any = None
    in_model: bool = False


class BaseEstimator:
    """What a builder returns. Each framework derives its own, whose `framework` names it."""

    framework: ClassVar[str]

    model: Any
    batch_size: int = 32
    feature_columns: Any = None
    label_columns: Any = None
    categorical: Any = None
    standardize: Any = None
    truncate: bool = False
    row_filter: Any = None
    sample_weight_column: str | None = None
    class_weight: Mapping[Any, float] | None = None
    data_parallel: DataParallel | None = None
    _unused_params: frozenset[str] = frozenset()

    def _loss_parts(self) -> LossParts:
        return LossParts()

    def _own_datasets(self) -> tuple[Any, Any] | None:
        """The data sets that it brings to train on and, if not None, to validate on."""
        return None


def mark_unused(estimator: BaseEstimator, params: frozenset[str]) -> None:
    """Notes which of its trial's parameters the builder never read, so that none is reported."""
    estimator._unused_params = params


def unused_params(estimator: BaseEstimator) -> frozenset[str]:
    return estimator._unused_params


def loss_parts(estimator: BaseEstimator) -> LossParts:
    return estimator._loss_parts()


def own_datasets(estimator: BaseEstimator) -> tuple[Any, Any] | None:
    return estimator._own_datasets()


def check_common_options(estimator: BaseEstimator) -> None:
    """Refuses bad values, and puts the batch size and the columns in one form."""
    size: Any = estimator.batch_size  # hp_quniform gives a float if its q is one
    whole = isinstance(size, float) and size.is_integer()
    estimator.batch_size = check_integer("batch_size", int(size) if whole else size)
    for name in ("feature_columns", "label_columns"):
        if (columns := getattr(estimator, name)) is not None:
            setattr(estimator, name, as_selection(name, columns, name == "label_columns"))
    _check_encodings(estimator)
    one_of("truncate", estimator.truncate, (True, False))
    for name in ("categorical", "standardize", "truncate"):
        if not getattr(estimator, name):  # a stored search's inventory, which lacks it, must match
            vars(estimator).pop(name, None)
    for name, (kind, expected) in _KINDS.items():
        if not isinstance(getattr(estimator, name), kind | None):
            raise ConfigError(f"{name} must be {expected}; got {getattr(estimator, name)!r}.")
    for label, weight in (estimator.class_weight or {}).items():
        if finite_number(f"class_weight[{label!r}]", weight) < 0:
            raise ConfigError(f"class_weight[{label!r}] must not be negative; got {weight!r}.")


def _check_encodings(estimator: BaseEstimator) -> None:
    for name in ("categorical", "standardize"):
        if (columns := getattr(estimator, name)) is not None:
            setattr(estimator, name, tuple(column_names(as_selection(name, columns, True))))
    if both := set(estimator.categorical or ()).intersection(estimator.standardize or ()):
        raise ConfigError(f"{listed(both)} is in both categorical and standardize. Choose one.")


def check_function(name: str, function: Any, *parameters: str) -> None:
    """Refuses an option that is not None, and cannot be called with these parameters."""
    try:
        if function is not None:
            inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise ConfigError(
            f"{name} must be a function of ({', '.join(parameters)}); got {function!r} ({error})."
        ) from None
    except ValueError:  # a built-in one, which does not say what it takes
        pass
