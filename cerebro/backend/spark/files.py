"""Writing a Spark DataFrame as files with given names, from the executors."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as F
from pyspark.sql import types

from cerebro.backend.spark.cluster import portable_call
from cerebro.backend.spark.sessions import find_cluster
from cerebro.data.prepare.partitions import data_files
from cerebro.data.prepare.versions import read_stored_version
from cerebro.data.prepare.writing import gather_tables, write_parquet
from cerebro.data.sources.source import PrepareOptions, table_changed
from cerebro.errors import DataError, StoreError
from cerebro.layout import FileVersion
from cerebro.storage.open_store import OpenStore

FILE = "cerebro_file_"

_SPARK_SCHEMA = "org.apache.spark.sql.parquet.row.metadata"


def write_files(
    frame: Any, store: OpenStore, targets: list[str], options: PrepareOptions
) -> dict[str, FileVersion]:
    """Write the rows to `targets`, and return each file's version.

    The column `FILE` numbers each row's target. One task has all of a file's rows, in order.
    """
    for folder in {target.rpartition("/")[0] for target in targets}:
        store.make_folder(folder)
    versions = (_by_spark if store.is_local else _by_arrow)(frame, store, targets, options)
    return dict(zip(targets, versions, strict=True))


def _by_spark(
    frame: Any, store: OpenStore, targets: list[str], options: PrepareOptions
) -> list[FileVersion]:
    """Write with Spark's own Parquet writer, which adds page checksums of its own accord."""
    written = f"{targets[-1].rpartition('/')[0]}/_spark"
    settings = {"parquet.block.size": options.row_group_bytes, "maxRecordsPerFile": 0}
    frame.write.partitionBy(FILE).options(**settings).parquet(f"file://{written}")
    for number, target in enumerate(targets):
        folder = f"{written}/{FILE}={number}"
        files = data_files(store, folder)
        if len(files) != 1:
            raise DataError(
                f"Spark wrote {len(files)} files to {folder}, not one. On a cluster, the "
                "driver and every executor must see the store at the same path."
            )
        store.move(f"{folder}/{files[0]}", target)
    return find_cluster(frame.sparkSession).map(
        partial(read_stored_version, store), targets, math.inf
    )


def _by_arrow(
    frame: Any, store: OpenStore, targets: list[str], options: PrepareOptions
) -> list[FileVersion]:
    """Write with Arrow on the executors, to a remote store.

    Spark may have no connector for the store, and would need its credentials in its settings.
    """
    fields, schema = frame.schema.fields, frame.drop(FILE).schema.json()
    upload = portable_call(partial(_upload, store, targets, options, schema))
    plain = [
        F.unwrap_udt(F.col(f"c{n}"))
        if isinstance(field.dataType, types.UserDefinedType)
        else F.col(f"c{n}")
        for n, field in enumerate(fields)
    ]
    numbered = frame.toDF(*(f"c{n}" for n in range(len(fields))))
    with find_cluster(frame.sparkSession).drivers_python():
        reports = numbered.select(*(c.alias(f"c{n}") for n, c in enumerate(plain))).mapInArrow(
            upload, "report string"
        )
    versions = {}
    for report in (json.loads(row.report) for row in reports.collect()):
        if "error" in report:
            raise StoreError(f"An executor failed to write to the store. {report['error']}")
        versions[report["number"]] = FileVersion(**report["version"])
    if len(versions) < len(targets):
        raise table_changed()
    return [versions[number] for number in range(len(targets))]


def _upload(
    store: OpenStore,
    targets: list[str],
    options: PrepareOptions,
    schema: str,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """Write a task's files, and yield a report of each, or of the store's error.

    Raising that error would bury it in a Java trace.
    """
    names = [field["name"] for field in json.loads(schema)["fields"]]
    try:
        for number, runs in groupby(_runs(batches), key=lambda run: run[0]):
            tables = (
                pa.table(run.columns[:-1], names, metadata={_SPARK_SCHEMA: schema})
                for _, run in runs
            )
            groups = gather_tables(tables, options.row_group_bytes)
            version = write_parquet(store, targets[number], groups, options)
            yield _report(number=number, version=asdict(version))
    except StoreError as error:
        for _ in batches:  # Spark expects its input to be consumed
            pass
        yield _report(error=str(error))


def _report(**fields: Any) -> pa.RecordBatch:
    return pa.RecordBatch.from_pydict({"report": [json.dumps(fields)]})


def _runs(batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The batches, cut where the file number changes, each slice with its number."""
    for batch in batches:
        numbers = batch.columns[-1].to_numpy()
        starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(numbers)]):
            yield int(numbers[start]), batch.slice(start, stop - start)
