"""Edge-detection kernels: colour conversion, thinning, curve tracing and matching."""
