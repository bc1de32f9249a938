"""Results keep the scale, position and page structure of their inputs."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from PIL import Image

from cenn import LayeredTemplate
from cenn.batch import Outcome, make_plan, run_plan
from tests.batch.operations import Invert

GEOTIFF_TAGS = {
    33550: ("d", (10.0, 10.0, 0.0)),
    33922: ("d", (0.0, 0.0, 0.0, 500_000.0, 4_600_000.0, 0.0)),
    34735: ("H", (1, 1, 0, 1, 3072, 0, 1, 32633)),
}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def box():
    return np.pad(np.full((20, 30), 200, np.uint8), 15)


@pytest.mark.parametrize("command", ["edges --model classic", "run copy"])
def test_tiff_result_keeps_georeferencing(cli, box, command):
    tags = [(code, dtype, len(value), value) for code, (dtype, value) in GEOTIFF_TAGS.items()]
    tifffile.imwrite("a.tif", box, extratags=tags)
    assert cli(*command.split(), "a.tif", "-o", "b.tif").status == 0
    with tifffile.TiffFile("b.tif") as result:
        for code, (_, value) in GEOTIFF_TAGS.items():
            assert result.pages[0].tags[code].value == value


@pytest.mark.parametrize("output", ["b.png", "b.tif"])
@pytest.mark.parametrize("stride", [1, 2])
def test_result_keeps_physical_size(cli, box, output, stride):
    Image.fromarray(box).save("a.png", dpi=(254, 508))
    B = np.ones((stride, stride, 1, 1))
    LayeredTemplate(np.zeros((1, 1, 1, 1)), B, [0], stride=stride).save("template.json")
    assert cli("run", "template.json", "a.png", "-o", output).status == 0
    with Image.open(output) as result:
        millimetres = 25.4 * np.divide(result.size, np.array(result.info["dpi"], float))
    assert millimetres == pytest.approx([6, 2.5])


@pytest.mark.parametrize(
    ("options", "size"), [({}, ["60", "50"]), ({"dpi": (254, 508)}, ["6mm", "2.5mm"])]
)
def test_svg_has_physical_size_if_input_states_one(cli, box, options, size):
    Image.fromarray(box).save("a.png", **options)
    assert cli("edges", "a.png", "-o", "a.svg", "--model", "classic").status == 0
    root = ElementTree.parse("a.svg").getroot()
    assert [root.get("width"), root.get("height"), root.get("viewBox")] == [*size, "0 0 60 50"]


def test_stack_is_written_as_one_tiff(cli, rng):
    stack = rng.integers(0, 256, (5, 8, 9), np.uint8)
    tifffile.imwrite("a.tif", stack, photometric="minisblack")
    assert cli("run", "copy", "a.tif", "-o", "b.tif").status == 0
    assert np.abs(tifffile.imread("b.tif") - stack.astype(int)).max() <= 1


def test_channels_selects_bands_and_is_recorded(cli, rng):
    bands = rng.integers(0, 256, (8, 9, 5), np.uint8)
    tifffile.imwrite("a.tif", bands, photometric="minisblack", planarconfig="contig")
    command = "run", "copy", "a.tif", "-o", "out", "--resume", "--channels"
    assert cli(*command, "4").status == 0
    assert np.abs(np.asarray(Image.open("out/a.png"), int) - bands[..., 4]).max() <= 1
    assert "--channels (4 before, 3 now)" in cli(*command, "3").err
    assert "--channels must be comma-separated integers" in cli(*command, "red").err


def test_summary_suggests_channels_if_alpha_hides_raster(cli, rng):
    bands = rng.integers(0, 256, (8, 9, 4), np.uint8)
    tifffile.imwrite("a.tif", bands, photometric="rgb", extrasamples=["unassalpha"])
    assert "--channels" in cli("run", "copy", "a.tif", "-o", "a.png").err
    assert "alpha" not in cli("run", "copy", "a.tif", "-o", "b.png", "--channels", "0,1,2").err


@pytest.mark.parametrize(("dtype", "channel_shape"), [(np.uint16, (3,)), (np.int32, ())])
def test_result_may_have_any_dtype_and_channel_count(box, dtype, channel_shape):
    expected = np.full((*box.shape, *channel_shape), 60_000, dtype)

    class Constant(Invert):
        def __call__(self, page, output_type):
            return Outcome(expected)

    Image.fromarray(box).save("a.png")
    (report,) = run_plan(make_plan(Constant(), [Path("a.png")], "b.tif"))
    assert report.error is None
    np.testing.assert_array_equal(tifffile.imread("b.tif"), expected, strict=True)
