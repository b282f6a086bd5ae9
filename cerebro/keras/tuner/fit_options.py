"""Reading a trial's options from a `HyperModel`'s own `fit`, without training."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cerebro.checks import listed
from cerebro.errors import ConfigError
from cerebro.models import arrays

_PASSED_ON = ("batch_size", "callbacks", "class_weight")
_THE_SEARCHS_OWN = ("validation_data", "epochs", "batch_size")


@dataclass(frozen=True)
class _Placeholder:
    """Stands for the argument of `model.fit` that it is named for. Any other use of it raises."""

    name: str


def read_fit_options(
    source: Any, hp: Any, model: Any, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Reads what `source.fit` would give to `model.fit`, and refuses any other change."""

    def refusal(what: str) -> ConfigError:
        return ConfigError(
            f"{type(source).__name__}.fit {what}. Cerebro feeds the model itself, so fit may only "
            "pass on its data, with batch_size, callbacks or class_weight, and return the history. "
            "Move the rest into the model, or write a builder."
        )

    given, signature = _arguments(source, options), inspect.signature(model.fit)
    history, calls = _Placeholder("history"), []

    def fit(*args: Any, **kwargs: Any) -> _Placeholder:
        calls.append((signature.bind(*args, **kwargs).arguments, model.get_weights()))
        return history

    vars(model)["fit"] = fit
    try:
        returned = source.fit(hp, model, **given)
    except (TypeError, AttributeError, LookupError, ValueError) as error:
        raise refusal(f"cannot be followed ({error})") from error
    finally:
        del vars(model)["fit"]
    if returned is not history or len(calls) != 1:
        raise refusal("does not return one call of model.fit")
    ((arguments, weights),) = calls
    if not arrays.same(weights, model.get_weights()):
        raise refusal("changes the weights after training")
    passed = {
        name: value
        for name, value in arguments.items()
        if not (value is None or name == "verbose" or _stands_for(value, name))
    }
    if others := [n for n, v in passed.items() if n not in _PASSED_ON or type(v) is _Placeholder]:
        raise refusal(f"sets {listed(others)}")
    if "callbacks" not in given and options.get("callbacks"):
        passed["callbacks"] = [*passed.get("callbacks", ()), *options["callbacks"]]
    return passed


def _stands_for(value: Any, name: str) -> bool:
    return isinstance(value, _Placeholder) and value.name == name


def _arguments(source: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Makes `source.fit`'s arguments: the options that it takes, and placeholders for the rest."""
    parameters = list(inspect.signature(source.fit).parameters.values())[2:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    own = {**options, "callbacks": list(options.get("callbacks") or ())}  # which it may add to
    given = {
        name: own[name]
        for name in _PASSED_ON
        if name in own and (takes_any or any(p.name == name for p in named))
    }
    data = iter(("x", "y"))
    for name in (p.name for p in named if p.default is p.empty and p.name not in given):
        role = name if name in _THE_SEARCHS_OWN else next(data, "validation_data")
        given[name] = _Placeholder(role)
    return given
