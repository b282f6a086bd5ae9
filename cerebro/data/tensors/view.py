"""A trial's view of a table: which rows it keeps, and the tensors that they become."""

import math
import pickle
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from cerebro.checks import listed, suggestion
from cerebro.data.tensors.decoding import (
    Array,
    Cells,
    decode,
    decode_as,
    flat_rows,
    join_plain_numbers,
    missing_error,
    not_a_number,
)
from cerebro.data.tensors.encodings import apply_encoding, list_scales
from cerebro.data.tensors.images import pixels
from cerebro.data.tensors.times import can_mix_zones
from cerebro.data.tensors.wiring import (
    PATH,
    Wire,
    fitted_shape,
    holds,
    largest_exact,
    refuse_long_rows,
)
from cerebro.errors import DataError
from cerebro.layout import Column, column_names

_ROW = "cerebro_row_"
_FLOATS = ("float16", "float32", "float64")
_TIMES = {"instant": "dates or timestamps", "duration": "durations"}


@dataclass(frozen=True)
class View:
    """Converts a table's rows to an array for each wire, in training and in `transform` alike.

    `pairs` are ragged columns that must be equally long in each row, as tags and their words.
    """

    wires: tuple[Wire, ...]
    columns: Mapping[str, Column]
    row_filter: Any = None
    pairs: tuple[tuple[str, str], ...] = ()

    @cached_property
    def names(self) -> list[str]:
        return column_names(*(wire.columns for wire in self.wires))

    @cached_property
    def wanted(self) -> list[str]:
        """The columns to read: its `names`, and any by which it can name a damaged image."""
        return column_names(tuple(self.names), (PATH,) * any(wire.image for wire in self.wires))

    @cached_property
    def key(self) -> Hashable:
        """A cache key, which is equal for views that give equal arrays."""
        encodings = (self.columns[name].encoding for name in self.names)
        return self.wires, self.rows_key, tuple(each and each.key for each in encodings)

    @cached_property
    def rows_key(self) -> Hashable:
        """A cache key, which is equal for views that keep the same rows, and fill them alike."""
        gaps = frozenset((c.name, c.fill) for c in self._gappy if c.drop or c.strategy)
        return gaps, pickle.dumps(self.row_filter)

    @property
    def keeps_all(self) -> bool:
        return self.row_filter is None and not any(column.drop for column in self._gappy)

    def describe_filters(self) -> str:
        """Names what leaves rows out, for a message."""
        causes = [] if self.row_filter is None else [f"row_filter {self.row_filter}"]
        if any(column.drop for column in self._gappy):
            causes.append('missing="drop"')
        return " or ".join(causes)

    @cached_property
    def _gappy(self) -> list[Column]:
        return [column for column in self._raw.values() if column.missing]

    @cached_property
    def _raw(self) -> dict[str, Column]:
        return {name: self.columns[name].raw for name in self.names}

    @cached_property
    def row_bytes(self) -> int:
        """The size of one row of the arrays; for text, on average."""
        return max(1, sum(map(self._row_bytes, self.wires)))

    def filter_names(self, schema: pa.Schema) -> list[str]:
        """The columns that the filter reads. Arrow does not say, so each is left out in turn."""
        if self.row_filter is None:
            return []
        text = str(self.row_filter)
        names = [name for name in schema.names if name in text]
        empty = pa.schema([schema.field(name) for name in names]).empty_table()
        if error := self._filter_error(empty):
            unknown = error.partition("FieldRef.Name(")[2].partition(") in")[0]
            lacking = f'there is no column "{unknown}".{suggestion(unknown, schema.names)}'
            why = lacking if unknown else f"{error}."
            raise DataError(
                f"row_filter {self.row_filter} cannot be used: {why} "
                f"The columns are {listed(f'{field.name}: {field.type}' for field in schema)}."
            )
        return [name for name in names if self._filter_error(empty.drop_columns([name]))]

    def by_length(self, table: pa.Table) -> Iterator[tuple["View", Array]]:
        """The numbers of the table's rows, in groups, each with a view that cuts none of them.

        A row is padded no further than in training, so its neighbours cannot sway its prediction.
        """
        if not any(wire.stretches for wire in self.wires):
            yield self, np.arange(len(table))
            return
        lengths = np.zeros((len(table), len(self.wires)), "int64")
        for number, wire in enumerate(self.wires):
            axes = decode(wire.columns[0], table[wire.columns[0]]).axes if wire.stretches else ()
            if axes:
                lengths[:, number] = np.where(axes[0].lengths > wire.shape[0], axes[0].lengths, 0)
        for group in np.unique(lengths, axis=0).tolist() if lengths.any() else lengths[:1].tolist():
            wires = tuple(
                replace(w, shape=(n, *w.shape[1:]), padded_to=(n, *(w.padded_to or ())[1:]))
                if n
                else w
                for w, n in zip(self.wires, group, strict=True)
            )
            yield replace(self, wires=wires), np.flatnonzero((lengths == group).all(axis=1))

    def convert(self, table: pa.Table, filter_names: list[str]) -> tuple[list[Array], Array]:
        """An array for each wire, and the numbers of the table's rows that they hold."""
        kept, given = np.arange(len(table)), table
        if self.row_filter is not None:
            numbered = table.select(filter_names).append_column(_ROW, pa.array(kept))
            kept = np.sort(numbered.filter(self.row_filter)[_ROW].to_numpy())
            table = table.select(self.names).take(kept)
        ready = [self._join_plain_numbers(wire, table) for wire in self.wires]
        pairs = list(zip(self.wires, ready, strict=True))
        names = column_names(*(wire.columns for wire, array in pairs if array is None))
        cells = {name: decode_as(self._raw[name], table[name]) for name in names}
        dropped = np.zeros(len(table), bool)
        for name in names:
            dropped |= cells[name].missing & self._raw[name].drop
        if dropped.any():
            kept, table = kept[~dropped], table.select(names).filter(pa.array(~dropped))
            cells = {name: decode_as(self._raw[name], table[name]) for name in names}
            pairs = [(wire, None if array is None else array[~dropped]) for wire, array in pairs]
        for name, each in cells.items():
            if self._raw[name].fill is None and each.missing.any():
                raise missing_error(
                    name, int(each.missing.sum()), each.rows, "Fill or remove them here, or pass"
                )
        for label, feature in self.pairs:
            _require_paired(label, feature, cells)
        arrays = [self._assemble(w, cells, given, kept) if a is None else a for w, a in pairs]
        return arrays, kept

    def _join_plain_numbers(self, wire: Wire, table: pa.Table) -> Array | None:
        """A wire of many columns, if they hold plain numbers that it can take as they are.

        This spares a wide table the steps that `_assemble` takes for each column. Anything
        unusual is left to that, which fills or drops it, or names the column at fault.
        """
        if wire not in self._plain_wires:
            return None
        by_type = defaultdict(list)
        for number, column in enumerate(map(table.column, wire.columns)):
            by_type[column.type.id].append((number, column))
        scales = self._plain_wires[wire]
        rows = np.empty(
            (len(table), len(wire.columns)), wire.dtype if scales is None else "float64"
        )
        for members in by_type.values():
            numbers, columns = zip(*members, strict=True)
            values = join_plain_numbers(columns)
            if values is None:
                return None
            with np.errstate(over="ignore"):
                rows[:, numbers if len(by_type) > 1 else slice(None)] = values.T
        if scales is not None:
            with np.errstate(over="ignore"):
                rows = ((rows - scales[0]) / scales[1]).astype(wire.dtype)
        largest = np.maximum(rows.max(initial=0), -rows.min(initial=0))
        if not largest < np.finfo(wire.dtype).max:  # as with a NaN
            return None
        if largest >= largest_exact(wire.dtype):
            sizes = np.abs(rows).max(axis=0)
            for name in np.array(wire.columns, object)[sizes >= largest_exact(wire.dtype)]:
                _check_new_integers(self.columns[name], table[name].to_numpy(), wire)
        return rows.reshape(len(table), *wire.shape)

    @cached_property
    def _plain_wires(self) -> dict[Wire, Array | None]:
        """The wires of floats that had several columns of single numbers in training.

        Each has its columns' means and deviations, if any is standardized.
        """
        found = {}
        for wire in self.wires:
            is_encoded = wire.bounds or wire.classes or wire.one_hot or wire.lengths
            if len(wire.columns) > 1 and wire.dtype in _FLOATS and not is_encoded:
                columns = [self.columns[name] for name in wire.columns]
                if all(map(_is_plain_number, columns)):
                    found[wire] = list_scales(columns) if any(c.encoding for c in columns) else None
        return found

    def _assemble(self, wire: Wire, cells: dict[str, Cells], table: pa.Table, kept: Array) -> Array:
        """Makes a wire's array from `cells`, which are those of the `kept` rows of `table`."""
        dtype, rows = object if wire.dtype == "string" else wire.dtype, len(kept)
        if not rows:
            return np.zeros((0, *wire.shape), dtype)
        if wire.lengths:
            axes = cells[wire.columns[0]].axes  # a column of nulls has none
            return axes[0].lengths.astype(dtype) if axes else np.zeros(rows, dtype)
        if wire.image:
            return _decode_images(wire, cells[wire.columns[0]], table, kept)
        columns = [self.columns[name] for name in wire.columns]
        if wire.masked or (wire.classes is not None and columns[0].ragged):
            return _pad_labels(columns[0], cells[wire.columns[0]], wire)
        parts = [
            _encode(c, apply_encoding(c, _densify(c.raw, cells[c.name], wire)), wire)
            for c in columns
        ]
        joined = np.concatenate([*map(flat_rows, parts)], axis=1, dtype=dtype, casting="unsafe")
        return joined.reshape(rows, *wire.shape)

    def _row_bytes(self, wire: Wire) -> int:
        if wire.dtype != "string":
            return math.prod(wire.shape) * np.dtype(wire.dtype).itemsize
        stored = sum(self.columns[name].row_bytes for name in wire.columns)
        return stored + 64 * math.prod(wire.shape)  # each string is a Python object

    def _filter_error(self, table: pa.Table) -> str | None:
        try:
            table.filter(self.row_filter)
        except (pa.ArrowException, TypeError) as error:
            return str(error).partition("\n")[0]
        return None


def _is_plain_number(column: Column) -> bool:
    raw, is_coded = column.raw, column.encoding and column.encoding.vocabulary is not None
    return not (raw.shape or raw.is_text or raw.time or is_coded)


def _require_paired(label: str, feature: str, cells: dict[str, Cells]) -> None:
    labels, items = cells[label].axes, cells[feature].axes
    if not (labels and items):
        return
    unpaired = (labels[0].lengths != items[0].lengths) & ~(labels[0].nulls | items[0].nulls)
    for row in np.flatnonzero(unpaired)[:1]:
        raise DataError(
            f'A row has {items[0].lengths[row]:,} items in "{feature}" and '
            f'{labels[0].lengths[row]:,} in "{label}", so its labels would be scored against the '
            "wrong steps. Give each item one label. If the output's steps are not those of the "
            "feature, pad the labels to one length yourself."
        )


def _decode_images(wire: Wire, cells: Cells, table: pa.Table, kept: Array) -> Array:
    assert wire.image
    name = wire.columns[0]
    if cells.bad.any():
        raise DataError(
            f'Column "{name}" lacks an image in {cells.bad.sum():,} of {cells.rows:,} rows. Remove '
            f'them, or pass missing={{"{name}": "drop"}} to the search.'
        )
    if cells.dtype != "bytes" or cells.axes:
        raise DataError(
            f'Column "{name}" has type {table[name].type}, but the model was trained on the bytes '
            "of image files. Prepare it as the training table was."
        )

    def describe(number: int) -> str:
        file, has_path = cells.leaves[number], table.column_names.count(PATH) == 1
        path = table[PATH][kept[number]].as_py() if has_path else None
        if isinstance(path, str):
            return f'The file {path}, in column "{name}",'
        return f'A value in column "{name}", of {len(file):,} bytes that start {file[:16]!r},'

    return pixels(cells.leaves, wire.image, wire.dtype, describe).reshape(cells.rows, *wire.shape)


def _pad_labels(column: Column, cells: Cells, wire: Wire) -> Array:
    """Pads ragged labels. Only their own values are numbered and checked, and not the padding."""
    values = _densify(column, cells, wire)
    own = cells.unpadded(values.shape[1:])
    labels = _encode(column, values[own], wire)
    padded = np.full(
        (*own.shape, *labels.shape[1:]), wire.padding if wire.masked else 0, wire.dtype
    )
    padded[own] = labels
    return padded.reshape(cells.rows, *wire.shape)


def _encode(column: Column, values: Array, wire: Wire) -> Array:
    """A column's values, checked, and as class numbers or one-hot if the wire takes them so."""
    if wire.classes is not None:
        values = _number(wire, values)
    _check_values(column.name, values, wire)
    _check_new_integers(column, values, wire)
    return np.asarray(values[..., None] == np.arange(wire.shape[-1])) if wire.one_hot else values


def _densify(column: Column, cells: Cells, wire: Wire) -> Array:
    """A column's cells as one array. It refuses a type or a shape unlike that of training."""
    shape, name = wire.padded_to or column.shape, column.name
    if isinstance(column.fill, tuple):
        if not cells.missing.any():
            return _densify(replace(column, fill=None), cells, wire)
        values = flat_rows(_densify(replace(column, fill=math.nan), cells, wire))
        return np.where(np.isnan(values), column.fill, values).reshape(cells.rows, *shape)
    if cells.bad.all() and not any(cells.extents):  # nulls may come with any type
        fill = str(column.fill) if column.is_text else column.fill
        return np.full((cells.rows, *shape), fill, object if column.is_text else None)
    if (cells.leaves.dtype == object) != column.is_text and not cells.bad.all():
        odd = not_a_number(cells.leaves[~cells.bad]) if cells.leaves.dtype == object else None
        found = f"text, such as {odd}" if odd else cells.dtype
        then = "times, which text must spell in ISO 8601" if column.time else column.dtype
        raise DataError(
            f'Column "{name}" holds {found}, but the model was trained on {then}. '
            "Prepare it as the training table was."
        )
    if cells.time != column.time and not cells.bad.all():
        found, then = (_TIMES.get(str(each.time), each.dtype) for each in (cells, column))
        raise DataError(
            f'Column "{name}" holds {found}, but the model was trained on {then}. Prepare it as '
            "the training table was."
        )
    if not can_mix_zones(cells.zone, column.zone) and not cells.bad.all():
        found, then = (
            f"in {each.zone}" if each.zone else "with no zone" for each in (cells, column)
        )
        raise DataError(
            f'Column "{name}" holds times {found}, but the model was trained on times {then}. '
            "Give them a zone, or take it away, as with pandas's dt.tz_localize."
        )
    if cells.period and column.period and cells.period != column.period:
        raise DataError(
            f'Column "{name}" holds periods of "{cells.period}", but the model was trained on '
            f'periods of "{column.period}". Convert them, as with pandas\'s dt.asfreq.'
        )
    even = [n for n in range(len(shape)) if n not in column.ragged]
    if len(cells.axes) == len(shape) and all(
        cells.extents[n] in (None, (shape[n], shape[n])) for n in even
    ):
        if not wire.truncates:
            refuse_long_rows(name, cells.shape, shape)
        values = cells.dense(shape, column.fill)
        return np.where(values == 0, "", values) if column.is_text and cells.bad.all() else values
    if column.ragged or cells.ragged or fitted_shape(cells.shape, shape) is None:
        found = "of different sizes, up to" if cells.ragged else "of shape"
        raise DataError(
            f'Column "{name}" has rows {found} {cells.shape}, but the model was trained on '
            f"{column.shape}. Prepare it as the training table was."
        )
    return cells.dense(cells.shape, column.fill)


def _number(wire: Wire, values: Array) -> Array:
    """Each label's number among the wire's classes."""
    places = {value: place for place, value in enumerate(wire.classes or ())}
    places |= {value.encode(): place for value, place in places.items() if isinstance(value, str)}
    try:
        return np.array([places[value] for value in values.ravel().tolist()]).reshape(values.shape)
    except KeyError as unknown:
        raise DataError(
            f'Column "{wire.columns[0]}" has the label {unknown}, which is not among its classes: '
            f"{listed(wire.classes or ())}."
        ) from None


def _check_new_integers(column: Column, values: Array, wire: Wire) -> None:
    """Refuses new ids that are larger than any in training, and would be rounded."""
    if not wire.keeps_exact(column):
        return
    large = values[np.abs(values) > largest_exact(wire.dtype)]
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = large[large.astype(wire.dtype).astype(large.dtype) != large]
    if len(rounded):
        raise DataError(
            f'Column "{column.name}" has integers such as {rounded[0]:.0f}, which the model\'s '
            f"{wire.dtype} input would round. If they are ids, train it with an int64 input. If "
            f"they are amounts, convert the column to {wire.dtype}."
        )


def _check_values(name: str, values: Array, wire: Wire) -> None:
    """Refuses values that the wire cannot take. Casting would round or wrap them in silence."""
    dtype = "int64" if wire.one_hot else wire.dtype
    if dtype == "string" or not values.size:
        return
    if wire.bounds is None and np.can_cast(values.dtype, dtype):
        return
    low, high = float(values.min()), float(values.max())
    whole = values.dtype.kind != "f" or "float" in dtype or bool((values % 1 == 0).all())
    least, most = wire.bounds or (low, high)
    if not holds(dtype, low, high, whole) or low < least or high > most:
        limits = f" from {least:g} to {most:g}" if wire.bounds else ""
        raise DataError(
            f'Column "{name}" has {"values" if whole else "fractions"} from {low:g} to {high:g}, '
            f"but the model takes {dtype}{limits} there. Convert the column, or filter out those "
            "rows."
        )
