"""Kernels that divide an image into basins, and merge them into regions."""
