"""Finding all the hyperparameters that a model may ask for, by building it at many values."""

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cerebro.errors import CerebroError
from cerebro.keras.tuner.builder import TunerBuilder, hyperparameters
from cerebro.keras.tuner.dimensions import is_active, list_few_values, read_conditions, value_at
from cerebro.training import frameworks

RANDOM_BUILDS = 12


@dataclass(frozen=True)
class Build:
    """One call of the user's function.

    Attributes:
        declared: KerasTuner's objects for the hyperparameters that it asked for, in order.
        values: Of those that were active.
        error: What it raised, if it did. It might then have asked for more.
    """

    declared: list[Any]
    values: dict[str, Any]
    error: Exception | None


def discover(builder: TunerBuilder) -> list[Build]:
    """Builds at the defaults, then varies each parameter where it was found, then draws all."""
    builds: list[Build] = []
    varied: set[str] = set()
    rng, draws, waiting = random.Random(0), RANDOM_BUILDS, deque[dict[str, Any]]([{}])
    with frameworks.loaded(["keras"]):
        while waiting:
            with frameworks.surroundings(["keras"]).in_use():
                build = _build(builder, waiting.popleft())
            builds.append(build)
            for each in build.declared:
                key = repr((each, read_conditions(each)))
                if is_active(each, build.values) and key not in varied:
                    varied.add(key)
                    waiting += _vary(each, build)
            if draws and not waiting:
                draws -= 1
                waiting.append(_draw(builds, rng))
    if all(build.error for build in builds):
        assert builds[0].error is not None
        raise builds[0].error
    return builds


def _vary(hyperparameter: Any, build: Build) -> Iterator[dict[str, Any]]:
    """Varies one of the build's values. A parameter that has many gets its ends and its middle."""
    name, own = hyperparameter.name, build.values
    spread = [value_at(hyperparameter, unit) for unit in (0, 0.5, 1)]
    values = list_few_values(hyperparameter) or spread
    scoped = {each.name for each in build.declared if name in read_conditions(each)}
    others = {key: value for key, value in own.items() if key not in scoped}
    return (others | {name: value} for value in dict.fromkeys(values) if value != own[name])


def _draw(builds: list[Build], rng: random.Random) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for each in (each for build in builds for each in build.declared):
        if each.name not in values and is_active(each, values):
            values[each.name] = value_at(each, rng.random())
    return values


def _build(builder: TunerBuilder, values: dict[str, Any]) -> Build:
    hp, error = hyperparameters(values), None
    try:
        builder.estimator(hp)
    except CerebroError:
        raise
    except Exception as raised:  # KerasTuner's users refuse some combinations this way
        error = raised
    active = {each.name: hp.values[each.name] for each in hp.space if hp.is_active(each)}
    return Build(list(hp.space), active, error)
