"""What a trial reports of its build as it begins, by which the search compares it with others."""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

from cerebro.events import Hop, Settings
from cerebro.training.builds.inventory import Walk, compact, digest_item, take_inventory
from cerebro.training.estimator import BaseEstimator, loss_parts
from cerebro.usercode.modules import is_own_name


def identify(estimator: BaseEstimator, hop: Hop, settings: Settings) -> dict[str, Any]:
    """The fields of a `begin` hop's outcome that tell its build from others."""
    found: dict[str, Any] = {}
    if hop.witness:
        found["inventory"] = compact(take_inventory(estimator))
    ranked_by_loss = settings.metric.removeprefix("val_") == "loss" and not settings.has_scorer
    if hop.kind == "begin" and settings.held_out and ranked_by_loss:
        found["loss"] = digest_loss(estimator)
    return found


def digest_loss(estimator: BaseEstimator) -> str:
    """The digest of a library's loss with its settings, or of the code of the user's own."""
    items = _LossWalk(loss_parts(estimator).loss).items.values()
    return digest_item([f"{item:.5g}" if isinstance(item, float) else item for item in items])


def has_hidden_settings(estimator: BaseEstimator) -> bool:
    """Whether its loss may depend on values in the user's own code, which `digest_loss` skips."""
    parts = loss_parts(estimator)
    return parts.in_model or _LossWalk([parts.loss, parts.labelling]).skipped_values


class _LossWalk(Walk):
    """Takes only the code of the user's functions and objects, since most that they hold is idle.

    Attributes:
        skipped_values: Whether one of those holds values of its own.
    """

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.skipped_values = False
        self.visit("loss", value)

    def _open(self, path: str, value: Any) -> None:
        if isinstance(value, partial | MethodType) and _is_own(function := _unbind(value)):
            self.skipped_values = True
            self.visit(path, function)
        elif isinstance(value, FunctionType) and _is_own(value):
            self.skipped_values |= any(
                [value.__closure__, value.__defaults__, value.__kwdefaults__]
            )
            self.items[path] = digest_item(value.__code__)
        elif is_own_name(type(value).__module__):
            self.skipped_values = True
            self.items[path] = digest_item(type(value).__qualname__)
        elif not getattr(value, "requires_grad", False):
            super()._open(path, value)


def _unbind(function: partial[Any] | MethodType) -> Any:
    return function.func if isinstance(function, partial) else function.__func__


def _is_own(function: Any) -> bool:
    return is_own_name(getattr(function, "__module__", "builtins"))
