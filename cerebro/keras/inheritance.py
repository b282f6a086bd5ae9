"""Starting a child trial from its parent's state."""

from typing import Any

from cerebro.data.summary import Summary
from cerebro.events import Hop, Point
from cerebro.keras import internals, variables
from cerebro.keras.binding import bind
from cerebro.keras.blueprint import Blueprint
from cerebro.keras.building import build
from cerebro.keras.optimizers import optimizers_of
from cerebro.keras.trainee import Sidecar, Trainee


def point_that_fits(blueprint: Blueprint, hop: Hop, parent_point: Point) -> Point:
    """The child's point, less each change that would alter the shapes of the parent's weights."""

    def shapes(point: Point) -> list[Any]:
        code = blueprint.code()
        seed, summary = blueprint.settings.seed, Summary(blueprint.layout)
        estimator = build(code.builder, code.params(point), seed, hop.trial, summary)
        bind(estimator, blueprint.layout)
        return [tuple(weight.shape) for weight in estimator.model.weights]

    wanted, point = shapes(parent_point), parent_point
    for path, value in hop.point.items():
        if value != point[path] and shapes(point | {path: value}) == wanted:
            point = point | {path: value}
    return point


def inherit(child: Trainee, sidecar: Sidecar, values: variables.Values) -> None:
    """Take the parent's weights, frozen layers and optimizer state, but not its learning rate."""
    with child.retraced_if_edited():
        child.edits.set_flags(sidecar.flags)
    variables.assign(child.groups["weights"], values.get("weights", []))
    optimizers, state = optimizers_of(child.model), values.get("optimizers", [])
    if sidecar.optimizers == child.optimizer_kinds() and variables.fits(
        child.groups["optimizers"], state
    ):
        rates = [
            internals.raw(r) for r in map(internals.rate_variable, optimizers) if r is not None
        ]
        own_rates = variables.read(rates)
        variables.assign(child.groups["optimizers"], state)
        variables.assign(rates, own_rates)
