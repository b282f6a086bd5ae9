"""Splitting and shuffling a Spark DataFrame. No row comes to the driver."""

import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import Window, types
from pyspark.sql import functions as F

from cerebro.backend.spark.files import FILE, write_files
from cerebro.data.sources import source
from cerebro.data.sources.tables import require_columns
from cerebro.errors import DataError
from cerebro.layout import FileVersion
from cerebro.seeds import derive_seed
from cerebro.storage.open_store import OpenStore

_BUCKET_BITS = 9
_UNPERSIST_S = 5
_RANK = "cerebro_rank_"
_ROW_BITS = 33  # in monotonically_increasing_id, below the number of the row's partition


class SparkSource(source.Source):
    """A Spark DataFrame as a `Source`.

    A row's place depends on the seed and on its values, not on how Spark partitioned it.
    """

    def __init__(self, store: OpenStore, frame: Any, column_request: source.ColumnRequest) -> None:
        self._store, names, everything = store, frame.columns, column_request.everything
        folded, requires = Counter(name.lower() for name in names), column_request.requires
        optional = (name for name in column_request.optional if name in names)
        require_columns([*column_request.required, *optional], names)
        self._fields = {
            f"c{number}": field
            for number, field in enumerate(frame.schema)
            if requires(field.name)
            or (everything and folded[field.name.lower()] == 1 and _storable(field.dataType))
        }
        for field in self._fields.values():
            if not _storable(field.dataType):
                raise DataError(
                    f'Column "{field.name}" has type {field.dataType.simpleString()}, which '
                    "Parquet cannot hold. Cast it, or leave it out."
                )
        numbered = frame.toDF(*(f"c{number}" for number in range(len(names))))
        deciding = set(column_request.deciding)
        own = [c for c, field in self._fields.items() if field.name in deciding]
        self._required = [c for c, field in self._fields.items() if requires(field.name)]
        hashes = (
            self._hash(self._required).alias("required"),
            self._hash(own or self._fields).alias("own"),
            self._hash(self._fields).alias("content"),
        )
        self._in_order = column_request.in_order
        places = [F.monotonically_increasing_id().alias("key")] if self._in_order else []
        # Cached, because a query with rand() or limit() may give other rows on each pass.
        self._frame = numbered.select(*self._fields, *hashes, *places)
        with suppress(PySparkException):  # serverless compute has no cache; `write` checks anyway
            self._frame.persist()

    @cached_property
    def _totals(self) -> tuple[int, Any, Any]:
        totals = self._sum_hashes()
        source.require_rows(totals[0])
        return totals

    def _sum_hashes(self) -> tuple[int, Any, Any]:
        """The count of rows, and the sums of their hashes over all and over required columns."""
        frame, hashes = self._frame, [F.col("content"), F.col("required")]
        if self._in_order:
            frame = self._rank(F.lit(True), seed=0)
            hashes = [F.xxhash64(each, _RANK) for each in hashes]
        sums = (F.sum(each.cast("decimal(38)")) for each in hashes)
        rows, whole, own = frame.agg(F.count("*"), *sums).first()
        return rows, whole, own

    def _digests(self) -> source.Digests:
        schema = {c: (f.name, f.dataType.simpleString()) for c, f in self._fields.items()}
        rows, whole, own = self._totals
        return source.Digests(
            source.short_digest([schema[c] for c in self._required], rows, own),
            source.short_digest(list(schema.values()), (rows, whole)),
        )

    def write(
        self, options: source.PrepareOptions, train_folder: str, val_folder: str
    ) -> dict[str, FileVersion]:
        rows = self._totals[0]
        if isinstance(options.validation, str):
            held_out, val_rows = self._flags(options.validation, rows)
        else:
            held_out, val_rows = F.lit(True), source.validation_rows(rows, options.validation)
        val_files, train_files = (min(options.partitions, n) for n in (val_rows, rows - val_rows))
        ranked, rank = self._rank(held_out, options.seed), F.col(_RANK)
        if self._in_order and not isinstance(options.validation, str):  # the last rows come first
            ranked = ranked.withColumn(_RANK, (rank + val_rows) % rows)
        file = val_files + _part(rank - val_rows, rows - val_rows, train_files)
        if val_rows:
            file = F.when(rank < val_rows, _part(rank, val_rows, val_files)).otherwise(file)
        columns = (F.col(c).alias(f.name) for c, f in self._fields.items())
        ordered = (
            ranked.select(*columns, rank, file.alias(FILE))
            .repartition(4 * (val_files + train_files), FILE)
            .sortWithinPartitions(FILE, _RANK)
            .drop(_RANK)
        )
        targets = [f"{val_folder}/{source.part_name(n)}" for n in range(val_files)]
        targets += [f"{train_folder}/{source.part_name(n)}" for n in range(train_files)]
        written = write_files(ordered, self._store, targets, options)
        if self._sum_hashes() != self._totals:  # Spark lost its cache, and read the source again
            raise source.table_changed()
        return written

    def close(self) -> None:
        """Free the cache, unless Spark has gone: a Connect client would wait minutes for it."""

        def unpersist() -> None:
            with suppress(Exception):
                self._frame.unpersist()

        thread = threading.Thread(target=unpersist, daemon=True)
        thread.start()
        thread.join(_UNPERSIST_S)

    def _hash(self, columns: Iterable[str]) -> Any:
        parts = []
        for name in columns:
            kinds = _kinds(self._fields[name].dataType)
            if not kinds & {"VariantType", "GeometryType", "GeographyType"}:
                parts += [F.to_json(name) if "MapType" in kinds else F.col(name), F.isnull(name)]
        return F.xxhash64(F.lit(0), *parts)  # it passes over nulls

    def _rank(self, first: Any, seed: int) -> Any:
        """Numbers the rows from 0, shuffled or in order, with those that `first` marks ahead.

        Rows are numbered within buckets, in parallel, and only the buckets' sizes are collected.
        """
        keyed, bits = self._frame, _ROW_BITS
        if not self._in_order:
            twin = F.row_number().over(Window.partitionBy("own").orderBy("content"))
            key = F.xxhash64(F.lit(derive_seed(seed, "split")), "own", twin)
            keyed, bits = keyed.withColumn("key", key), 64 - _BUCKET_BITS
        bucket = F.shiftrightunsigned("key", bits).cast("int")
        keyed = keyed.withColumn("bucket", 2 * bucket + F.when(first, 0).otherwise(1))
        sizes = dict(keyed.groupBy("bucket").count().collect())
        order = sorted(sizes, key=lambda number: (number % 2, number))
        starts = dict(zip(order, accumulate(map(sizes.get, order), initial=0), strict=False))
        listed = ",".join(f"{starts.get(n, 0)}L" for n in range(max(sizes, default=0) + 1))
        start = F.try_element_at(F.expr(f"array({listed})"), F.col("bucket") + 1)
        within = F.row_number().over(Window.partitionBy("bucket").orderBy("key"))
        return keyed.withColumn(_RANK, start + within - 1)

    def _flags(self, name: str, rows: int) -> tuple[Any, int]:
        """The condition that marks validation rows in the column `name`, and how many it marks."""
        column, field = next((c, f) for c, f in self._fields.items() if f.name == name)
        usable = isinstance(field.dataType, types.BooleanType | types.NumericType)
        flag = (F.col(column) if usable else F.lit(None)).cast("double")
        counts = self._frame.agg(*(F.count(F.when(flag == n, 1)) for n in (1, 0))).first()
        return flag == 1, source.count_marked_rows(name, rows, [counts])


open_frame = SparkSource


def _part(rank: Any, rows: int, parts: int) -> Any:
    """The run of `even_cuts(rows, parts)` in which `rank` lies."""
    size, longer = divmod(rows, parts)
    among_longer = rank < longer * (size + 1)
    part = F.when(among_longer, rank / (size + 1)).otherwise((rank - longer) / size)
    return F.floor(part)


def _kinds(kind: Any) -> set[str]:
    """The names of a type and of all types inside it."""
    if isinstance(kind, types.UserDefinedType):
        return _kinds(kind.sqlType())
    inner = [getattr(kind, name, None) for name in ("elementType", "keyType", "valueType")]
    if isinstance(kind, types.StructType):
        inner = [field.dataType for field in kind] or [types.NullType()]
    return {type(kind).__name__}.union(*(_kinds(each) for each in inner if each is not None))


def _storable(kind: Any) -> bool:
    return not _kinds(kind) & {"NullType", "CalendarIntervalType"}
