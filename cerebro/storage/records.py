"""JSON for dataclasses and for the values that JSON lacks. Reading it runs no stored code."""

import dataclasses
import json
import math
from types import ModuleType
from typing import Any

_TAG = "$"


class UnknownName(ValueError):
    """A record names a class or fields that the codec does not have. Its `args` are the names."""


class Codec:
    """Writes and reads the dataclasses that `modules` define, and no others."""

    def __init__(self, *modules: ModuleType) -> None:
        self._classes = {
            _get_stored_name(value): value
            for module in modules
            for value in vars(module).values()
            if isinstance(value, type) and dataclasses.is_dataclass(value)
        }
        self._decoder = json.JSONDecoder(object_hook=self._untag)
        self._sound: set[tuple[str, ...]] = set()

    def dumps(self, value: Any) -> bytes:
        return json.dumps(_tag(value), allow_nan=False, separators=(",", ":")).encode()

    def loads(self, text: bytes) -> Any:
        """Raises ValueError for anything that `dumps` would not have written."""
        try:
            return self._decoder.decode(text.decode())
        except (KeyError, TypeError) as error:
            raise ValueError(f"a record is incomplete: {error}") from error

    def _untag(self, fields: dict[str, Any]) -> Any:
        match fields.pop(_TAG, None):
            case None:
                return fields
            case "tuple":
                return tuple(fields["items"])
            case "dict":
                return dict(fields["items"])
            case "float":
                return float(fields["text"])
            case name:
                return self.make_record(name, fields)

    def make_record(self, name: str, fields: dict[str, Any]) -> Any:
        """Make the dataclass of that stored name, with these fields.

        Frozen classes are slow to construct, so that is done only to check new fields.
        """
        if name not in self._classes:
            raise UnknownName(name)
        kind, form = self._classes[name], (name, *fields)
        if form in self._sound:
            record: Any = object.__new__(kind)
            vars(record).update(fields)  # the class itself holds the defaults
            return record
        if unknown := fields.keys() - {field.name for field in dataclasses.fields(kind)}:
            raise UnknownName(*sorted(f"{name}.{field}" for field in unknown))
        record = kind(**fields)
        if all(key in fields or hasattr(kind, key) for key in vars(record)):
            self._sound.add(form)
        return record


def _get_stored_name(kind: type) -> str:
    """The name that a class is stored under: its own, or the one it had before it was renamed."""
    return str(getattr(kind, "stored_as", kind.__name__))


def _tag(value: Any) -> Any:
    """`value` as plain JSON, with a tag on whatever JSON lacks."""
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: "float", "text": str(value)}
    if isinstance(value, list):
        return [_tag(item) for item in value]
    if isinstance(value, tuple):
        return {_TAG: "tuple", "items": [_tag(item) for item in value]}
    if isinstance(value, dict):
        if all(isinstance(key, str) and key != _TAG for key in value):
            return {key: _tag(item) for key, item in value.items()}
        return {_TAG: "dict", "items": [[_tag(k), _tag(v)] for k, v in value.items()]}
    if dataclasses.is_dataclass(value):
        fields = {
            field.name: _tag(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if not (field.default is None and getattr(value, field.name) is None)
        }
        return {_TAG: _get_stored_name(type(value)), **fields}
    return value
