"""`Backend`: what users can do with any backend. Its `Engine` does the rest, for the driver."""

from contextlib import closing
from typing import Any, Self

from cerebro.backend.engine import Engine
from cerebro.checks import positive_number, whole_number
from cerebro.data.prepare.prepared import PreparedData, RowCounts
from cerebro.data.sources.source import ColumnRequest, PrepareOptions, check_validation
from cerebro.errors import ConfigError
from cerebro.storage.store import Store, opened


class Backend:
    """The place where a search's workers run."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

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
            num_partitions = self._engine.plan().workers
        megabytes = positive_number("parquet_row_group_size_mb", parquet_row_group_size_mb)
        options = PrepareOptions(
            validation,
            whole_number("seed", seed, 0),
            whole_number("num_partitions", num_partitions),
            max(1, int(megabytes * 2**20)),
        )
        prepared = PreparedData(target, target.train_path, target.val_path)
        columns = ColumnRequest(
            (validation,) if isinstance(validation, str) else (), everything=True
        )
        with closing(self._engine.source(target, dataset, columns)) as source:
            prepared.write(source, options)
        return RowCounts(*(split.rows for split in prepared.splits(1)))

    def __enter__(self) -> Self:
        """Keep the workers warm between searches, unless they would take a cluster's slots."""
        self._engine.keep_warm()
        return self

    def __exit__(self, *exception: object) -> None:
        self._engine.let_go()


def engine_of(backend: Any) -> Engine:
    """The backend's `Engine`. Raises a ConfigError for anything that is not a backend."""
    if not isinstance(backend, Backend):
        raise ConfigError(f"backend must be a backend, such as LocalBackend(); got {backend!r}.")
    return backend._engine
