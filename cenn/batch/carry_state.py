"""`cenn run --carry-state`: one network runs on through the frames or pages of each file."""

from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass, field

import numpy as np

from cenn.batch.run_template import RunTemplate
from cenn.errors import UsageError
from cenn.images.pixels import Pixels
from cenn.simulation.api import validate_template
from cenn.simulation.options import SimulationOptions
from cenn.simulation.sequences import FrameSequence
from cenn.simulation.stopping import Result
from cenn.templates.template import Chain


@dataclass(frozen=True)
class CarryState(RunTemplate):
    """A `SequentialOperation` that holds each frame as the input for `options.t_end`."""

    # The network of each channel of a stack. A copy starts with none.
    _sequences: dict[int, FrameSequence] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if isinstance(self.template, Chain):
            raise UsageError(
                "--carry-state requires a single template, but got a chain or --repeat."
            )
        if not self.options.t_end:
            raise UsageError("--carry-state requires a positive --t-end, the time of one frame.")
        if self.animate or self.plot_path:
            raise UsageError("--carry-state cannot be combined with --animate or --plot.")
        super().__post_init__()
        if self.template.delay and self.options.device == "cuda":
            raise UsageError("--carry-state with a delay does not run on the GPU. Omit --device.")

    @property
    def settings(self) -> Mapping[str, object]:
        return {**super().settings, "--carry-state": True}

    def start_sequence(self) -> CarryState:
        return replace(self)

    def _simulate(self, u: Pixels, options: SimulationOptions, channel: int) -> Result:
        if not isinstance(u, np.ndarray):
            raise UsageError(
                "--carry-state requires frames that fit in memory, but got a chunked image of "
                f"{u.shape[1]}×{u.shape[0]} pixels. Crop it first."
            )
        if channel not in self._sequences:
            self._sequences[channel] = FrameSequence(validate_template(self.template), options)
        return self._sequences[channel].advance(u)
