"""Refusing ids that float32 would merge on their way into a PyTorch model."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cerebro.data.tensors.decoding import Array, flat_rows
from cerebro.data.tensors.wiring import is_rounded
from cerebro.errors import DataError
from cerebro.layout import Column
from cerebro.models.signature import Signature

_CASTS = {"long", "int", "to", "type"}
_REMAINDERS = {"remainder", "fmod", "__mod__"}


def check_ids(draft: Signature, rows: list[Array], run: Callable[[list[Array]], Any]) -> None:
    """Refuses a column whose integers are rounded, if the model makes ids of them as they are.

    Amounts that are scaled or put in buckets first lose nothing that matters.

    Args:
        rows: Real rows, as an array for each wire. The first is run with the column's largest id.
        run: Calls the model on the first of them.
    """
    for wire, array in zip(draft.input_wires, rows, strict=False):
        start = 0
        for column in (draft.columns[name] for name in wire.columns):
            stop = start + math.prod(column.shape)
            if is_rounded(column, wire.dtype):
                before = array.copy()
                flat_rows(array)[0, start:stop] = max(column.low, column.high, key=abs)
                with _LookupWatch(column, float(flat_rows(array)[0, start])):
                    run(rows)
                array[:] = before
            start = stop


class _LookupWatch(TorchFunctionMode):  # type: ignore[misc]
    """Raises if floats that hold this value become integers, or give remainders."""

    def __init__(self, column: Column, value: float) -> None:
        super().__init__()
        self._column, self._value = column, value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", None)
        is_cast = name in _CASTS and getattr(result, "dtype", None) in (torch.int32, torch.int64)
        takes_floats = bool(args) and getattr(args[0], "dtype", None) == torch.float32
        makes_ids = takes_floats and (is_cast or name in _REMAINDERS)
        if makes_ids and (args[0] == self._value).any():
            column = self._column
            raise DataError(
                f'Column "{column.name}" holds ids from {column.low:.0f} to {column.high:.0f}, but '
                "they reach the model as float32, which would give neighbouring ids one number. "
                "Store them as integers, and give them an argument of their own: "
                'feature_columns={"ids": [...], "x": [...]}.'
            )
        return result
