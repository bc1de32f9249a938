"""JIT-compiled code over arrays and scalars, shared by `cenn` and `deep`."""
