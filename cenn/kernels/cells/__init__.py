"""The simulator's kernels: one set of cell equations, and the CPU and GPU loops that run them."""
