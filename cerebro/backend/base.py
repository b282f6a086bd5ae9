"""`Backend`: what users can do with any backend. Its `Engine` does the rest, for the driver."""

import sys
from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from cerebro.backend.checkup import CheckReport, check
from cerebro.backend.engine import Engine, EngineOptions
from cerebro.checks import check_integer, positive_number
from cerebro.data.loading.options import ReadOptions
from cerebro.data.prepare.prepared import PreparedData, RowCounts
from cerebro.data.sources.source import ColumnRequest, PrepareOptions
from cerebro.data.splitting.sources import SplitSource
from cerebro.data.splitting.splitters import (
    Holdout,
    KFold,
    check_validation,
    list_split_columns,
    split_by,
)
from cerebro.errors import ConfigError
from cerebro.storage.store import Store, opened
from cerebro.usercode.code import Builder


@dataclass(eq=False, repr=False, kw_only=True)
class Backend(ABC):
    """The place where a search's workers run. `LocalBackend` describes these arguments."""

    reader: Literal["arrow", "petastorm"] = ReadOptions.reader
    prefetch: int = ReadOptions.prefetch
    num_data_readers: int = ReadOptions.num_data_readers
    memory_cache_gb: float = ReadOptions.memory_cache_gb
    disk_cache_size_gb: float = ReadOptions.disk_cache_size_gb
    data_readers_pool_type: Literal["thread", "process"] = ReadOptions.data_readers_pool_type
    start_timeout: float = 600
    heartbeat_timeout: float = 30
    verbose: int = 1

    def _check_options(self, num_workers: int | None) -> EngineOptions:
        reading = ReadOptions(*(getattr(self, option.name) for option in fields(ReadOptions)))
        reading.check()
        return EngineOptions(
            None if num_workers is None else check_integer("num_workers", num_workers),
            positive_number("start_timeout", self.start_timeout),
            positive_number("heartbeat_timeout", self.heartbeat_timeout),
            int(self.verbose),
            reading,
        )

    def __post_init__(self) -> None:
        self._engine = self._make_engine()

    @abstractmethod
    def _make_engine(self) -> Engine: ...

    def prepare_data(
        self,
        store: Store,
        dataset: Any,
        validation: float | str | Holdout,
        num_partitions: int | None = None,
        parquet_row_group_size_mb: float = 8,
        *,
        seed: int = 0,
    ) -> RowCounts:
        """Split and shuffle a table into the store, for `fit_on_prepared_data`.

        Args:
            store: Its training and validation folders get one Parquet file for each partition.
            dataset: A DataFrame, another table or a path, as for a search's `fit`.
            validation: A fraction of the rows, a boolean or 0/1 column of marks, or a `Holdout`.
            num_partitions: One for each worker by default.
            parquet_row_group_size_mb: The size of the unit in which files are read.
            seed: Decides the split and the shuffle.

        Returns:
            The pair `(train_rows, val_rows)`, whose members also go by those names.

        >>> train_rows, val_rows = backend.prepare_data(store, df, validation=0.25)
        """
        target, split = opened(store), check_validation(validation)
        if isinstance(split, KFold):
            raise ConfigError(
                "Prepared data has one split. Give the KFold to the search, and call fit(data)."
            )
        if num_partitions is None:
            num_partitions = self._engine.worker_count()
        megabytes = positive_number("parquet_row_group_size_mb", parquet_row_group_size_mb)
        options = PrepareOptions(
            None if isinstance(split, Holdout) else split,
            check_integer("seed", seed, 0),
            check_integer("num_partitions", num_partitions),
            max(1, int(megabytes * 2**20)),
        )
        prepared = PreparedData(target, target.train_path, target.val_path, False, split_by(split))
        source = self._engine.source(
            target, dataset, ColumnRequest(list_split_columns(split), True)
        )
        if isinstance(split, Holdout):
            source = SplitSource(target, source, split, self._engine.map)
        with closing(source):
            prepared.write(source, options)
        return RowCounts(*(split.rows for split in prepared.splits(1)))

    def check(
        self, store: Store, estimator_gen_fn: Builder | None = None, *, timeout_s: float = 50
    ) -> CheckReport:
        """Start the workers, and print what each has, what it reaches, and each fault's fix.

        Args:
            store: Each worker reads and writes a small file there, which is then deleted.
            estimator_gen_fn: Workers load its framework; it is not called. Without it they load
                Keras, or else PyTorch, if this machine has either.
            timeout_s: How long to wait for the workers. A cluster that must first add machines
                needs longer.

        Returns:
            The report. It is `ok` if it has no `faults`, and `workers` describes each worker.

        >>> assert backend.check(store).ok
        """
        if not (estimator_gen_fn is None or callable(estimator_gen_fn)):
            raise ConfigError(
                f"estimator_gen_fn must be the function for a search; got {estimator_gen_fn!r}."
            )
        timeout_s = positive_number("timeout_s", timeout_s)
        report = check(self._engine, opened(store), estimator_gen_fn, timeout_s)
        if self._engine.options.verbose:
            sys.stdout.write(f"{report}\n")
        return report

    def __enter__(self) -> Self:
        """Keep the workers warm between searches, unless they would take a cluster's slots."""
        self._engine.keep_warm()
        return self

    def __exit__(self, *exception: object) -> None:
        self._engine.let_go()


def get_engine(backend: Any) -> Engine:
    """The backend's `Engine`. Raises a ConfigError for anything that is not a backend."""
    if not isinstance(backend, Backend):
        raise ConfigError(f"backend must be a backend, such as LocalBackend(); got {backend!r}.")
    return backend._engine
