"""Model selection for Keras and PyTorch by model hopping. Start at `cerebro.search`."""

import importlib

__all__ = ["search"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Imports `search` only when it is asked for: a worker must be pinned before NumPy loads."""
    if name != "search":
        raise AttributeError(f"module 'cerebro' has no attribute {name!r}")
    return importlib.import_module("cerebro.tune.shortcuts").search
