"""Simulation backends: the CPU, the GPU, Dask and coupled layers. `stopping.Run` drives them."""
