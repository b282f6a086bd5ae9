"""Pickling the parts of a model that predict, with nothing of the table that they do not need."""

from dataclasses import fields, replace
from typing import Any

import pyarrow as pa

from cerebro.data.sources.tables import is_instance
from cerebro.data.summary import Summary
from cerebro.errors import ConfigError
from cerebro.layout import Column, Layout, Piece, Split, Statistics
from cerebro.models.signature import Signature
from cerebro.storage.checksums import checksum
from cerebro.usercode.trimming import TrimmingPickler


class ModelPickler(TrimmingPickler):
    """A pickler that trims a `summary` too, to the columns and statistics that the code names."""

    def __init__(self, signature: Signature, strict: bool = True) -> None:
        super().__init__(strict)
        self._signature = signature
        self._compares = False

    def digest(self, value: Any) -> str:
        """Digests a value's code, and all that the code reaches."""
        self._compares = True
        return checksum(self.pack(value))

    def persistent_id(self, value: Any) -> bytes | None:
        """Spells out each text, so that a digest ignores whether equal ones are one object."""
        return value.encode(errors="replace") if self._compares and type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Summary | Layout | Statistics | Column):
            trimmed = self._trim_summary(value)
            return object.__new__, (type(value),), vars(trimmed)
        columns = _list_columns(value)
        if columns and columns.issuperset(self._signature.input_columns) and not self._compares:
            raise ConfigError(
                "The code that predicts refers to a table of rows, which would leave the store "
                "with it. Compute what it needs from the table in the builder, and refer to that."
            )
        return super().reducer_override(value)

    def _trim_summary(self, part: Summary | Layout | Statistics | Column) -> Any:
        names = self.reach.names
        if isinstance(part, Summary):
            return replace(part)  # which forgets what the builder asked it
        if isinstance(part, Statistics):
            asked = names | {"vocabulary"} if "counts" in names else names
            return Statistics(
                **{f.name: getattr(part, f.name) for f in fields(part) if f.name in asked}
            )
        if isinstance(part, Column):
            classes = part.classes if "classes" in names else None
            return Column(
                part.name, part.dtype, part.shape, 0, 0, part.whole, part.ragged, classes=classes
            )
        kept = names.union(self._signature.columns)
        columns = {name: each for name, each in part.columns.items() if name in kept}
        statistics = {name: each for name, each in part.statistics.items() if name in kept}
        rows = Split("", "", ((Piece("", 0, part.train.rows if "rows" in names else 0),),))
        return Layout(rows, rows, part.features, part.labels, columns, statistics=statistics)


def _list_columns(value: Any) -> set[Any]:
    """Lists a table's columns. Any other value has none."""
    if isinstance(value, pa.Table):
        return set(value.column_names)
    is_frame = any(is_instance(value, library, "DataFrame") for library in ("pandas", "polars"))
    return set(value.columns) if is_frame else set()
