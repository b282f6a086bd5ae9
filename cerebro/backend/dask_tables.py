"""Dask as an `Engine`."""

from cerebro.backend.dask_source import source
from cerebro.backend.dask_transform import transform

__all__ = ["source", "transform"]
