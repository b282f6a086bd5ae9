"""Dask as an `Engine`."""

from cerebro.backend import dask_source, dask_transform

source = dask_source.source
transform = dask_transform.transform
