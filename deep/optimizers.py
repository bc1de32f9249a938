"""Optimisers, whose hyperparameters are named as in PyTorch, and learning-rate schedules."""

import math
from collections.abc import Callable, Iterable
from typing import ClassVar

from cenn.errors import UsageError, validate_number
from cenn.kernels.layers import optimizer_steps
from cenn.kernels.layers.elementwise import Elementwise
from cenn.kernels.runtime.buffers import allocate_aligned
from cenn.typing import FloatArray
from deep.parameters import Parameter

# Maps the completed fraction of the run to a factor for the learning rate.
type Schedule = Callable[[float], float]


class Optimizer:
    """The base class of optimisers, which depend only on `Parameter`.

    `weight_decay` does not apply to biases or normalisation parameters. `rate` may be changed
    between steps.
    """

    update_kernel: ClassVar[Elementwise]
    state_size: ClassVar[int] = 1

    def __init__(self, rate: float, weight_decay: float) -> None:
        self.rate = validate_number("rate", rate, at_least=0)
        self.weight_decay = validate_number("weight_decay", weight_decay, at_least=0)
        self.steps = 0
        self._states: dict[Parameter, list[FloatArray]] = {}

    def get_state(self, parameter: Parameter) -> list[FloatArray]:
        """Return the running averages of `parameter`, which are allocated on first use."""
        state = self._states.get(parameter)
        if state is None or state[0].dtype != parameter.dtype:
            state = [
                allocate_aligned(parameter.shape, parameter.dtype, 0)
                for _ in range(self.state_size)
            ]
            self._states[parameter] = state
        return state

    def step(
        self, parameters: Iterable[Parameter], rate_factor: float = 1.0, gradient_scale: float = 1.0
    ) -> None:
        """Update the parameters from their gradients, and reset the gradients to zero.

        Args:
            parameters: The parameters to update.
            rate_factor: The factor for the learning rate in this step.
            gradient_scale: The factor for the gradients.
        """
        self.steps += 1
        self._update_parameters(
            parameters, self.rate * rate_factor, self.weight_decay, gradient_scale
        )

    def _update_parameters(
        self,
        parameters: Iterable[Parameter],
        rate: float,
        weight_decay: float,
        gradient_scale: float,
    ) -> None:
        scalars = *self._get_kernel_scalars(), rate, gradient_scale
        for parameter in parameters:
            arrays = parameter.value, parameter.grad, *self.get_state(parameter)
            decay = weight_decay * parameter.is_regularized
            self.update_kernel.run_into(arrays, *arrays, scalars=(*scalars, decay))

    def _get_kernel_scalars(self) -> tuple[float, ...]:
        raise NotImplementedError


class SGD(Optimizer):
    """Stochastic gradient descent, with optional `momentum`.

    Args:
        rate: The learning rate.
        momentum: The decay of the velocity, at least 0 and below 1.
        nesterov: Whether to use Nesterov momentum, which requires a `momentum` above 0.
        weight_decay: The coefficient of the L2 penalty, which biases are exempt from.

    Raises:
        UsageError: If an argument is outside its range.
    """

    update_kernel = optimizer_steps.apply_sgd_step

    def __init__(
        self,
        rate: float = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(rate, weight_decay)
        self.momentum = validate_number("momentum", momentum, at_least=0, below=1)
        if nesterov and not momentum:
            raise UsageError(
                f"nesterov=True requires a momentum above 0, such as 0.9, but got {momentum}."
            )
        self.nesterov = nesterov

    def _get_kernel_scalars(self) -> tuple[float, ...]:
        return self.momentum, self.nesterov


class Adagrad(Optimizer):
    """Adagrad, which divides each gradient by the square root of its accumulated squares.

    Args:
        rate: The learning rate.
        eps: Added to the denominator, to avoid division by zero.
        weight_decay: The coefficient of the L2 penalty, which biases are exempt from.

    Raises:
        UsageError: If an argument is outside its range.
    """

    update_kernel = optimizer_steps.apply_rmsprop_step

    def __init__(self, rate: float = 0.01, eps: float = 1e-10, weight_decay: float = 0.0) -> None:
        super().__init__(rate, weight_decay)
        self.eps = validate_number("eps", eps, at_least=0)

    def _get_kernel_scalars(self) -> tuple[float, ...]:
        return 1, 1, self.eps


class RMSprop(Optimizer):
    """RMSprop, which divides each gradient by its running root mean square.

    Args:
        rate: The learning rate.
        alpha: The decay of the running mean square, at least 0 and below 1.
        eps: Added to the denominator, to avoid division by zero.
        weight_decay: The coefficient of the L2 penalty, which biases are exempt from.

    Raises:
        UsageError: If an argument is outside its range.
    """

    update_kernel = optimizer_steps.apply_rmsprop_step

    def __init__(
        self, rate: float = 1e-3, alpha: float = 0.99, eps: float = 1e-8, weight_decay: float = 0.0
    ) -> None:
        super().__init__(rate, weight_decay)
        self.alpha = validate_number("alpha", alpha, at_least=0, below=1)
        self.eps = validate_number("eps", eps, at_least=0)

    def _get_kernel_scalars(self) -> tuple[float, ...]:
        return self.alpha, 1 - self.alpha, self.eps


class Adadelta(Optimizer):
    """Adadelta, which multiplies the `RMSprop` step by the running root mean square of steps.

    Args:
        rate: The learning rate.
        rho: The decay of both running mean squares, at least 0 and below 1.
        eps: Added to both mean squares, which sets the size of the first steps.
        weight_decay: The coefficient of the L2 penalty, which biases are exempt from.

    Raises:
        UsageError: If an argument is outside its range.
    """

    update_kernel, state_size = optimizer_steps.apply_adadelta_step, 2

    def __init__(
        self, rate: float = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0.0
    ) -> None:
        super().__init__(rate, weight_decay)
        self.rho = validate_number("rho", rho, at_least=0, below=1)
        self.eps = validate_number("eps", eps, at_least=0)

    def _get_kernel_scalars(self) -> tuple[float, ...]:
        return self.rho, self.eps


class Adam(Optimizer):
    """Adam, with `weight_decay` decoupled from the gradient as in AdamW.

    Args:
        rate: The learning rate.
        betas: The decays of the running averages of the gradient and of its square.
        eps: Added to the denominator, to avoid division by zero.
        weight_decay: The decay of the weights per unit of learning rate. Biases are exempt.

    Raises:
        UsageError: If an argument is outside its range.
    """

    update_kernel, state_size = optimizer_steps.apply_adam_step, 2

    def __init__(
        self,
        rate: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(rate, weight_decay)
        self.betas = (
            validate_number("beta1", betas[0], at_least=0, below=1),
            validate_number("beta2", betas[1], at_least=0, below=1),
        )
        self.eps = validate_number("eps", eps, at_least=0)

    def _get_kernel_scalars(self) -> tuple[float, ...]:
        return *self.betas, *(1 / (1 - beta**self.steps) for beta in self.betas), self.eps


def linear_decay(warmup: float = 0.0) -> Schedule:
    """Return a schedule that decays linearly to 0.

    Args:
        warmup: The fraction of the run in which the rate first rises linearly from 0.

    Raises:
        UsageError: If `warmup` is negative, or 1 or more.

    Examples:
        >>> schedule = deep.linear_decay(warmup=0.5)
        >>> schedule(0.25), schedule(0.5), schedule(1.0)
        (0.5, 1.0, 0.0)
    """
    return _add_warmup(warmup, lambda progress: 1 - progress)


def cosine_decay(warmup: float = 0.0) -> Schedule:
    """Return a schedule that decays to 0 along half a period of a cosine.

    Args:
        warmup: The fraction of the run in which the rate first rises linearly from 0.

    Raises:
        UsageError: If `warmup` is negative, or 1 or more.
    """
    return _add_warmup(warmup, lambda progress: (1 + math.cos(math.pi * progress)) / 2)


def one_cycle() -> Schedule:
    """Return `linear_decay(warmup=0.25)`, which suits short runs at high learning rates."""
    return linear_decay(warmup=0.25)


def exponential_decay(final: float = 0.01) -> Schedule:
    """Return a schedule that decays exponentially from 1.

    Args:
        final: The factor for the learning rate at the end of the run.

    Raises:
        UsageError: If `final` is negative.
    """
    validate_number("final", final, at_least=0)
    return lambda progress: final**progress


def step_decay(at: tuple[float, ...] = (0.5, 0.75), factor: float = 0.1) -> Schedule:
    """Return a piecewise constant schedule that starts at 1.

    Args:
        at: The fractions of the run at which the rate changes.
        factor: The factor that each change applies.
    """
    return lambda progress: factor ** sum(progress >= milestone for milestone in at)


def _add_warmup(warmup: float, decay: Schedule) -> Schedule:
    validate_number("warmup", warmup, at_least=0, below=1)
    return lambda progress: (
        progress / warmup if progress < warmup else decay((progress - warmup) / (1 - warmup))
    )
