"""Partitioning of images into blocks with halos. `blocks` requires the `dask` extra."""
