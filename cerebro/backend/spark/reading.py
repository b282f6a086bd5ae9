"""Having Spark read the files that a user names, so that no row passes through the driver."""

import os
import re
import warnings
from datetime import datetime
from typing import Any

from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from cerebro.backend.spark.cluster import SPARK_ERRORS, first_line
from cerebro.backend.spark.source import SparkSource
from cerebro.data.loading import hive
from cerebro.data.sources import delta as deltas
from cerebro.data.sources.files import TableFiles
from cerebro.data.sources.formats import Delta
from cerebro.data.sources.hugging_face.saved import is_saved_dataset
from cerebro.data.sources.source import AtVersion, ColumnRequest, Source
from cerebro.storage.open_store import OpenStore

_KEY_TYPES = {
    "int64": ("int", "bigint"),
    "double": ("double",),
    "bool": ("boolean",),
    "string": ("string",),
}


class _NotForSpark(Exception):
    """Spark cannot read a path as Arrow does. The message says why."""


def open_files(session: Any, store: OpenStore, data: Any, columns: ColumnRequest) -> Source | None:
    """The Parquet or Delta table at a path. It is None for any table that Spark is not to read.

    That includes one whose order counts, since Spark takes files in the order of their sizes.
    """
    if columns.in_order:
        return None
    try:
        if delta := deltas.as_delta(store, data):
            _, path = deltas.locate_table(store, delta)
            frame, version = _read_delta(session, path, delta)
            return AtVersion(SparkSource(store, frame, columns), version)
        if isinstance(data, str | os.PathLike) and not is_saved_dataset(store, data):
            files = TableFiles.at(store, data)
            path = files.path
            if files.format == "Parquet" and not files.reader(columns).encoded:
                return SparkSource(store, _read_parquet(session, files, columns), columns)
    except _NotForSpark as cause:
        warnings.warn(
            f"{path} is prepared on the driver, since Spark does not read it "
            f"({str(cause)[:200]}). For a large table, pass a DataFrame.",
            stacklevel=1,
        )
    return None


def _read_parquet(session: Any, files: TableFiles, columns: ColumnRequest) -> Any:
    """Reads the rows that Arrow would. Given a folder, Spark passes over plain subfolders."""
    if not (files.store.is_folder or files.path.startswith("hdfs://")):
        raise _NotForSpark("only local and HDFS paths are given to Spark")
    keys = hive.key_types(files.names, columns.requires)
    is_regular = all(
        name.count("/") == len(keys) and list(hive.keys_in(name)) == list(keys)
        for name in files.names
    )
    if keys and not is_regular:
        raise _NotForSpark("it would lose the files that lack some key=value folder")
    reader, paths = session.read.option("mergeSchema", True), [files.path]
    if files.strays or not is_regular:
        reader = reader.option("basePath", _uri(files.folder))
        paths = [f"{files.folder}/{name}" for name in files.names]
    try:
        # Hadoop does not decode percent escapes, but it does expand these.
        uris = [_uri(re.sub(r"([\\*?\[\]{}])", r"\\\1", path)) for path in paths]
        frame = reader.parquet(*uris)
        found = dict(frame.dtypes)
        if texts := [key for key in keys if keys[key] == "string" != found.get(key)]:
            fields = [
                StructField(f.name, StringType()) if f.name in texts else f for f in frame.schema
            ]
            frame = reader.schema(StructType(fields)).parquet(*uris)  # or 01234 would lose its 0
    except SPARK_ERRORS as error:
        raise _NotForSpark(first_line(error)) from error
    for key in filter(columns.requires, keys):  # Spark makes no booleans of keys
        if found.get(key) not in (alike := _KEY_TYPES[keys[key]]):
            frame = frame.withColumn(key, F.col(_quote(key)).cast(alike[-1]))
    return frame


def _read_delta(session: Any, path: str, delta: Delta) -> tuple[Any, int]:
    """The chosen version's rows, and its number."""
    try:
        history = session.sql(f"DESCRIBE HISTORY delta.{_quote(_uri(path))}")
    except SPARK_ERRORS as error:
        needs = "Delta's package, and a connector for the file system"
        raise _NotForSpark(f"it needs {needs}. {first_line(error)}") from error
    if isinstance(delta.timestamp, datetime):
        history = history.where(F.unix_micros("timestamp") <= delta.timestamp.timestamp() * 1e6)
    try:
        version = (
            history.agg(F.max("version")).first()[0] if delta.version is None else delta.version
        )
        if version is None:
            raise deltas.unreadable(path, delta, "it has no version that is so early.")
        frame = session.read.format("delta").option("versionAsOf", version).load(_uri(path))
        _ = frame.schema  # Spark Connect looks for the version only now
    except SPARK_ERRORS as error:
        raise deltas.unreadable(path, delta, first_line(error)) from error
    return frame, version


def _uri(path: str) -> str:
    return path if "://" in path else f"file://{path}"


def _quote(name: str) -> str:
    return f"`{name.replace('`', '``')}`"
