"""Monte Carlo estimation of a template's yield on chips whose cells have mismatched weights."""

import math
from copy import replace
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from cenn.errors import UsageError, validate_integer, validate_number
from cenn.hardware.neighbours import view_neighbours
from cenn.hardware.sampling import draw_normal
from cenn.hardware.validation import (
    HALF_GREY_LEVEL,
    ReferenceRun,
    run_references,
    validate_template,
)
from cenn.kernels.runtime.threads import map_threads
from cenn.simulation.grids.base import Inputs
from cenn.simulation.integrators import make_steady_state_stepper, make_transient_stepper
from cenn.simulation.model import Model
from cenn.simulation.options import SimulationOptions
from cenn.simulation.stopping import estimate_crossing_time
from cenn.simulation.sweeps import Sweep
from cenn.simulation.validation import validate_arguments
from cenn.templates.template import Template
from cenn.typing import Cells, FloatArray, IntArray

MAX_TRIALS, MAX_CELLS = 10**7, 2**18
# A batch has about this many cells in all, which fit in the cache, and whole groups of SIMD lanes.
_CELLS_PER_BATCH, _TRIALS_PER_GROUP = 2**16, 16


@dataclass(frozen=True, eq=False)
class YieldEstimate:
    """The outcome of simulating many chips.

    Attributes:
        fraction: The fraction of trials with no wrong cell.
        interval: Its exact (Clopper-Pearson) confidence interval, as (low, high).
        error_counts: For each trial, the number of wrong cells over all inputs.
    """

    fraction: float
    interval: tuple[float, float]
    error_counts: IntArray


def estimate_yield(
    template: Template,
    inputs: ArrayLike,
    mismatch: float = 0.05,
    trial_count: int = 1000,
    seed: int = 0,
    *,
    x0: ArrayLike | None = None,
    bias_mismatch: float = 0.0,
    tolerance: float = HALF_GREY_LEVEL,
    confidence: float = 0.95,
) -> YieldEstimate:
    """Estimate the fraction of chips that give the outputs of `template` on all of `inputs`.

    In each trial, every weight of A and B in every cell is multiplied by its own
    1 + `mismatch` * N(0, 1), and that one chip runs every input.

    Args:
        template: A single-layer template whose only terms are A, B and z.
        inputs: One grid of cells, or a sequence of grids of one shape, which is the chip's.
        mismatch: The relative standard deviation of each weight, from 0 to 1.
        trial_count: The number of chips.
        seed: The seed of the mismatch. The result does not depend on the number of threads.
        x0: The initial state: one for all inputs, or one for each.
        bias_mismatch: The relative standard deviation of z in each cell, from 0 to 1.
        tolerance: An output is wrong if it differs from the ideal one by more than this. The
            default is half a grey level of an 8-bit image. With 1, only a wrong sign of a black
            and white output counts. If a chip does not settle, all its outputs are wrong.
        confidence: The confidence level of the interval.

    Returns:
        A `YieldEstimate`.

    Raises:
        UsageError: If an argument is out of range, or `template` has an unsupported field.
        CennError: If `inputs` are invalid, or `template` does not settle on them.
    """
    validate_template(template, "Yield estimation")
    mismatch = validate_number("mismatch", mismatch, at_least=0, at_most=1)
    bias_mismatch = validate_number("bias_mismatch", bias_mismatch, at_least=0, at_most=1)
    tolerance = validate_number("tolerance", tolerance, at_least=0)
    confidence = validate_number("confidence", confidence, above=0, below=1)
    trial_count = validate_integer("trial_count", trial_count, maximum=MAX_TRIALS)
    seed = validate_integer("seed", seed, minimum=0)
    chips = _Chips(template, run_references(template, inputs, x0), mismatch, bias_mismatch)
    batch_size = _TRIALS_PER_GROUP * math.ceil(
        _CELLS_PER_BATCH / _TRIALS_PER_GROUP / math.prod(chips.shape)
    )

    def run_batch(start: int) -> IntArray:
        rng = np.random.Generator(np.random.SFC64([seed, start]))
        return chips.count_errors(min(batch_size, trial_count - start), rng, tolerance)

    error_counts = np.concatenate(list(map_threads(run_batch, range(0, trial_count, batch_size))))
    failure_count = int(np.count_nonzero(error_counts))
    pass_count = trial_count - failure_count
    low = _compute_lower_bound(pass_count, failure_count, confidence)
    high = 1 - _compute_lower_bound(failure_count, pass_count, confidence)
    return YieldEstimate(pass_count / trial_count, (low, high), error_counts)


def _compute_lower_bound(count: int, other_count: int, confidence: float) -> float:
    """Return the lower Clopper-Pearson limit of the fraction `count / (count + other_count)`.

    `scipy.stats.binomtest` gives the same, but takes longer to import than most estimates take.
    """
    return float(betaincinv(count, other_count + 1, (1 - confidence) / 2)) if count else 0.0


class _Chips:
    """Random chips for `template`, each of which runs the inputs of `references`."""

    def __init__(
        self,
        template: Template,
        references: list[ReferenceRun],
        mismatch: float,
        bias_mismatch: float,
    ) -> None:
        shapes = list(dict.fromkeys(reference.u.shape for reference in references))
        if len(shapes) > 1 or math.prod(shapes[0]) > MAX_CELLS:
            raise UsageError(
                f"inputs must have one shape, the chip's, with at most {MAX_CELLS:,} cells, "
                f"but got {' and '.join(map(str, shapes[:2]))}."
            )
        self.shape = shapes[0]
        self._template, self._references, self._mismatch = template, references, mismatch
        # The drive B*u + z is computed here, and reaches the sweep as its bias.
        self._model = Model.from_template(template.replace(B=0))
        self._inputs = [
            validate_arguments(template, u, SimulationOptions(x0=x0, dtype="float32")).inputs
            for u, x0, _ in references
        ]
        self._dtype = self._inputs[0].u.dtype
        terms = np.stack([_list_drive_terms(template, inputs.u) for inputs in self._inputs], -1)
        self._drives = np.moveaxis(terms.sum(-2), -1, 0).astype(self._dtype)
        terms[..., :-1, :] *= mismatch
        terms[..., -1, :] *= bias_mismatch
        # A cell's drive errors on all inputs are ε @ terms, with ε standard normal. If terms = QR,
        # ε @ R has the same distribution, and needs no more random numbers than there are inputs.
        factors = np.moveaxis(np.linalg.qr(terms, "r"), -1, 0)
        self._drive_factors = factors.astype(self._dtype, "C")

    def count_errors(self, chip_count: int, rng: np.random.Generator, tolerance: float) -> IntArray:
        """Draw `chip_count` chips, and return the number of wrong cells of each."""
        # Chips are the last axis of every array, as they are in the sweep's memory.
        stencil = self._model.feedback
        weights = draw_normal(rng, (*self.shape, len(stencil.weights), chip_count))
        extreme_model = self._make_extreme_model(weights)
        means = np.repeat(stencil.weights[:, None], chip_count, 1).astype(weights.dtype)
        deviations = self._mismatch * means
        deviations[len(stencil.pattern.terms) :] = 0  # This weight is 1 / tau.
        weights *= deviations
        weights += means
        noise = draw_normal(rng, (*self._drive_factors.shape[1:], chip_count))
        error_counts = np.zeros(chip_count, np.int64)
        for inputs, drive, factors, reference in zip(
            self._inputs, self._drives, self._drive_factors, self._references, strict=True
        ):
            drives = drive[..., None] + np.einsum("...kn,...k->...n", noise, factors)
            if math.isinf(reference.expected.time):  # The ideal network had a closed form.
                self_weights = weights[..., : len(stencil.pattern.terms), :].sum(-2)
                outputs = _solve_uncoupled_cells(self_weights, drives, inputs.x0)
            else:
                outputs = self._run(extreme_model, weights, drives, inputs, reference.expected.time)
            errors = np.abs(outputs - reference.expected.output[..., None].astype(self._dtype))
            error_counts += drive.size - (errors <= tolerance).reshape(-1, chip_count).sum(0)
        return error_counts

    def _make_extreme_model(self, samples: FloatArray) -> Model:
        """Return a model of two cells, whose A has the lowest and the highest error in `samples`.

        A step that suits both of them suits every chip.
        """
        A = self._template.A
        errors = self._mismatch * np.array([samples.min(initial=0), samples.max(initial=0)])
        A_map = np.multiply.outer(errors, A).reshape(-1, *[1] * (A.ndim - 1), *A.shape)
        return replace(self._model, A_map=A_map)

    def _run(
        self,
        model: Model,
        weights: FloatArray,
        drives: FloatArray,
        inputs: Inputs,
        ideal_time: float,
    ) -> Cells:
        """Run chips as `simulate` runs `model`, and return their outputs, or NaN if unsettled."""
        template, chip_count = self._template, weights.shape[-1]
        weights, drives = np.moveaxis(weights, -1, 0), np.moveaxis(drives, -1, 0)
        arguments = self._model, weights, np.empty((chip_count, 0)), drives, inputs.u, inputs.x0
        sweep = Sweep(*arguments)
        stepper = make_transient_stepper(model, template.method, template.dt)
        if template.duration is not None:
            step_count, remainder = divmod(template.duration, stepper.dt)
            sweep.advance(stepper, int(step_count))
            sweep.advance(stepper._replace(dt=remainder), int(remainder > 0))
            return np.moveaxis(sweep.output, 0, -1)
        if not (template.method or template.dt):
            stepper = make_steady_state_stepper(model, is_monotone=False)
            if stepper.stage_count > 1 and model.is_cooperative:
                monotone_stepper = make_steady_state_stepper(model, is_monotone=True)
                initial_output = sweep.output
                sweep.advance(monotone_stepper, 1)
                change = (sweep.output - initial_output).reshape(chip_count, -1)
                if ((change.min(1) < 0) & (change.max(1) > 0)).any():
                    sweep = Sweep(*arguments)
                else:
                    stepper = monotone_stepper
        max_time = template.tau * estimate_crossing_time(self.shape) + 4 * ideal_time
        has_settled = sweep.advance_to_steady_state(stepper, max_time)
        outputs = np.moveaxis(sweep.output, 0, -1)
        outputs[..., ~has_settled] = np.nan
        return outputs


def _solve_uncoupled_cells(a: FloatArray, drives: FloatArray, x0: Cells | float) -> Cells:
    """Return the steady output of dx/dt = -x + a y + drives, where each cell has its own `a`.

    For a < 1 the output moves by rate / (1 - a), and otherwise it saturates with the rate's sign.
    """
    y = np.clip(x0, -1, 1).astype(drives.dtype)[..., None]
    rate = (a - 1) * y + drives
    return np.clip(y + rate / np.maximum(1 - a, 1e-20), -1, 1)


def _list_drive_terms(template: Template, u: Cells) -> FloatArray:
    """Return each cell's non-zero terms of B*u, and then z, along a new last axis."""
    neighbours = view_neighbours(u.astype(float), template.B.shape, template.boundary)
    terms = [
        template.B[index] * neighbours[index] for index in zip(*template.B.nonzero(), strict=True)
    ]
    return np.stack([*terms, np.full(u.shape, template.z)], -1)
