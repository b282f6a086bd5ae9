"""Which of a child trial's parameters can take effect, given its parent's weights."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count, zip_longest
from typing import NamedTuple

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.events import Hop, Point
from cerebro.models.arrays import Values
from cerebro.models.frozen import read_references
from cerebro.storage.checksums import checksum
from cerebro.training import frameworks
from cerebro.training.builds.inventory import Items, take_inventory
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.sidecar import Extras
from cerebro.training.spec import SearchSpec


class _Start(NamedTuple):
    """How a builder's weights start out.

    `workings` is the inventory of all else that it makes, less what only sets first weights.
    """

    shapes: list[tuple[int, ...]]
    trainable: list[bool]
    checksums: list[str]
    workings: Items


class Succession:
    """Compares what the builder makes for a child with what it makes for the parent.

    A child takes its parent's weights, so a parameter that sets only their first values would be
    reported without ever having applied. But it keeps its own *constants*: weights that do not
    train, and that its parent has never changed, such as a loss's class weights.
    """

    def __init__(self, spec: SearchSpec, hop: Hop, parent_point: Point, values: Values) -> None:
        self._spec, self._hop, self._parent_point = spec.of_fold(hop.fold), hop, parent_point
        self._starts: list[tuple[Point, _Start]] = []
        self._parent = parent = self._start(parent_point)
        self._constants = {
            position
            for position, weight in _by_position(values).items()
            if position < len(parent.checksums)
            and not parent.trainable[position]
            and checksum(weight.tobytes()) == parent.checksums[position]
        }

    def plan(self, parent_refroze: bool) -> Hop:
        """The hop with the child's final point and `constants`. Refuses a change that is idle."""
        point = self._hop.point if self._hop.exact else self._find_point_that_fits()
        child = self._start(point)
        if self._hop.exact:
            self._require_same_shapes(child)
            self._require_changes_apply(child)
        if parent_refroze and child.trainable != self._parent.trainable:
            raise ConfigError(
                "The changed parameters freeze other layers, but a clone keeps what the parent's "
                "callbacks froze or thawed. Clone it without its weights."
            )
        own = [
            n for n in sorted(self._constants) if child.checksums[n] != self._parent.checksums[n]
        ]
        return replace(self._hop, point=point, constants=tuple(own))

    def _find_point_that_fits(self) -> Point:
        """The child's point, with the parent's value for each parameter that could have no effect.

        PBT may draw another width, another initializer, or another choice of frozen layers.
        """
        parent, point = self._parent, self._parent_point
        for path, value in self._hop.point.items():
            if value != point[path]:
                child = self._start(point | {path: value})
                alike = (child.shapes, child.trainable) == (parent.shapes, parent.trainable)
                if alike and not self._start_apart(child, parent):
                    point = point | {path: value}
        return point

    def _require_same_shapes(self, child: _Start) -> None:
        for was, now in zip_longest(self._parent.shapes, child.shapes):
            if was != now:
                raise ConfigError(
                    f"The parent's weights do not fit this clone: where it has {was or 'none'}, "
                    f"the changed parameters make {now or 'none'}. Clone it without its weights."
                )

    def _require_changes_apply(self, child: _Start) -> None:
        """Refuses changes that, together or alone, alter nothing but weights that are replaced."""
        if not self._start_apart(child, self._parent):
            return
        point, before = self._hop.point, self._parent_point
        changed = [path for path in point if point[path] != before.get(path)]
        idle = changed if child.workings == self._parent.workings else []
        for path in changed if not idle and len(changed) > 1 else ():
            others = {other: point[other] for other in changed if other != path}
            with suppress(Exception):  # the builder need not take that mix of parameters
                without = self._start(before | others)
                if without.workings == child.workings and self._start_apart(child, without):
                    idle.append(path)
        if idle:
            raise ConfigError(
                f"The change of {listed(idle)} sets only how weights start, and a clone starts "
                "from its parent's, so it would never apply. Clone it without its weights."
            )

    def _start_apart(self, one: _Start, other: _Start) -> bool:
        """Whether they differ in the first values of a weight that the child takes over."""
        pairs = enumerate(zip(one.checksums, other.checksums, strict=False))
        apart = [n for n, (first, second) in pairs if first != second and n not in self._constants]
        return any(position in self._seeded for position in apart)

    @cached_property
    def _seeded(self) -> set[int]:
        """The positions of the weights that a second build of the parent starts alike."""
        again = self._build(self._parent_point).checksums
        return {n for n, first in enumerate(self._parent.checksums) if first == again[n]}

    def _start(self, point: Point) -> _Start:
        for known, start in self._starts:
            if known == point:
                return start
        self._starts.append((point, start := self._build(point)))
        return start

    def _build(self, point: Point) -> _Start:
        with self._spec.built(point, self._hop.trial) as estimator:
            items = take_inventory(estimator).items() if self._hop.exact else ()
            framework = frameworks.named(estimator.framework)
            weights = framework.initial_weights(estimator, self._spec.layout)
        return _Start(
            [weight.value.shape for weight in weights],
            [weight.trainable for weight in weights],
            [checksum(weight.value.tobytes()) for weight in weights],
            {path: item for path, item in items if isinstance(item, str) and "init" not in path},
        )


def inherit(child: BuiltTrial, constants: tuple[int, ...], extras: Extras, values: Values) -> None:
    """Gives a new child its parent's state, but for the weights at the positions `constants`."""
    if constants:
        own, weights = _by_position(child.model.capture()[1]), _by_position(values)
        weights |= {position: own[position] for position in constants}
        values = values | {"weights": list(weights.values())}
    child.model.inherit(extras, values)


def _by_position(values: Values) -> dict[int, Array]:
    """The weights that a checkpoint holds itself, by their positions among all of the model's."""
    shared = read_references(values)
    positions = (position for position in count() if position not in shared)
    return dict(zip(positions, values.get("weights", []), strict=False))
