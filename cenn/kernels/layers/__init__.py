"""Kernels for network layers, on C-contiguous float arrays with the channel axis last."""
