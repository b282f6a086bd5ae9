"""Which of a child trial's parameters can take effect, given its parent's weights."""

from itertools import zip_longest
from typing import NamedTuple

from cerebro.errors import ConfigError
from cerebro.events import Hop, Point
from cerebro.storage.checksums import checksum
from cerebro.training import frameworks
from cerebro.training.spec import SearchSpec


class _Start(NamedTuple):
    """How a builder's weights start out."""

    shapes: list[tuple[int, ...]]
    trainable: list[bool]
    checksums: list[str]


def point_that_fits(spec: SearchSpec, hop: Hop, parent_point: Point) -> Point:
    """The child's point, with the parent's value for each parameter that could have no effect.

    For example, PBT may draw another width, or another initializer. The child starts from its
    parent's weights all the same, so it would report a value that it was never trained with. Such
    a parameter is one that changes the weights' shapes, their first values, or which are frozen.
    """
    parent, again = (_start(spec, hop, parent_point) for _ in range(2))
    seeded = [n for n, value in enumerate(parent.checksums) if value == again.checksums[n]]
    point = parent_point
    for path, value in hop.point.items():
        if value != point[path]:
            child = _start(spec, hop, point | {path: value})
            alike = (child.shapes, child.trainable) == (parent.shapes, parent.trainable)
            if alike and all(child.checksums[n] == parent.checksums[n] for n in seeded):
                point = point | {path: value}
    return point


def require_same_shapes(spec: SearchSpec, hop: Hop, parent_point: Point) -> bool:
    """Refuses a clone that its parent's weights do not fit. Returns whether it freezes others."""
    parent, child = (_start(spec, hop, point) for point in (parent_point, hop.point))
    for was, now in zip_longest(parent.shapes, child.shapes):
        if was != now:
            raise ConfigError(
                f"The parent's weights do not fit this clone: where it has {was or 'none'}, the "
                f"changed parameters make {now or 'none'}. Clone it without its weights."
            )
    return parent.trainable != child.trainable


def _start(spec: SearchSpec, hop: Hop, point: Point) -> _Start:
    spec = spec.of_fold(hop.fold)
    estimator = spec.build(spec.code(), point, hop.trial)
    weights = frameworks.named(estimator.framework).initial_weights(estimator, spec.layout)
    return _Start(
        [weight.value.shape for weight in weights],
        [weight.trainable for weight in weights],
        [checksum(weight.value.tobytes()) for weight in weights],
    )
