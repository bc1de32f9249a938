"""The proof that a contracting network has settled, although rounding keeps its cells moving.

Let a be a cell's self-feedback, c the model's `contraction_rate` and L its bound on the gain of a
rate. Let W be the largest distance of (x - a y) / (1 - a) from its value at the equilibrium. Then:

- c W <= `max_rate` <= 2 L W.
- W decays exponentially, at a rate of at least c / max(1, 1 - a) per time constant. The default
  Euler step preserves this.

So in exact arithmetic, `max_rate` falls by a factor of eps within a known time. If it has not even
halved in that time, the transient is over, and what remains is rounding error. That error spreads
between cells, so it can exceed the rounding error of a cell's own terms indefinitely.
"""

import math

import numpy as np

from cenn.simulation.grids.base import FloatDType
from cenn.simulation.model import Model


class ContractionMonitor:
    """The time at which only rounding error remains in a run of `model` with `dtype` and `dt`.

    Attributes:
        decay_time: The time in which the exact `max_rate` falls by a factor of eps. It is infinite
            if `model` does not contract, or if that time exceeds `max_decay_time`.
        stall_time: `decay_time` after `max_rate` last halved, or infinity.
        rounding_bound: A bound on the rate that rounding alone can sustain in an unsaturated cell.
            The oscillation of an unstable `dt` exceeds it.
    """

    def __init__(self, model: Model, dtype: FloatDType, dt: float, max_decay_time: float) -> None:
        self.decay_time = self.stall_time = self._reference_rate = math.inf
        self.rounding_bound = 0.0
        if model.contraction_rate <= 0:
            return
        eps, max_tau = float(np.finfo(dtype).eps), model.tau_range[1]
        gain = 2 * model.eigenvalue_bound * max_tau
        decay_rate = model.contraction_rate / max(1.0, 1 - model.min_self_feedback)
        decay_time = max_tau * math.log(gain / model.contraction_rate / eps) / decay_rate
        if decay_time <= max_decay_time:
            self.decay_time = decay_time
            # Each term rounds the rate once, and each step rounds the state once.
            term_count = max(len(model.feedback.weights), int(np.count_nonzero(model.A)))
            magnitude = gain * max(1.0, abs(model.boundary[1]))
            self.rounding_bound = gain * eps * magnitude * (term_count + max_tau / dt) / decay_rate

    def record_rate(self, time: float, max_rate: float) -> None:
        """Postpone `stall_time` if `max_rate`, which was measured at `time`, has halved."""
        if max_rate < self._reference_rate / 2:
            self._reference_rate, self.stall_time = max_rate, time + self.decay_time

    def extend_deadline(self, deadline: float) -> float:
        """Return the later of `deadline` and a finite `stall_time`."""
        return max(deadline, self.stall_time) if math.isfinite(self.stall_time) else deadline
