"""Analytical properties of a template: its stability and its Lyapunov energy."""

import itertools

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError, UsageError
from cenn.simulation.api import simulate
from cenn.simulation.grids.cpu import Cpu
from cenn.simulation.model import Model
from cenn.templates.layered import LayeredTemplate
from cenn.templates.template import Template
from cenn.typing import FloatArray


def energy(
    template: Template | LayeredTemplate,
    u: ArrayLike | None = None,
    y: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    A_map: ArrayLike | None = None,
    B_map: ArrayLike | None = None,
) -> float:
    """Return the Lyapunov energy of the outputs `y`. With symmetric feedback it never increases.

    At first order it is Chua and Yang's -½ y·(A*y) + ½ y·y - y·(B*u + z), where cells outside a
    fixed boundary count as inputs.

    Args:
        template: The network.
        u: The input cells, or None for a network with no input.
        y: The outputs, which are required.
        bias, A_map, B_map: As for `simulate`.

    Raises:
        CennError: If `y` is missing or does not match the grid, or `template` has nonlinear
            terms, state feedback or delays.
    """
    if not isinstance(template, Template | LayeredTemplate):
        raise UsageError(
            f"template must be a Template or LayeredTemplate, but got a {type(template).__name__}."
        )
    if not has_energy(template):
        raise UsageError(
            "The energy is undefined for a template with nonlinear, C, A_delayed or B_delayed."
        )
    if y is None:
        raise UsageError("y must be an array of outputs, but got None.")
    y = Cpu().as_array(y).astype(np.float64)
    control_only, feedback_only = _split_template(template)
    u, x0 = (None, y) if u is None else (Cpu().as_array(u).astype(np.float64), None)
    # Without feedback, the steady state equals the drive.
    drive = simulate(control_only, u, x0, bias=bias, B_map=B_map).state
    if y.shape != drive.shape:
        raise CennError(f"y must have the shape of the grid, {drive.shape}, but got {y.shape}.")
    # The mean feedback along the segment from 0 to y. Two-point Gauss quadrature is exact, because
    # the feedback is at most quadratic.
    feedback = sum(
        simulate(feedback_only, y * (0.5 + sign / 12**0.5), B_map=A_map).state / 2
        for sign in (-1, 1)
    )
    if template.output == "tanh":
        leak = sum(term * np.log(np.maximum(term, 1e-300)) for term in (1 + y, 1 - y)) / 2
    else:
        leak = y * y / 2
    return float(np.sum(leak - y * (feedback + drive)))


def has_energy(template: Template | LayeredTemplate) -> bool:
    """Return whether `energy` accounts for every term of `template`."""
    other_weights = template.C, template.A_delayed, template.B_delayed
    return not template.nonlinear and all(weights is None for weights in other_weights)


def _split_template(
    template: Template | LayeredTemplate,
) -> tuple[Template, Template] | tuple[LayeredTemplate, LayeredTemplate]:
    """Return two feedforward templates: one with the B and z of `template`, one with its A as B."""
    boundary = template.boundary
    if isinstance(template, Template):
        control_only = Template(0, template.B, template.z, B2=template.B2, boundary=boundary)
        return control_only, Template(0, template.A, 0, B2=template.A2, boundary=boundary)
    zeros = np.zeros((1, 1, template.layers, template.layers))
    A = zeros if template.A is None else template.A
    return (
        LayeredTemplate(zeros, template.B, template.z, 0, boundary, template.stride),
        LayeredTemplate(None, A, 0 * template.z, 0, boundary),
    )


def describe_stability(template: Template | LayeredTemplate) -> str:
    """Return one sentence on the stability that the weights of `template` prove."""
    model = Model.from_template(template)
    if template.output == "sign":
        return "Not known in general: a discrete-time network may cycle."
    if model.A_delayed is not None:
        return "Not known from the weights alone: with delayed feedback, a run needs an end time."
    if model.contraction_rate > 0:
        return "Globally stable: there is one steady state, whatever the initial state."
    if model.is_uncoupled:
        return "Completely stable: the cells are uncoupled, so each settles independently."
    if has_energy(template) and has_symmetric_feedback(template):
        return "Completely stable: the feedback is symmetric, so the energy decreases to a minimum."
    if isinstance(template, Template) and model.is_linear and _is_unidirectional(template.A):
        return (
            "Completely stable in a bounded grid: the feedback is unidirectional, "
            "so cells settle in order."
        )
    if model.is_cooperative:
        return "Cooperative: no feedback weight is negative, so no oscillation is stable."
    return "Not known from the weights alone: it may oscillate. A run reports whether it settled."


def has_symmetric_feedback(template: Template | LayeredTemplate) -> bool:
    """Return whether each feedback coupling of two or three cells is invariant to their order."""
    if isinstance(template, LayeredTemplate):
        A = template.A
        return A is None or np.allclose(A, np.flip(A, (0, 1)).swapaxes(2, 3))
    if not np.allclose(template.A, np.flip(template.A)):
        return False
    if template.A2 is None:
        return True
    shape, ndim = template.A2.shape[: template.ndim], template.ndim
    centre = np.array(shape) // 2
    weights = (template.A2 + np.moveaxis(template.A2, range(ndim), range(ndim, 2 * ndim))) / 2
    for p, q in itertools.product(np.ndindex(shape), repeat=2):
        # Relative to neighbour p, the centre cell has offset -p and neighbour q has offset q - p.
        permuted_index = np.r_[2 * centre - p, centre + q - p]
        is_in_bounds = ((permuted_index >= 0) & (permuted_index < weights.shape)).all()
        if not np.isclose(weights[p + q], weights[tuple(permuted_index)] if is_in_bounds else 0.0):
            return False
    return True


def _is_unidirectional(feedback: FloatArray) -> bool:
    """Return whether, in some axis order, `feedback` is zero before its centre or zero after it."""
    centre_index = feedback.size // 2
    flattenings = (
        feedback.transpose(axes).ravel() for axes in itertools.permutations(range(feedback.ndim))
    )
    return any(
        not flat[:centre_index].any() or not flat[centre_index + 1 :].any() for flat in flattenings
    )
