"""Single training steps, and checkpoints of all the state that the next step depends on."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cenn.errors import CennError, UsageError, validate_integer
from cenn.kernels.layers.pointwise import sum_squares
from cenn.typing import Array, StrPath
from deep import storage
from deep.layers.activations import Dropout, Sigmoid, Softmax
from deep.layers.base import Layer
from deep.layers.cascade import get_output_layer
from deep.layers.validation import convert_input
from deep.losses import BinaryCrossEntropy, CrossEntropy, Loss
from deep.optimizers import Optimizer
from deep.parameters import Parameter
from deep.passes import TrainingPasses

_EXTRA_ARRAY_PREFIX = "kept/"  # Checkpoints store this prefix.
_STATE_PREFIXES = _EXTRA_ARRAY_PREFIX, "optimizer/"


class Diverged(CennError):
    """The loss, a gradient or a weight became NaN or infinite during training."""


class Trainer[T]:
    """The training step and its state, for custom training loops. `T` is the type of the targets.

    Args:
        net: The network, which is initialised if necessary and modified in place.
        loss: The function to minimise.
        optimizer: The update rule.
        seed: The seed of the initial weights and of dropout.
        clip_norm: The maximum global L2 norm of the gradients.
        l1, l2: The coefficients of the penalty `l1 * sum(|w|) + l2 * sum(w²)` on the weights.

    Raises:
        UsageError: If an argument is invalid, or `loss` expects logits and `net` outputs
            probabilities.
    """

    def __init__(
        self,
        net: Layer,
        loss: Loss[T],
        optimizer: Optimizer,
        seed: int = 0,
        clip_norm: float | None = None,
        l1: float = 0.0,
        l2: float = 0.0,
    ) -> None:
        if not (l1 >= 0 and l2 >= 0 and (clip_norm is None or clip_norm > 0)):
            raise UsageError(
                "l1 and l2 must be at least 0, and clip_norm must be positive or None, "
                f"but got l1={l1}, l2={l2} and clip_norm={clip_norm}."
            )
        _validate_arguments(net, loss, optimizer)
        net.initialize(validate_integer("seed", seed, 0)).reset_state()
        self._net, self._seed, self.loss, self.optimizer = net, seed, loss, optimizer
        self.clip_norm, self.l1, self.l2 = clip_norm, l1, l2
        self.extra_arrays: dict[str, Array] = {}  # These are saved in checkpoints too.
        # Seeding with the step count keeps a reused optimiser from repeating the same batches.
        self.rng = np.random.default_rng([seed, optimizer.steps, 1])
        self._passes, self._has_fixed_structure = TrainingPasses(net), net.has_fixed_structure()
        self._find_members()

    @property
    def net(self) -> Layer:
        """The network that is trained."""
        return self._net

    @property
    def steps(self) -> int:
        """The number of steps that the optimiser has taken."""
        return self.optimizer.steps

    def step(self, x: Array, y: T, rate_factor: float = 1.0) -> float:
        """Train on one batch.

        Args:
            x, y: The samples and their targets.
            rate_factor: The factor for the learning rate in this step.

        Returns:
            The loss of the batch, including the penalty.

        Raises:
            Diverged: If the loss is not finite. No weight is updated.
        """
        if not self._has_fixed_structure:
            self._find_members()
        for dropout in self._dropouts:
            dropout.rng = self.rng
        parameters = [parameter for parameter in self._parameters if parameter.trainable]
        try:
            batch_loss, gradient = self.loss(
                self._passes.forward(convert_input(x, self.net.dtype)), y
            )
            self._validate_finite("loss", batch_loss)
            self._passes.backward(gradient)
            batch_loss += self._apply_penalties(parameters)
            self.optimizer.step(parameters, rate_factor, self._compute_gradient_scale(parameters))
        except BaseException:
            self.net.reset_state()
            raise
        return batch_loss

    def validate_weights(self) -> None:
        """Raise `Diverged` if a weight is NaN or infinite."""
        for parameter in self.net.parameters():
            self._validate_finite("weight norm", sum_squares(parameter.value))

    def save(self, path: StrPath, notes: object = None) -> None:
        """Write a checkpoint to `path`, with the JSON values `notes`. `deep.load` can read it."""
        self.validate_weights()
        state = storage.TrainingState(
            optimizer=type(self.optimizer).__name__,
            steps=self.steps,
            rng=self.rng.bit_generator.state,
            notes=notes,
        )
        extra = {f"{_EXTRA_ARRAY_PREFIX}{name}": array for name, array in self.extra_arrays.items()}
        storage.save_model(self.net, path, {**self._get_optimizer_arrays(), **extra}, state)

    def restore(self, path: StrPath) -> Any:  # type: ignore[explicit-any]
        """Load the checkpoint `path` of the same network and optimiser, and return its notes."""
        with storage.open_model_file(path) as (header, arrays):
            state, optimizer_name = header["training"], type(self.optimizer).__name__
            if state is None:
                raise CennError("Expected a checkpoint, but got a model without training state.")
            if state["optimizer"] != optimizer_name:
                raise CennError(
                    f"optimizer must be {state['optimizer']}, as in the checkpoint, "
                    f"but got {optimizer_name}."
                )
            stored_names = {name for name in arrays if not name.startswith(_STATE_PREFIXES)}
            if mismatched := stored_names ^ self.net.named_parameters().keys():
                raise CennError(
                    "The checkpoint is for another network: the parameter names must match, "
                    f"but only one of the two has {min(mismatched)}."
                )
            storage.assign_weights(self.net, arrays)
            for name, array in self._get_optimizer_arrays().items():
                array[...] = arrays[name]
            self.extra_arrays = {
                name.removeprefix(_EXTRA_ARRAY_PREFIX): array
                for name, array in arrays.items()
                if name.startswith(_EXTRA_ARRAY_PREFIX)
            }
            self.optimizer.steps, self.rng.bit_generator.state = state["steps"], state["rng"]
            return state["notes"]

    def _find_members(self) -> None:
        self._parameters = list(self.net.initialize(self._seed).named_parameters().values())
        layers = (layer for _, layer in self.net.named_layers())
        self._dropouts = [layer for layer in layers if isinstance(layer, Dropout)]

    def _get_optimizer_arrays(self) -> Mapping[str, Array]:
        return {
            f"optimizer/{name}.{index}": array
            for name, parameter in self.net.named_parameters().items()
            if parameter.trainable
            for index, array in enumerate(self.optimizer.get_state(parameter))
        }

    def _apply_penalties(self, parameters: list[Parameter]) -> float:
        """Accumulate the gradients of the L1 and L2 penalties, and return the total penalty."""
        penalty = 0.0
        for parameter in parameters:
            if self.l1 and parameter.is_regularized:
                penalty += self.l1 * float(abs(parameter.value).sum())
                parameter.grad += self.l1 * np.sign(parameter.value)
            if self.l2 and parameter.is_regularized:
                penalty += self.l2 * sum_squares(parameter.value)
                parameter.grad += 2 * self.l2 * parameter.value
        return penalty

    def _compute_gradient_scale(self, parameters: list[Parameter]) -> float:
        if self.clip_norm is None:
            return 1.0
        norm = math.sqrt(sum(sum_squares(parameter.grad) for parameter in parameters))
        self._validate_finite("gradient norm", norm)
        return self.clip_norm / max(norm, self.clip_norm)

    def _validate_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            raise Diverged(
                f"The {name} must be finite, but got {value} after {self.steps} steps. Check the "
                "data for NaN, scale the inputs, lower the learning rate or set clip_norm."
            )


def _validate_arguments(net: Layer, loss: object, optimizer: object) -> None:
    if isinstance(loss, type | Layer) or not callable(loss):
        raise UsageError(f"loss must be an instance such as deep.CrossEntropy(), but got {loss!r}.")
    if not isinstance(optimizer, Optimizer):
        raise UsageError(
            f"optimizer must be an instance such as deep.Adam(), but got {optimizer!r}."
        )
    last_layer = get_output_layer(net)
    expects_logits = isinstance(loss, CrossEntropy | BinaryCrossEntropy)
    if expects_logits and isinstance(last_layer, Softmax | Sigmoid):
        raise UsageError(
            f"{type(loss).__name__} expects logits, but net ends with {last_layer!r}. "
            "Remove that layer."
        )
