"""Index handling at image borders."""

from cenn.kernels.runtime.jit import kernel


@kernel
def reflect_index(index: int, size: int) -> int:
    """Reflect `index` into `range(size)`, repeating the border element (symmetric padding)."""
    while not 0 <= index < size:
        index = -1 - index if index < 0 else 2 * size - 1 - index
    return index
