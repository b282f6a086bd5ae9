"""The user's own metric."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from cerebro.checks import one_of
from cerebro.errors import ConfigError
from cerebro.events import Mode


@dataclass(frozen=True)
class Scorer:
    """A function in scikit-learn's style, as a search's `evaluation_metric`.

    Args:
        fn: `fn(y_true, y_pred)` gets all validation rows as NumPy arrays, and returns a number.
            `y_pred` holds the model's own outputs, such as probabilities or logits, and `y_true`
            the numbers of the classes. One output unit gives the shape (n,).
        mode: "min" or "max": which way is better.
        name: The history has it as `val_<name>`. By default it is the function's.
        predict: `predict(model, rows)` returns a value for each row, such as generated text, and
            `y_pred` then holds those. `rows` is a batch as `{column: list of values}`, with all of
            the table's columns. `y_true` then holds the labels as the table has them.

    >>> Scorer(average_precision_score, "max")
    >>> Scorer(lambda y, p: f1_score(y, p.argmax(axis=1), average="macro"), "max", "f1")
    >>> Scorer(accuracy_score, "max", predict=lambda model, rows: generate(model, rows["prompt"]))
    """

    fn: Callable[[Any, Any], float]
    mode: Mode
    name: str | None = None
    predict: Callable[[Any, dict[str, list[Any]]], Any] | None = None

    def __post_init__(self) -> None:
        _check_pair(self.fn, "A Scorer takes a function of (y_true, y_pred), such as roc_auc_score")
        if self.predict is not None:
            _check_pair(self.predict, "A Scorer's predict must be a function of (model, rows)")
        one_of("A Scorer's mode", self.mode, ("min", "max"))
        own = getattr(getattr(self.fn, "func", self.fn), "__name__", "")
        name = (own if own.isidentifier() else "score") if self.name is None else self.name
        if not isinstance(name, str) or not name.removeprefix("val_"):
            raise ConfigError(f'A Scorer\'s name must be text, such as "f1"; got {name!r}.')
        object.__setattr__(self, "name", name.removeprefix("val_"))

    def __call__(self, y_true: Any, y_pred: Any) -> float:
        try:
            value = self.fn(y_true, y_pred)
        except ValueError as error:
            if self.predict:
                raise
            error.add_note(
                f"The Scorer got the model's outputs, of shape {getattr(y_pred, 'shape', '?')}. "
                "If it needs classes, give it y_pred.argmax(axis=1); or for one unit, y_pred > 0.5 "
                "of probabilities and y_pred > 0 of logits. If it needs probabilities and these "
                "are logits, apply a softmax or a sigmoid."
            )
            raise
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise ConfigError(f'The Scorer "{self.name}" must return a number; got {value!r:.100}.')
        return float(value)


def _check_pair(function: Any, rule: str) -> None:
    """Refuses what cannot be called with two arguments."""
    try:
        with suppress(ValueError):  # a built-in function does not say what it takes
            inspect.signature(function).bind(None, None)
    except TypeError as error:
        raise ConfigError(f"{rule}; got {function!r} ({error}).") from None
