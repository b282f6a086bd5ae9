"""Adding columns to a user's table, and giving it back as the kind of table that it was."""

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from cerebro.checks import listed
from cerebro.data.sources.hugging_face.datasets import DatasetRows, add_columns
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.streams import stream_parts
from cerebro.data.sources.tables import is_instance, kind_of, require_columns, to_arrow
from cerebro.errors import DataError

Compute = Callable[[pa.Table], pa.Table]


def with_columns(data: Any, request: ColumnRequest, added: pa.Schema, compute: Compute) -> Any:
    """`data`, with the `added` columns that `compute` makes from those requested.

    A stream comes back as an Arrow table. If the rows' order counts, `compute` gets them all at
    once.
    """
    if is_instance(data, "polars", "LazyFrame"):
        return _add_lazily(data, request, added, compute)
    kind = kind_of(data)
    if kind == "stream":
        data = pa.concat_tables(stream_parts(data, request), promote_options="permissive")
    refuse_existing(
        data.columns if kind in ("pandas", "polars") else data.column_names, added.names
    )
    if kind == "dataset":
        parts = DatasetRows(data, request).tables()
        computed = map(compute, [pa.concat_tables(parts)] if request.in_order else parts)
        return add_columns(data, pa.concat_tables(computed))
    new = compute(to_arrow(data, request))
    if kind == "polars":
        return data.with_columns(sys.modules["polars"].DataFrame(new))
    if kind == "pandas":
        return data.assign(**{name: _for_pandas(new[name]) for name in new.column_names})
    for name in new.column_names:
        data = data.append_column(name, new[name])
    return data


def refuse_existing(present: Iterable[Any], added: Iterable[str]) -> None:
    if taken := sorted(set(added).intersection(present)):
        raise DataError(
            f"The table already has {listed(taken)}, which the predictions would replace. Rename "
            "or drop that, or name the outputs with set_output_columns."
        )


def _add_lazily(frame: Any, request: ColumnRequest, added: pa.Schema, compute: Compute) -> Any:
    own, turn = frame.collect_schema(), threading.Lock()
    require_columns(request.required, own.names())
    refuse_existing(own.names(), added.names)

    def extend(batch: Any) -> Any:
        with turn:  # Polars calls from many threads
            return with_columns(batch, request, added, compute)

    schema = {**own, **sys.modules["polars"].DataFrame(added.empty_table()).schema}
    pushdowns = {f"{kind}_pushdown": False for kind in ("predicate", "projection", "slice")}
    return frame.map_batches(extend, schema=schema, streamable=True, **pushdowns)


def _for_pandas(column: pa.ChunkedArray) -> Any:
    """Integers with gaps stay integers, since floats would round a class such as 2**60 + 1."""
    if pa.types.is_integer(column.type) and column.null_count:
        return sys.modules["pandas"].array(column.to_pylist(), "Int64")
    return column.to_numpy()
