"""Which columns go to which of a model's inputs and outputs."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from cerebro.checks import listed
from cerebro.data.tensors.images import ImageForm
from cerebro.errors import ConfigError, DataError
from cerebro.layout import Column, Selection

PADDING = -100
"""What pads a `masked` wire of integers, as is usual in PyTorch. NaN pads any other."""

PATH = "path"
"""The column that names each image's file, in a table that has one."""

_EXACT = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}  # integers
_FEW_STEPS = 1024


@dataclass(frozen=True)
class Port:
    """An input or an output of a model. None stands for whatever the model leaves open."""

    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None
    aliases: tuple[str, ...] = ()
    image: ImageForm | None = None  # how it would take a column of image files


@dataclass(frozen=True)
class Wire:
    """Columns, side by side, as one tensor with rows of this shape."""

    columns: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    padded_to: tuple[int, ...] | None = None  # a lone ragged column, in place of its longest rows
    classes: tuple[Any, ...] | None = None  # each value becomes its place among these
    one_hot: bool = False
    bounds: tuple[float, float] | None = None  # what a loss can take
    stretches: bool = False  # the input's length is open, so a longer row need not be cut
    lengths: bool | None = None  # it gives the length of each ragged row, and not its values
    masked: bool | None = None  # its padding is a value that no label has, and must not count
    image: ImageForm | None = None  # its column holds files, which are decoded to this
    truncates: bool | None = None  # a row that is too long is cut, and not refused
    may_be_ids: bool | None = None  # the model has a lookup, so its integers must not be rounded

    def keeps_exact(self, column: Column) -> bool:
        """Whether the column may hold ids, none of which was rounded in training."""
        return bool(self.may_be_ids and column.whole) and not is_rounded(column, self.dtype)

    @property
    def padding(self) -> float:
        """The value that pads the rows, if the wire is `masked`."""
        return math.nan if "float" in self.dtype else PADDING


def as_selection(name: str, value: Any, may_be_empty: bool = False) -> Selection:
    """A user's `feature_columns` or `label_columns`, checked, as tuples of names."""

    def names(group: Any) -> tuple[str, ...]:
        if isinstance(group, str):
            return (group,)
        items = tuple(group) if hasattr(group, "__getitem__") else None
        if items is None or not all(isinstance(item, str) for item in items):
            raise ConfigError(f"{name} must be a list of column names; got {value!r}.")
        if not items and (not may_be_empty or isinstance(value, Mapping)):
            raise ConfigError(f"{name} must name at least one column; got {value!r}.")
        return tuple(map(str, items))

    if isinstance(value, Mapping) and value:
        return {key: names(group) for key, group in value.items()}
    return names(value)


def route(
    selection: Selection,
    ports: Sequence[Port],
    columns: Mapping[str, Column],
    side: Literal["input", "output"],
) -> list[tuple[str, ...]]:
    """The columns of each port: as spelled out, else by name, else all in one, else by position."""
    given, known = list(selection), set(selection)
    matches = [next((n for n in (p.name, *p.aliases) if n in known), None) for p in ports]
    by_name = [name for name in matches if name is not None]
    if len(set(by_name)) == len(ports) == len(given):
        return [selection[n] if isinstance(selection, dict) else (n,) for n in by_name]
    if not isinstance(selection, dict):
        if len(ports) == 1:
            return [selection]
        if len(ports) == len(given) and not by_name:
            return [(name,) for name in selection]
    argument = "feature_columns" if side == "input" else "label_columns"
    ours = f"the keys {listed(given)}" if isinstance(selection, dict) else _show(given, columns)
    theirs = ", ".join(f'"{port.name}" {port.shape or ""}'.strip() for port in ports)
    example = ", ".join(f'"{port.name}": [...]' for port in ports)
    raise DataError(
        f"{argument} has {ours}, which cannot be matched with the model's {side}s {theirs}. "
        f"Name the {side}s after the columns, or spell it out: {argument}={{{example}}}."
    )


def natural_shape(names: Sequence[str], columns: Mapping[str, Column]) -> tuple[int, ...]:
    """The shape of a row of these columns: a lone one's own, or else all flat, side by side."""
    if len(names) == 1:
        return columns[names[0]].shape
    return (sum(math.prod(columns[name].shape) for name in names),)


def fitted_shape(have: tuple[int, ...], want: tuple[int | None, ...]) -> tuple[int, ...] | None:
    """Settles the open sizes of `want`, if rows of shape `have` can take it in their order.

    A flat row folds into any shape of its size. Other rows only gain or lose axes of length 1,
    or are flattened: reshaping (3, 32, 32) to (32, 32, 3) would scramble an image.
    """
    if len(have) == len(want) and all(w in (None, h) for h, w in zip(have, want, strict=True)):
        return have
    size, known = math.prod(have), math.prod(w for w in want if w is not None)
    if want.count(None) > 1:
        return fitted_shape((*have, 1), want) if len(have) + 1 == len(want) else None
    shape = tuple(size // known if w is None else w for w in want)
    axes = [[length for length in each if length != 1] for each in (have, shape)]
    fits = math.prod(shape) == size and (axes[0] == axes[1] or min(map(len, axes)) <= 1)
    return shape if fits else None


def padded_shape(column: Column, want: tuple[int | None, ...] | None) -> tuple[int, ...] | None:
    """The shape that a ragged column takes for a port; None for any other column."""
    if not column.ragged:
        return None
    rank = len(column.shape)
    if want is None or len(want) < rank or any(size != 1 for size in want[rank:]):
        return column.shape
    sizes = enumerate(zip(column.shape, want, strict=False))
    return tuple(size if size and axis in column.ragged else own for axis, (own, size) in sizes)


def refuse_long_rows(name: str, longest: tuple[int, ...], room: tuple[int, ...]) -> None:
    for found, size in zip(longest, room, strict=True):
        if found > size:
            raise DataError(
                f'Column "{name}" has rows of up to {found:,} items, and the model takes {size:,}. '
                "To cut them at their ends, train with truncate=True in the Estimator, or shorten "
                "them yourself."
            )


def wire_input(
    names: tuple[str, ...],
    port: Port,
    columns: Mapping[str, Column],
    strict: bool,
    filtered: bool = False,
) -> Wire:
    """The wire from these columns to one of the model's inputs.

    Without `strict`, columns that do not fit go as they are, for a function to mend. If the rows
    are `filtered`, only those that are kept need fit, and they are checked as read.
    """
    chosen = [columns[name] for name in names]
    if port.image and holds_files(chosen):
        return wire_images(chosen[0], port)
    padded = padded_shape(chosen[0], port.shape) if len(chosen) == 1 else None
    natural = padded or natural_shape(names, columns)
    text = _is_text(chosen, port, strict)
    if text and not strict and port.dtype != "string":
        return Wire(names, natural, "string", padded)
    shape = (natural or (1,)) if port.shape is None else fitted_shape(natural, port.shape)
    if shape is None:
        if strict:
            raise DataError(
                f'The model\'s input "{port.name}" takes rows of shape {port.shape}, but it is fed '
                f"{_show(names, columns)}, which gives {natural or (1,)}. Use "
                f"keras.Input({natural or (1,)}), or change feature_columns."
            )
        shape = natural
    stretches = bool(padded and shape[0] == padded[0] and (port.shape or (None,))[0] is None)
    if text:
        return Wire(names, shape, "string", padded, stretches=stretches)
    too_large = any(is_rounded(column, "float32") for column in chosen)
    dtype = port.dtype or (natural_dtype(chosen) if too_large else "float32")
    for column in chosen:
        if not holds(dtype, column.low, column.high, column.whole):
            if not strict:
                return Wire(names, shape, natural_dtype(chosen), padded)
            if not filtered or dtype == "string":
                raise DataError(
                    f'The model\'s input "{port.name}" takes {dtype}, which cannot hold column '
                    f'"{column.name}" ({column.dtype}, from {column.low:g} to {column.high:g}). '
                    "Rescale the column, or give the input another dtype."
                )
    if not strict and any(is_blurred(column, dtype) for column in chosen):
        return Wire(names, shape, natural_dtype(chosen, exact=True), padded)
    for column in chosen:
        remedy = f'Pass standardize=["{column.name}"] to the Estimator, or subtract a constant.'
        refuse_blurred(column, dtype, f"{remedy} Ids need categorical, or an int64 input.")
        _warn_if_rounded(column, dtype)
    return Wire(names, shape, dtype, padded, stretches=stretches)


def holds_files(chosen: Sequence[Column]) -> bool:
    """Whether these are one column of bytes, with one value in a row."""
    return [(column.dtype, column.shape) for column in chosen] == [("bytes", ())]


def wire_images(column: Column, port: Port) -> Wire:
    """The wire from a column of image files to a port that has an `image`."""
    assert port.image
    shape = tuple(size or 1 for size in port.shape or port.image.shape)
    if column.missing and column.fill is not None:
        raise DataError(
            f'Column "{column.name}" lacks an image in {column.missing:,} rows, and no value can '
            f'stand in for one. Pass missing={{"{column.name}": "drop"}} to the search.'
        )
    wire = Wire((column.name,), shape, port.dtype or "float32", image=port.image)
    return wire if holds(wire.dtype, 0, 255, True) else replace(wire, dtype="float32")


def natural_dtype(chosen: Sequence[Column], exact: bool = False) -> str:
    """The type of these columns side by side, where the model states none.

    An `exact` one is for a user's function, and is float64 where float32 would merge values.
    """
    if any(column.is_text for column in chosen):
        return "string"
    if all(map(_holds_integers, chosen)):
        return "int64"
    return "float64" if exact and any(is_blurred(c, "float32") for c in chosen) else "float32"


def lie_close(low: float, high: float) -> bool:
    """Whether float32 has only a few steps between two numbers, so that it may merge others."""
    return 0 < high - low < _FEW_STEPS * _measure_step(max(-low, high))


def is_blurred(column: Column, dtype: str) -> bool:
    """Whether `dtype` would merge values that differ by a good part of the column's range."""
    if dtype != "float32" or column.finest is None:
        return False
    return column.finest < _measure_step(max(-column.low, column.high))


def refuse_blurred(column: Column, dtype: str, remedy: str) -> None:
    if is_blurred(column, dtype):
        step = _measure_step(max(-column.low, column.high))
        span = f"runs from {column.low:.15g} to {column.high:.15g}"
        if column.time:
            span = f"spans {(column.high - column.low) * 86_400:,.0f} seconds"
        raise DataError(
            f'Column "{column.name}" {span}, and float32 would round it to steps of '
            f"{step * 86_400 if column.time else step:.3g}, which merges its values. {remedy}"
        )


def _measure_step(size: float) -> float:
    """The gap between neighbouring float32 values of this size."""
    return math.ulp(size) * 2**29


def is_rounded(column: Column, dtype: str) -> bool:
    """Whether the column has integers so large that `dtype` would merge neighbouring ones."""
    if not column.whole or column.dtype == dtype:
        return False
    return max(-column.low, column.high) > largest_exact(dtype)


def largest_exact(dtype: str) -> float:
    """The size up to which a floating-point type has every integer."""
    return _EXACT.get(dtype, math.inf)


def _holds_integers(column: Column) -> bool:
    """Large ids count even as floats if they have gaps, since pandas then makes them so."""
    if np.dtype(column.dtype).kind in "iub":
        return True
    fits = holds("int64", column.low, column.high, column.whole)
    return bool(column.missing and fits and is_rounded(column, "float32"))


def _warn_if_rounded(column: Column, dtype: str) -> None:
    if is_rounded(column, dtype):
        warnings.warn(
            f'Column "{column.name}" runs from {column.low:.15g} to {column.high:.15g}, and '
            f"{dtype} rounds whole numbers beyond {largest_exact(dtype):,}. If they are ids, give "
            "them an int64 input of their own.",
            stacklevel=1,
        )


def holds(dtype: str, low: float, high: float, whole: bool) -> bool:
    """Whether `dtype` can take the values from `low` to `high`, which may all be `whole`."""
    if dtype == "bool":
        return whole and low >= 0 and high <= 1
    if dtype.startswith(("int", "uint")):
        limits = np.iinfo(dtype)
        return whole and float(limits.min) <= low and high <= float(limits.max)
    if dtype.startswith("float"):
        return max(-low, high) <= float(np.finfo(dtype).max)
    return dtype == "bfloat16"


def _is_text(chosen: Sequence[Column], port: Port, strict: bool) -> bool:
    text = [column for column in chosen if column.is_text]
    if strict and holds_files(chosen) and port.dtype not in (None, "string"):
        raise DataError(
            f'Column "{text[0].name}" holds bytes, but the input "{port.name}" takes numbers of '
            f"shape {port.shape}. For image files, state a height, a width and 1, 3 or 4 "
            "channels, as in keras.Input((224, 224, 3)). Decode others in a transformation_fn."
        )
    if text and port.image and len(chosen) == 1 and not text[0].shape:
        raise DataError(
            f'Column "{text[0].name}" holds text, such as {text[0].example}, but the input '
            f'"{port.name}" takes images. Give it the files\' bytes, as Images(folder) does.'
        )
    if text and (len(text) < len(chosen) or (strict and port.dtype not in (None, "string"))):
        example = f", such as {text[0].example}" if text[0].example else ""
        raise DataError(
            f'Column "{text[0].name}" holds text{example}, but it would feed the input '
            f'"{port.name}", which takes numbers. Correct the values; or name the column in '
            'categorical; or give it a keras.Input((1,), dtype="string") of its own; or decode it '
            "in a transformation_fn."
        )
    return bool(text)


def _show(names: Sequence[str], columns: Mapping[str, Column]) -> str:
    return ", ".join(f'"{name}" {columns[name].shape or ""}'.strip() for name in names)
