"""Adding columns to a user's table, and giving it back as the kind of table that it was."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from cerebro.data.sources.hugging_face.datasets import DatasetRows, add_columns
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.streams import stream_parts
from cerebro.data.sources.tables import is_instance, kind_of, require_columns, to_arrow

Compute = Callable[[pa.Table], pa.Table]


def with_columns(data: Any, request: ColumnRequest, added: pa.Schema, compute: Compute) -> Any:
    """`data`, with the `added` columns that `compute` makes from those requested.

    They replace any of the same names. A stream comes back as an Arrow table. If the rows'
    order counts, `compute` gets them all at once.
    """
    if is_instance(data, "polars", "LazyFrame"):
        return _add_lazily(data, request, added, compute)
    kind = kind_of(data)
    if kind == "dataset":
        parts = DatasetRows(data, request).tables()
        computed = map(compute, [pa.concat_tables(parts)] if request.in_order else parts)
        return add_columns(data, pa.concat_tables(computed))
    if kind == "stream":
        data = pa.concat_tables(stream_parts(data, request), promote_options="permissive")
    new = compute(to_arrow(data, request))
    if kind == "polars":
        return data.with_columns(sys.modules["polars"].DataFrame(new))
    if kind == "pandas":
        return data.assign(**{name: new[name].to_numpy() for name in new.column_names})
    data = data.drop_columns([name for name in new.column_names if name in data.column_names])
    for name in new.column_names:
        data = data.append_column(name, new[name])
    return data


def _add_lazily(frame: Any, request: ColumnRequest, added: pa.Schema, compute: Compute) -> Any:
    own, turn = frame.collect_schema(), threading.Lock()
    require_columns(request.required, own.names())

    def extend(batch: Any) -> Any:
        with turn:  # Polars calls from many threads
            return with_columns(batch, request, added, compute)

    schema = {**own, **sys.modules["polars"].DataFrame(added.empty_table()).schema}
    pushdowns = {f"{kind}_pushdown": False for kind in ("predicate", "projection", "slice")}
    return frame.map_batches(extend, schema=schema, streamable=True, **pushdowns)
