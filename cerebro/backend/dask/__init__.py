"""Workers and tables on Dask."""
