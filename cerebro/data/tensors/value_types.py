"""Finding the Arrow type that holds some Python values exactly, if there is one."""

from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

_LISTS = {list, tuple, np.ndarray}
_EXACT_FLOATS = 2**53


class ValueTypes:
    """What has been seen at one place in a column's values. It takes them a block at a time.

    A struct would give every record the keys of all, and one type to each key. So records have an
    Arrow type only if they already agree in both.

    Attributes:
        examples: A value of each Python type that was met, other than None.
    """

    def __init__(self, is_in_record: bool = False) -> None:
        self.examples: dict[type, Any] = {}
        self._is_in_record = is_in_record
        self._low = self._high = 0
        self._items: ValueTypes | None = None
        self._fields: dict[str, ValueTypes] = {}
        self._is_uneven = False

    def add(self, values: list[Any]) -> None:
        kinds = set(map(type, values))
        for kind in kinds - {type(None)}:
            own: list[Any] = values
            if len(kinds) > 1:
                own = [each for each in values if type(each) is kind]
            self.examples.setdefault(kind, own[0])
            if kind is int:
                self._low, self._high = min(self._low, *own), max(self._high, *own)
            elif kind in _LISTS:
                self._items = self._items or ValueTypes(self._is_in_record)
                self._items.add(list(chain.from_iterable(own)))
                self._is_uneven |= kind is np.ndarray and any(each.ndim > 1 for each in own)
            elif issubclass(kind, dict):
                self._add_records(own)

    def find_type(self) -> pa.DataType | None:
        """Finds the type; None if every type would change a value."""
        kinds = set(self.examples)
        if self._is_uneven:
            return None
        if self._items and kinds <= _LISTS:
            inner = self._items.find_type()
            return None if inner is None else pa.list_(inner)
        if kinds == {int, float} and not self._is_in_record:
            return pa.float64() if max(-self._low, self._high) <= _EXACT_FLOATS else None
        if len(kinds) > 1:
            return None
        if kinds == {int} and not -(2**63) <= self._low <= self._high < 2**63:
            return pa.uint64() if self._low >= 0 and self._high < 2**64 else None
        if self._fields:
            fields = {key: each.find_type() for key, each in self._fields.items()}
            return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
        return pa.infer_type(list(self.examples.values()))

    def _add_records(self, records: list[dict[Any, Any]]) -> None:
        if not self._fields:
            self._fields = {key: ValueTypes(is_in_record=True) for key in records[0]}
        keys = tuple(self._fields)
        is_named = keys and all(isinstance(key, str) for key in keys)
        self._is_uneven |= not is_named or set(map(tuple, records)) != {keys}
        if not self._is_uneven:
            for key, field in self._fields.items():
                field.add([record[key] for record in records])
