"""Dask as a `FrameLibrary`."""

from cerebro.backend.dask.source import source as dask_source
from cerebro.backend.dask.transform import transform as dask_transform

source = dask_source
transform = dask_transform
