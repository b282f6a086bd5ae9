"""Starting a child trial from its parent's state."""

import hashlib
from itertools import zip_longest
from typing import Any

from cerebro.data.summary import Summary
from cerebro.errors import ConfigError
from cerebro.events import Hop, Point
from cerebro.keras import internals, variables
from cerebro.keras.binding import bind
from cerebro.keras.blueprint import Blueprint
from cerebro.keras.building import build, custom_scope
from cerebro.keras.optimizers import optimizers_of
from cerebro.keras.sidecar import Sidecar
from cerebro.keras.trainee import Trainee


def point_that_fits(blueprint: Blueprint, hop: Hop, parent_point: Point) -> Point:
    """The child's point, less each change that the parent's state would undo.

    Such a change alters what the builder makes of the weights: their shapes, their first values,
    or which are frozen. The child would bear a parameter that it was never trained with.
    """

    def made(point: Point) -> tuple[list[Any], list[bytes]]:
        weights = _weights(blueprint, hop, point)
        forms = [(tuple(weight.shape), weight.trainable) for weight in weights]
        return forms, [hashlib.sha256(weight.numpy().tobytes()).digest() for weight in weights]

    (forms, values), again = made(parent_point), made(parent_point)[1]
    seeded = [number for number, value in enumerate(values) if value == again[number]]
    point = parent_point
    for path, value in hop.point.items():
        if value != point[path]:
            new_forms, new_values = made(point | {path: value})
            if new_forms == forms and all(new_values[n] == values[n] for n in seeded):
                point = point | {path: value}
    return point


def require_fit(blueprint: Blueprint, hop: Hop, parent_point: Point, sidecar: Sidecar) -> None:
    """A user's clone gets all of its changes, or fails."""
    old, new = (_weights(blueprint, hop, point) for point in (parent_point, hop.point))
    for was, now in zip_longest(*([tuple(w.shape) for w in weights] for weights in (old, new))):
        if was != now:
            raise ConfigError(
                f"The parent's weights do not fit this clone: where it has {was or 'none'}, the "
                f"changed parameters make {now or 'none'}. Clone it without its weights."
            )
    if sidecar.edits and [w.trainable for w in old] != [w.trainable for w in new]:
        raise ConfigError(
            "The changed parameters freeze other layers, but the parent's callbacks have edited "
            "its model, and a clone keeps what they froze. Clone it without its weights."
        )


def inherit(child: Trainee, sidecar: Sidecar, values: variables.Values) -> None:
    """Take the parent's weights, frozen layers and optimizer state, but not its learning rate."""
    if sidecar.edits:  # otherwise what is frozen is the builder's choice, for each of the two
        with child.retraced_if_edited():
            child.edits.set_flags(sidecar.flags)
    variables.assign(child.groups["weights"], values.get("weights", []))
    optimizers, state = optimizers_of(child.model), values.get("optimizers", [])
    alike = (sidecar.optimizers, sidecar.flags[1]) == (
        child.optimizer_kinds(),
        child.edits.flags()[1],
    )
    if alike and variables.fits(child.groups["optimizers"], state):
        rates = [
            internals.raw(r) for r in map(internals.rate_variable, optimizers) if r is not None
        ]
        own_rates = variables.read(rates)
        variables.assign(child.groups["optimizers"], state)
        variables.assign(rates, own_rates)


def _weights(blueprint: Blueprint, hop: Hop, point: Point) -> list[Any]:
    code = blueprint.code()
    seed, summary = blueprint.settings.seed, Summary(blueprint.layout)
    estimator = build(code.builder, code.params(point), seed, hop.trial, summary)
    with custom_scope(estimator):
        bind(estimator, blueprint.layout)
    return list(estimator.model.weights)
