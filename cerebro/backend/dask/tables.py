"""Dask as a `FrameLibrary`."""

from cerebro.backend.dask.source import open_frame
from cerebro.backend.dask.transform import transform as dask_transform

source = open_frame
transform = dask_transform
