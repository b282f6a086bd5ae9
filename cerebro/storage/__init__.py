"""Stores: where prepared data, journals, checkpoints and trained models are kept."""

# Before pyarrow: in a conda environment, pip's would load the system's C++ library, and conda's
# PyTorch cannot use that one. conda's NumPy loads conda's own.
import numpy  # noqa: F401

from cerebro.storage.store import HDFSStore, LocalStore, Store

__all__ = ["HDFSStore", "LocalStore", "Store"]
