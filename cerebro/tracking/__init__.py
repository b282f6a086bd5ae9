"""Following a search as it runs."""

from cerebro.tracking.logger import Logger
from cerebro.tracking.mlflow_logger import MLflowLogger

__all__ = ["Logger", "MLflowLogger"]
