"""A space's points as rows of numbers, for a model to learn from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cerebro.events import Point
from cerebro.space.dimensions import Choice, Range
from cerebro.space.locating import is_number
from cerebro.space.tree import Space

Matrix = np.ndarray[Any, Any]

_ABSENT = -1.0
_MOST_ONE_HOT = 32


class Encoding:
    """Goes between points, units and features.

    A row of units says how far through each dimension a point lies, from 0 to 1. It has NaN for a
    dimension that the point does not reach.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._dimensions = list(space.dimensions.values())
        self._columns = {path: column for column, path in enumerate(space.dimensions)}
        self._branching = [column for path, column in self._columns.items() if space.branches(path)]

    def units(self, points: Sequence[Point]) -> Matrix:
        units = np.full((len(points), len(self._columns)), np.nan)
        for row, point in zip(units, points, strict=True):
            for path, value in point.items():
                column = self._columns[path]
                row[column] = _convert_to_unit(self._dimensions[column], value)
        return units

    def point(self, row: Matrix) -> Point:
        return self._space.point(lambda path, each: each.at(float(row[self._columns[path]])))

    def masked(self, units: Matrix) -> Matrix:
        """Full rows of units, with NaN for the dimensions that their branches do not reach."""
        if not self._branching:
            return units
        masked, reached = np.full_like(units, np.nan), dict[tuple[float, ...], list[int]]()
        for row, target in zip(units, masked, strict=True):
            branch = tuple(self._dimensions[n].at(row[n]) for n in self._branching)
            if branch not in reached:
                reached[branch] = [self._columns[path] for path in self.point(row)]
            target[reached[branch]] = row[reached[branch]]
        return masked

    def features(self, units: Matrix) -> Matrix:
        """Options that are numbers stand in their order. Others get a column each."""
        columns = []
        for dimension, unit in zip(self._dimensions, units.T, strict=True):
            if isinstance(dimension, Range):
                columns.append(unit)
                continue
            count = len(dimension.options)
            index = np.minimum(np.floor(unit * count), count - 1)
            if all(map(is_number, dimension.options)):
                places = np.argsort(np.argsort(dimension.options)) / count
                columns.append(places[np.nan_to_num(index).astype(int)] + 0 * unit)
            elif 2 < count <= _MOST_ONE_HOT:
                columns += [index == option for option in range(count)]
            else:
                columns.append(index / count)
        features: Matrix = np.nan_to_num(np.column_stack(columns), nan=_ABSENT)
        return features


def _convert_to_unit(dimension: Choice | Range, value: float) -> float:
    if isinstance(dimension, Range):
        return dimension.unit_of(value)
    return (value + 0.5) / len(dimension.options)
