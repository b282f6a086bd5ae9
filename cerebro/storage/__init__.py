"""Stores: where prepared data, journals, checkpoints and trained models are kept."""

from cerebro.storage.store import LocalStore

__all__ = ["LocalStore"]
