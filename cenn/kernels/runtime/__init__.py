"""The runtime for all kernels: compilation, SIMD, threads and memory allocation."""
