"""Inference in batches, from a network's current weights or from a compiled snapshot."""

import copy
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import validate_integer
from cenn.kernels.runtime.buffers import recycling
from cenn.kernels.runtime.replay import Replayer
from cenn.typing import Array, FloatArray
from deep.layers.base import Layer, is_replayable
from deep.layers.cascade import run_forward
from deep.layers.validation import ShapeError, convert_input, convert_to_array
from deep.layers.weight_cache import WeightCache

# For inputs with at most this many elements, a thread keeps its buffers between predictions.
_MAX_SMALL_BATCH_ELEMENTS = 2**18


def predict(net: Layer, x: ArrayLike, batch_size: int | None = None) -> Array:
    """Compute the outputs of `net` from its current weights.

    Args:
        net: The network.
        x: The samples, with shape (N, ...) and any real dtype.
        batch_size: The number of samples in each pass. By default, as many as fit the CPU cache.

    Returns:
        One output for each sample.

    Raises:
        ShapeError: If the shape of `x` does not fit `net`.
    """
    return _run_batches(net.initialize(), convert_samples(x), batch_size)


class Predictor:
    """An immutable copy of `net` for repeated predictions, unaffected by later changes to `net`.

    It packs the weights once, and replays the kernel calls of small batches without Python.

    Args:
        net: The network to copy.
    """

    __slots__ = "_cache", "_net", "_replayer"

    def __init__(self, net: Layer) -> None:
        self._net = copy.deepcopy(net).initialize()
        self._net.reset_state()
        self._cache: WeightCache = {}
        self._replayer = Replayer() if is_replayable(self._net, training=False) else None

    def __reduce__(self) -> tuple[type[Predictor], tuple[Layer]]:
        return type(self), (self._net,)

    def predict(self, x: ArrayLike, batch_size: int | None = None) -> Array:
        """Compute the outputs for the samples `x` in batches of `batch_size`, as `predict` does."""
        return _run_batches(self._net, convert_samples(x), batch_size, self._cache, self._replayer)

    __call__ = predict


def _run_batches(
    net: Layer,
    x: Array,
    batch_size: int | None,
    cache: WeightCache | None = None,
    replayer: Replayer | None = None,
) -> Array:
    if batch_size is None:
        batch_size = _choose_batch_size(x)
    else:
        batch_size = validate_integer("batch_size", batch_size)
    if cache is None and len(x) > batch_size:
        cache = {}
    forward = partial(run_forward, net, training=False, cache=cache)
    is_small = len(x) <= batch_size and x.size <= _MAX_SMALL_BATCH_ELEMENTS
    if is_small and replayer:
        return replayer.run(forward, convert_input(x, net.dtype))
    with recycling(keep=is_small):
        outputs = (
            forward(convert_input(x[start : start + batch_size], net.dtype))
            for start in range(0, len(x), batch_size)
        )
        return _concatenate_batches(outputs, len(x))


def _choose_batch_size(x: Array) -> int:
    """Return the number of samples of `x` that fit in the CPU cache."""
    sample_size = max(x.size // len(x), 1)
    return max(min(2**18 // sample_size // 8 * 8, 512), min(2**21 // sample_size, 8), 1)


def _concatenate_batches(batches: Iterator[FloatArray], sample_count: int) -> FloatArray:
    first_batch = next(batches)
    result = np.empty((sample_count, *first_batch.shape[1:]), first_batch.dtype)
    offset = len(first_batch)
    result[:offset] = first_batch
    for batch in batches:
        result[offset : offset + len(batch)] = batch
        offset += len(batch)
    return result


def convert_samples(x: ArrayLike) -> Array:
    """Convert `x` to an array with shape (N, ...), or raise `ShapeError`."""
    x = convert_to_array(x)
    if x.ndim < 2 or not len(x):
        raise ShapeError(
            f"x must have one or more samples, with shape (N, ...), but got shape {x.shape}."
        )
    return x
