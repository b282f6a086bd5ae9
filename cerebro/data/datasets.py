"""Data sets that are read by index, such as PyTorch's, and how they are told from tables."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from cerebro.data.sources.formats import Stored
from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import is_instance
from cerebro.data.tensors.records import list_rows
from cerebro.errors import DataError
from cerebro.storage.open_store import OpenStore
from cerebro.usercode.modules import is_own_name

_TORCH = "torch.utils.data"


def is_dataset(data: Any) -> bool:
    """Whether the data is no table, but makes each of its items when it is asked for that."""
    if is_instance(data, "datasets", "Dataset"):
        return bool(data.format["type"] == "custom")
    if is_instance(data, "datasets", "IterableDataset"):
        return False
    if is_instance(data, _TORCH, "Dataset") or is_instance(data, _TORCH, "DataLoader"):
        return True
    if type(data) is list:
        return bool(data) and isinstance(data[0], Mapping | tuple)
    is_table = hasattr(type(data), "__arrow_c_stream__")
    return is_own_name(type(data).__module__) and is_indexed(data) and not is_table


def is_indexed(data: Any) -> bool:
    """Whether `data[0]` is its first item, and `len` counts them."""
    if isinstance(data, str | bytes | Mapping) or is_instance(data, _TORCH, "IterableDataset"):
        return False
    is_sequence = hasattr(type(data), "__getitem__") and hasattr(type(data), "__len__")
    return is_sequence and not (is_frame(data) or is_instance(data, "dask.dataframe", "DataFrame"))


def check_dataset(name: str, data: Any) -> None:
    """Refuses what cannot be read by index, or is empty. `name` is what the user calls it."""
    kind = type(data).__name__
    if is_instance(data, _TORCH, "DataLoader"):
        raise DataError(
            f"{name} is a DataLoader, but Cerebro shuffles and batches the rows itself. Pass "
            "loader.dataset, and give its batch_size and collate_fn to the Estimator."
        )
    if isinstance(data, Mapping):
        raise DataError(f"{name} is a {kind} of several data sets. Choose one, or join them.")
    if not is_indexed(data):
        raise DataError(
            f"{name} ({kind}) cannot be read by index, so its rows cannot be divided among "
            "workers. Use a map-style Dataset, which has __getitem__ and __len__, or list(data) "
            "if its items fit in memory."
        )
    if not len(data):
        raise DataError(f"{name} is empty. Check the filter or path that made it.")


def as_dataset(store: OpenStore, data: Any) -> Any:
    """New rows for a model that was trained on a data set. A table's rows become dicts."""
    if is_frame(data) or isinstance(data, str | os.PathLike | Stored):
        with closing(open_rows(store, data, ColumnRequest((), True))) as rows:
            data = [row for table in rows.tables() for row in list_rows(table)]
    check_dataset("The model takes a data set, and this data", data)
    return data


def refuse_dataset(data: Any) -> None:
    """Refuses a data set as new rows for a model that was trained on a table."""
    if is_dataset(data):
        raise DataError(
            f"The model was trained on a table's columns, which a {type(data).__name__} lacks. "
            "Pass a table, or call the module that .torch() gives."
        )


def is_frame(data: Any) -> bool:
    frames = ("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table")
    return any(is_instance(data, *each) for each in frames)
