"""Running one network over a sequence of frames, with its state carried from each to the next."""

import math
from collections import deque
from copy import replace

from cenn.simulation.api import Simulation, run_simulation
from cenn.simulation.grids.forcing import validate_history_size
from cenn.simulation.integrators import make_transient_stepper
from cenn.simulation.model import Model
from cenn.simulation.options import SimulationOptions
from cenn.simulation.stopping import TIME_TOLERANCE, Result
from cenn.templates.layered import LayeredTemplate
from cenn.templates.template import Template
from cenn.typing import Cells


class FrameSequence:
    """A network whose input holds each frame for `options.t_end`, which must be positive."""

    def __init__(self, template: Template | LayeredTemplate, options: SimulationOptions) -> None:
        self._template, self._options = template, options
        self._frame_time, self._frame_count = options.t_end or 0.0, 0
        self._frames: deque[Cells] = deque(maxlen=math.ceil(template.delay / self._frame_time) + 2)
        self._simulation: Simulation | None = None

    def advance(self, frame: Cells) -> Result:
        """Return the result after the input has been `frame` for the time of one frame."""
        if not self._template.delay:  # The state is then all that the next frame depends on.
            result = run_simulation(self._template, frame, self._options)
            self._options = replace(self._options, x0=result.state)
            return result
        self._frames.append(frame)
        self._frame_count += 1
        if self._simulation is None:
            delay = self._template.delay
            validate_history_size(delay, delay / self._frame_time, frame.nbytes)
            options = replace(self._options, dt=self._choose_step())
            self._simulation = Simulation(self._template, self._get_frame, options)
        return self._simulation.advance_to_time(self._frame_count * self._frame_time)

    def _choose_step(self) -> float:
        """Return the largest step that divides a frame, and is no longer than the usual one."""
        template, options = self._template, self._options
        method, dt = options.method or template.method, options.dt or template.dt
        dt = make_transient_stepper(Model.from_template(template), method, dt).dt
        return self._frame_time / math.ceil(self._frame_time / dt * (1 - TIME_TOLERANCE))

    def _get_frame(self, time: float) -> Cells:
        return self._frames[min(math.floor(time / self._frame_time) - self._frame_count, -1)]
