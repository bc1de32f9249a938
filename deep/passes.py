"""The forward and backward passes of training, replayed while the batch shape is constant."""

from functools import partial
from threading import get_ident

import numpy as np

from cenn.kernels.runtime.buffers import MemoryPool, use_pool
from cenn.kernels.runtime.replay import Recording
from cenn.kernels.runtime.threads import get_worker_count
from cenn.typing import DType, FloatArray, Shape
from deep.layers.base import Layer, is_replayable
from deep.layers.validation import ShapeError

# The input's shape and dtype, the worker count, the thread identifier and the parameters' version.
type _RecordingKey = tuple[Shape, DType, int, int, int]


class TrainingPasses:
    """The passes of `net`, with a private memory pool for their recordings.

    Call `forward` and `backward` alternately.
    """

    def __init__(self, net: Layer) -> None:
        self._net, self._pool = net, MemoryPool()
        self._parameters = list(net.named_parameters().values())
        self._previous_key: _RecordingKey | None = None
        self._recorded_key: _RecordingKey | None = None
        self._recordings: list[Recording] = []
        self._uses_recording = False

    def forward(self, x: FloatArray) -> FloatArray:
        """Compute the network's output for the batch `x`."""
        run_forward = partial(self._net.forward, training=True)
        # A replayable network has a fixed structure, so only its parameters can have changed.
        version = sum(parameter.version for parameter in self._parameters)
        # The key includes the thread because scratch buffers are thread-local.
        key = x.shape, x.dtype, get_worker_count(), get_ident(), version
        is_repeated, self._previous_key = self._previous_key in (None, key), key
        with use_pool(self._pool):
            if key == self._recorded_key:
                self._uses_recording = True
                return self._recordings[0].replay(x).copy()
            self._uses_recording = is_repeated and is_replayable(self._net, training=True)
            if not self._uses_recording:
                return run_forward(x)
            self._recorded_key, self._recordings = key, [Recording(run_forward, x)]
            return self._recordings[0].result.copy()

    def backward(self, gradient: FloatArray) -> None:
        """Backpropagate the output `gradient`, and accumulate the parameters' gradients."""
        with use_pool(self._pool):
            if not self._uses_recording:
                return self._net.backward_parameters(gradient)
            output = self._recordings[0].result
            if np.shape(gradient) != output.shape:
                raise ShapeError(
                    f"The gradient that loss returns must have shape {output.shape}, "
                    f"but got shape {np.shape(gradient)}."
                )
            if self._recordings[1:]:
                self._recordings[1].replay(gradient)
            else:
                gradient = np.asarray(gradient, output.dtype)
                self._recordings.append(Recording(self._net.backward_parameters, gradient))
