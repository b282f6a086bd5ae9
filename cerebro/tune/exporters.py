"""Setting up the exporters of one run of a search."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cerebro.tracking.export_thread import ExportThread
from cerebro.tracking.exporter import Exporter
from cerebro.tracking.logger import Logger
from cerebro.tracking.mlflow_logger import MLflowLogger
from cerebro.tune.stored_search import StoredSearch


@contextmanager
def export_threads(
    stored_search: StoredSearch, loggers: Sequence[Logger], tensorboard: bool
) -> Iterator[list[ExportThread]]:
    """A thread for each of the run's exporters.

    However the run ends, they get a bounded time in which to deliver.
    """
    exporters: list[Exporter] = []
    if tensorboard:
        from cerebro.tracking.tensorboard import TensorBoard

        exporters.append(TensorBoard(stored_search.folder))
    for logger in loggers:
        if isinstance(logger, MLflowLogger):
            from cerebro.tracking.mlflow_runs import MLflowRuns

            exporters.append(MLflowRuns(logger, stored_search.artifact))
    threads = [ExportThread(exporter, stored_search.folder) for exporter in exporters]
    try:
        yield threads
    finally:
        for thread in threads:
            thread.end()
        for thread in threads:
            thread.flush()
