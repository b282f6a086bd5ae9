"""Following a search as it runs."""

from cerebro.tracking.logger import Logger

__all__ = ["Logger"]
