"""Stores: where prepared data, journals, checkpoints and trained models are kept."""

from cerebro.storage.store import HDFSStore, LocalStore, Store

__all__ = ["HDFSStore", "LocalStore", "Store"]
