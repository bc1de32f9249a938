"""Cellular networks that are trained by backpropagation through their Euler steps."""
