"""The outside records of one run of a search."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cerebro.tracking.courier import Courier
from cerebro.tracking.logger import Logger
from cerebro.tracking.mirror import Mirror
from cerebro.tracking.mlflow_logger import MLflowLogger
from cerebro.tune.archive import Archive


@contextmanager
def couriers(
    archive: Archive, loggers: Sequence[Logger], tensorboard: bool
) -> Iterator[list[Courier]]:
    """However the run ends, they get a bounded time in which to deliver."""
    mirrors: list[Mirror] = [
        logger._mirror(archive.bundle) for logger in loggers if isinstance(logger, MLflowLogger)
    ]
    if tensorboard:
        from cerebro.tracking.tensorboard import TensorBoard

        mirrors.insert(0, TensorBoard(archive.folder))
    started = [Courier(mirror, archive.folder) for mirror in mirrors]
    try:
        yield started
    finally:
        for courier in started:
            courier.end()
        for courier in started:
            courier.flush()
