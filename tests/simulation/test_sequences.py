import numpy as np
import pytest
from scipy import ndimage

import cenn
from cenn.simulation.options import SimulationOptions
from cenn.simulation.sequences import FrameSequence


def run_frames(template, frames, frame_time, **options):
    sequence = FrameSequence(template, SimulationOptions(t_end=frame_time, **options))
    return np.array([sequence.advance(frame).state for frame in frames])


@pytest.mark.parametrize("delay_frames", [0, 1, 3])
def test_linear_cell_follows_its_exact_recurrence(delay_frames, rng):
    frames, frame_time = rng.uniform(-1, 1, (12, 3, 4)), 0.7
    template = cenn.Template(0, 1, 0, B_delayed=-0.5, delay=delay_frames * frame_time)
    state, expected = 0, []
    for index, frame in enumerate(frames):
        target_state = frame - 0.5 * frames[max(index - delay_frames, 0)]
        state = target_state + (state - target_state) * np.exp(-frame_time)
        expected.append(state)
    states = run_frames(template, frames, frame_time, dt=0.06)
    np.testing.assert_allclose(states, expected, atol=1e-6)


def test_motion_thresholds_the_smoothed_frame_difference(rng):
    frames = rng.uniform(-1, 1, (5, 9, 8))
    kernel = np.outer([1, 2, 1], [1, 2, 1])[None] / 2
    darkening = ndimage.correlate(
        np.diff(frames, axis=0, prepend=frames[:1]), kernel, mode="nearest"
    )
    states = run_frames(cenn.load_template("motion"), frames, 1)
    np.testing.assert_allclose(states, darkening - 2, atol=1e-12)
