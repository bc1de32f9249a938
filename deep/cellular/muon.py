"""The Muon optimiser, which trains the cellular networks."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from cenn.errors import validate_number
from cenn.kernels.layers.matmul import matmul
from cenn.typing import FloatArray
from deep.optimizers import Adam
from deep.parameters import Parameter

# Five iterations of this odd polynomial map singular values of at least 0.003 into 0.7 to 1.2.
_COEFFICIENTS, _ITERATION_COUNT = (3.4445, -4.775, 2.0315), 5


class Muon(Adam):
    """Muon (Jordan and others, 2024): momentum with orthogonalised updates.

    Args:
        rate: The learning rate of matrices.
        momentum: The decay of the running average of the gradients.
        weight_decay: The decay of matrices per unit of learning rate.
        adam_rate: The learning rate of biases and of weights with one output, which Adam updates.
        whitening: A matrix for each of some parameters. Such a parameter is updated as if its
            inputs were multiplied by that matrix.

    Raises:
        UsageError: If an argument is outside its range.
    """

    def __init__(
        self,
        rate: float = 0.007,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        adam_rate: float = 2e-3,
        whitening: Mapping[Parameter, FloatArray] | None = None,
    ) -> None:
        super().__init__(rate, betas=(momentum, 0.99), weight_decay=weight_decay)
        validate_number("adam_rate", adam_rate, at_least=0)
        self.adam_rate, self.whitening = adam_rate, whitening or {}

    @property
    def momentum(self) -> float:
        """The decay of the running average of the gradients, for matrices and for Adam."""
        return self.betas[0]

    @momentum.setter
    def momentum(self, momentum: float) -> None:
        self.betas = momentum, self.betas[1]

    def step(
        self, parameters: Iterable[Parameter], rate_factor: float = 1.0, gradient_scale: float = 1.0
    ) -> None:
        self.steps += 1
        adam_parameters = []
        for parameter in parameters:
            if len(parameter.shape) > 1 and parameter.shape[-1] > 1:
                self._update_matrix(parameter, self.rate * rate_factor, gradient_scale)
            else:
                adam_parameters.append(parameter)
        self._update_parameters(adam_parameters, self.adam_rate * rate_factor, 0, gradient_scale)

    def _update_matrix(self, parameter: Parameter, rate: float, gradient_scale: float) -> None:
        arrays = parameter.value, parameter.grad, self.get_state(parameter)[0]
        weight, gradient, velocity = (array.reshape(-1, parameter.shape[-1]) for array in arrays)
        momentum, whitening = self.momentum, self.whitening.get(parameter)
        gradient *= gradient_scale
        velocity *= momentum
        velocity += gradient
        gradient += momentum * velocity  # Nesterov momentum.
        if whitening is None:
            direction = orthogonalize_matrix(gradient)
        else:
            direction = whitening @ orthogonalize_matrix(whitening @ gradient)
        inputs, outputs = weight.shape
        weight *= 1 - rate * self.weight_decay
        weight -= rate * math.sqrt(max(outputs / inputs, 1)) * direction
        gradient[...] = 0


def orthogonalize_matrix(matrix: FloatArray) -> FloatArray:
    """Return `matrix` with its singular values mapped close to 1 by Newton-Schulz iteration.

    The iteration runs on the smaller Gram matrix, so only two products involve the longer axis.
    """
    if matrix.shape[0] < matrix.shape[1]:
        return orthogonalize_matrix(matrix.T.copy()).T
    matrix = matrix / (math.sqrt(np.einsum("ij,ij", matrix, matrix)) + 1e-12)
    gram = matmul(matrix.T, matrix)
    identity = np.eye(len(gram), dtype=gram.dtype)
    (linear, cubic, quintic), product = _COEFFICIENTS, identity
    for iteration in range(1, _ITERATION_COUNT + 1):
        factor = matmul(quintic * gram, gram, addend=linear * identity + cubic * gram)
        product = factor if iteration == 1 else matmul(product, factor)
        if iteration < _ITERATION_COUNT:
            gram = matmul(factor, matmul(gram, factor))
    return matmul(matrix, product)
