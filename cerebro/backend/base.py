"""What every backend does. A new one says how to launch a worker, in `_plan`.

The members with an underscore are the driver's to use. Only the others are promised to users.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, Self, TypeVar

from cerebro.backend.engines import engine_of
from cerebro.backend.pool import Plan, Pool
from cerebro.checks import positive_number, whole_number
from cerebro.data.arrow_source import ArrowSource
from cerebro.data.prepared import PreparedData, RowCounts
from cerebro.data.reading import Reading
from cerebro.data.source import Recipe, Source, Wanted, check_validation
from cerebro.keras.engines.choice import chosen_backend
from cerebro.storage.open_store import OpenStore
from cerebro.storage.store import Store, opened
from cerebro.worker.devices import visible_cores

T = TypeVar("T")
R = TypeVar("R")


class Backend(ABC):
    _shares_slots = False
    """Whether workers take the slots in which data is prepared, and so must start after it."""

    def __init__(
        self,
        num_workers: int | None,
        start_timeout: float,
        heartbeat_timeout: float,
        verbose: int,
        reading: Reading,
    ) -> None:
        self._reading = reading.checked()
        self._asked = None if num_workers is None else whole_number("num_workers", num_workers)
        self._start_timeout = positive_number("start_timeout", start_timeout)
        self._heartbeat_timeout = positive_number("heartbeat_timeout", heartbeat_timeout)
        self._verbose = int(verbose)
        self._turn = threading.RLock()  # held by the search that has the workers
        self._pool: Pool | None = None
        self._kept_warm = 0

    @abstractmethod
    def _plan(self) -> Plan:
        """How many workers there will be, and how to launch one."""

    def prepare_data(
        self,
        store: Store,
        dataset: Any,
        validation: float | str,
        num_partitions: int | None = None,
        parquet_row_group_size_mb: float = 8,
        *,
        seed: int = 0,
    ) -> RowCounts:
        """Split and shuffle a table into the store, for `fit_on_prepared_data`.

        Args:
            store: Its training and validation folders get one Parquet file for each partition.
            dataset: A Spark, Dask or pandas DataFrame, an Arrow table, or a Parquet or CSV path.
            validation: The fraction of rows to hold out, or a boolean or 0/1 column marking them.
            num_partitions: One for each worker by default.
            parquet_row_group_size_mb: The size of the unit in which files are read.
            seed: Decides the split and the shuffle.

        Returns:
            The pair `(train_rows, val_rows)`, whose members also go by those names.

        >>> train_rows, val_rows = backend.prepare_data(store, df, validation=0.25)
        """
        target, validation = opened(store), check_validation(validation)
        if num_partitions is None:
            num_partitions = self._plan().workers
        megabytes = positive_number("parquet_row_group_size_mb", parquet_row_group_size_mb)
        recipe = Recipe(
            validation,
            whole_number("seed", seed, 0),
            whole_number("num_partitions", num_partitions),
            max(1, int(megabytes * 2**20)),
        )
        prepared = PreparedData(target, target.train_path, target.val_path)
        wanted = Wanted((validation,) if isinstance(validation, str) else (), everything=True)
        with closing(self._source(target, dataset, wanted)) as source:
            prepared.write(source, recipe)
        return RowCounts(*(split.rows for split in prepared.splits(1)))

    def _source(self, store: OpenStore, data: Any, wanted: Wanted) -> Source:
        """A table is prepared by the engine that holds it."""
        if engine := engine_of(data):
            return engine.source(store, data, wanted)
        return ArrowSource(store, data, wanted)

    def _map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply `function`, which reads the store, where the workers will run."""
        with ThreadPoolExecutor(len(visible_cores())) as threads:
            return list(threads.map(function, items))

    @contextmanager
    def _workers(self, plan: Plan) -> Iterator[Pool]:
        """A pool for one search. A second search on this backend waits for the first."""
        with self._turn:
            pool = self._pool
            if pool is not None and not (pool.whole and pool.keras_backend == chosen_backend()):
                self._stop()
            self._pool = self._pool or Pool(plan)
            try:
                yield self._pool
            finally:
                if not self._kept_warm:
                    self._stop()

    def _stop(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def __enter__(self) -> Self:
        """Keep the workers warm between searches, unless they would hold an engine's slots."""
        self._kept_warm += not self._shares_slots
        return self

    def __exit__(self, *exception: object) -> None:
        self._kept_warm -= not self._shares_slots
        if not self._kept_warm:
            with self._turn:
                self._stop()
