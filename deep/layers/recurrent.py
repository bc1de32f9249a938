"""Recurrent layers, over sequences of shape (N, T, C)."""

from typing import ClassVar

import numpy as np

from cenn.kernels.layers import recurrence
from cenn.kernels.layers.matmul import matmul
from cenn.kernels.layers.pointwise import add_in_place, sum_by_channel
from cenn.typing import FloatArray, Shape
from deep.layers.base import Caching
from deep.layers.builtin import builtin
from deep.layers.validation import validate_input, validate_integers
from deep.layers.weight_cache import WeightCache, get_weights
from deep.parameters import Parameter, glorot


class Recurrent(Caching):
    """Returns the last step's output (N, hidden), or with `sequences`, all (N, T, hidden).

    Each sequence starts from a zero state. The first `hidden` rows of `weight` multiply the
    previous output, and the other rows multiply the input.
    """

    cell: ClassVar[recurrence.RecurrentCell]
    initial_biases: ClassVar[list[float]]

    def __init__(self, inputs: int, hidden: int, sequences: bool = False) -> None:
        validate_integers(self, inputs=inputs, hidden=hidden)
        self.inputs, self.hidden, self.sequences = inputs, hidden, bool(sequences)
        column_count = self.cell.gate_count * hidden
        self.weight = Parameter((hidden + inputs, column_count), self._make_initial_weight)
        self.bias = Parameter((column_count,), self._make_initial_bias, decays=False)

    def _make_initial_weight(self, shape: Shape, rng: np.random.Generator) -> FloatArray:
        recurrent_weight = rng.uniform(-1, 1, (self.hidden, shape[1])) / np.sqrt(self.hidden)
        return np.vstack([recurrent_weight, glorot((self.inputs, shape[1]), rng)])

    def _make_initial_bias(self, shape: Shape, rng: np.random.Generator) -> FloatArray:
        return np.repeat(self.initial_biases, self.hidden)

    def forward(
        self, x: FloatArray, training: bool = False, *, cache: WeightCache | None = None
    ) -> FloatArray:
        x = validate_input(self, x, "N", "T", self.inputs, dtype=self.weight.dtype)
        weights = get_weights(cache, self, self._prepare_weights)
        y, activations = recurrence.run_forward(self.cell, x, weights, self.sequences, training)
        if training:
            self.remember(activations)
        return y

    def _prepare_weights(self, persistent: bool) -> recurrence.RecurrentWeights:
        return recurrence.RecurrentWeights(
            self.weight.value, self.bias.value, self.hidden, persistent
        )

    def backward(self, gradient: FloatArray) -> FloatArray:
        return self._backpropagate_through_time(gradient, needs_input_gradient=True)

    def backward_parameters(self, gradient: FloatArray) -> None:
        self._backpropagate_through_time(gradient, needs_input_gradient=False)

    def _backpropagate_through_time(
        self, gradient: FloatArray, needs_input_gradient: bool
    ) -> FloatArray:
        (activations,), d_weight = self.recall(), self.weight.grad
        d_input = recurrence.run_backward(
            self.cell, gradient, activations, self.weight.value, needs_input_gradient
        )
        operands = activations.operands[:-1].reshape(-1, len(d_weight))
        d_gates = activations.gates.reshape(len(operands), -1)
        matmul(operands.T, d_gates, addend=d_weight, out=d_weight)
        add_in_place(self.bias.grad, sum_by_channel(d_gates))
        return d_input


@builtin
class RNN(Recurrent):
    """`h = tanh([h, x] @ weight + bias)`.

    Args:
        inputs: The number of channels of the (N, T, inputs) sequences.
        hidden: The number of hidden units.
        sequences: Whether to output every step, (N, T, hidden), or only the last, (N, hidden).

    Raises:
        UsageError: If `inputs` or `hidden` is not a positive integer.
    """

    cell = recurrence.RNN_CELL
    initial_biases: ClassVar = [0.0]


@builtin
class LSTM(Recurrent):
    """Long short-term memory. The columns are the input, forget, candidate and output gates.

    Args:
        inputs, hidden, sequences: As for `RNN`.

    Raises:
        UsageError: If `inputs` or `hidden` is not a positive integer.
    """

    cell = recurrence.LSTM_CELL
    # A forget-gate bias of 1 preserves the cell state.
    initial_biases: ClassVar = [0.0, 1.0, 0.0, 0.0]
