from pathlib import Path

import numpy as np
import pytest
import tifffile

import cenn
from tests.batch.test_video import decode_video, encode_video


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_motion_marks_only_the_frame_in_which_a_box_appears(cli):
    frames = np.full((4, 32, 48), 255, np.uint8)
    frames[2:, 8:24, 16:32] = 0  # The last two frames are equal, but their results differ.
    encode_video("clip.mkv", frames, codec="ffv1", format="gray")
    assert (
        cli("run", "motion", "clip.mkv", "-o", "out.mp4", "--carry-state", "--t-end", 1).status == 0
    )
    outputs, _ = decode_video("out.mp4")
    assert (outputs[:, 16, 24] < 128).tolist() == [False, False, True, False]
    assert outputs[:, :4].min() > 200


def test_state_carries_across_the_pages_of_each_file_alone(cli):
    cenn.Template(0, 1, 0).save("leaky.json")
    for name in "a.tif", "b.tif":
        tifffile.imwrite(name, np.zeros((2, 8, 8), np.uint8), photometric="minisblack")
    options = "-o", "out", "--format", "npy", "--carry-state", "--t-end", 0.5
    assert cli("run", "leaky.json", "a.tif", "b.tif", *options).status == 0
    outputs = [np.load(path)[0, 0] for path in sorted(Path("out").glob("*.npy"))]
    np.testing.assert_allclose(outputs, 1 - np.exp([-0.5, -1, -0.5, -1]), atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["motion"], "--t-end"),
        (["edge,not", "--t-end", 1], "chain"),
        (["edge", "--t-end", 1, "--animate"], "--animate"),
    ],
)
def test_invalid_combination_is_a_usage_error(cli, arguments, message):
    result = cli("run", *arguments, "clip.mp4", "-o", "out", "--carry-state")
    assert result.status == 2 and message in result.err
