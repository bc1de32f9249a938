"""`cenn segment`, and `cenn evaluate` on its labels."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.io
import tifffile

import cenn

COLOURS = np.array([[120, 130, 140], [200, 60, 50], [40, 60, 160]], np.uint8)
EXPECTED = np.zeros((80, 120), np.uint8)
EXPECTED[20:60, 15:50], EXPECTED[:50, 75:] = 1, 2


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cenn.write_image("in/a.png", COLOURS[EXPECTED])
    tifffile.imwrite("stack.tif", [COLOURS[EXPECTED], COLOURS[0 * EXPECTED]], photometric="rgb")


def list_outputs():
    return sorted(path.name for path in Path("out").glob("[!.]*"))


def evaluate_labels(cli, *arguments):
    result = cli("evaluate", *arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_labels_and_side_files_describe_the_same_regions(cli):
    assert cli("segment", "in", "-o", "out", "--preview", "--csv", "--svg").status == 0
    assert list_outputs() == ["a.csv", "a.preview.png", "a.svg", "a.tif"]
    labels = tifffile.imread("out/a.tif")
    np.testing.assert_array_equal(labels, cenn.segment_image(COLOURS[EXPECTED]))
    rows = list(csv.DictReader(Path("out/a.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == ["1", "2", "3"]
    for row in rows:
        label, area, *measurements = map(float, row.values())
        mask = labels == label
        expected = [*np.argwhere(mask).mean(axis=0), *COLOURS[EXPECTED][mask].mean(axis=0)]
        assert area == mask.sum() and measurements == pytest.approx(expected, abs=0.006)
    paths = [path.get("d") for path in ElementTree.parse("out/a.svg").findall(".//{*}path")]
    assert len(paths) == 4 and all(path.endswith("Z") for path in paths)  # One is a hole.
    is_drawn = (cenn.read_image("out/a.preview.png") != COLOURS[EXPECTED]).any(axis=2)
    np.testing.assert_array_equal(is_drawn[40, 1:], np.diff(labels[40]) != 0)


def test_resume_adds_side_files_and_refuses_another_cut(cli):
    assert cli("segment", "in", "stack.tif", "-o", "out").status == 0
    assert "2 already done" in cli("segment", "in", "stack.tif", "-o", "out", "--resume").err
    assert cli("segment", "stack.tif", "-o", "out", "--resume", "--preview").status == 0
    assert "stack-page2.preview.png" in list_outputs()
    result = cli("segment", "in", "-o", "out", "--resume", "--region-count", 2)
    assert result.status == 2 and "--region-count" in result.err
    tifffile.imwrite("stack.tif", COLOURS[EXPECTED])
    assert cli("segment", "stack.tif", "-o", "out", "--resume", "--preview").status == 0
    assert list_outputs() == ["a.tif", "stack.preview.png", "stack.tif"]


def test_existing_side_file_is_not_replaced(cli):
    Path("a.csv").write_text("mine")
    assert cli("segment", "in/a.png", "-o", "a.tif", "--csv").status == 2
    assert Path("a.csv").read_text() == "mine"


def test_stack_is_written_as_one_stack(cli):
    assert cli("segment", "stack.tif", "-o", "labels.tif").status == 0
    assert tifffile.imread("labels.tif").max(axis=(1, 2)).tolist() == [3, 1]


def test_labels_exceed_16_bits_and_keep_georeferencing(cli):
    # The strength of this template is the input's darkness, so each white pixel is a minimum.
    cenn.Template(0, 1, 0).save("copy.json")
    image = np.zeros((520, 520), np.uint8)
    image[::2, ::2] = 255
    scale_tag = (33550, "d", 3, (30.0, 30.0, 0.0), False)
    tifffile.imwrite("map.tif", image, extratags=[scale_tag])
    options = "--model", "copy.json", "--threshold", 0
    assert cli("segment", "map.tif", "-o", "out", *options).status == 0
    with tifffile.TiffFile("out/map.tif") as file:
        page = file.pages[0]
        assert page.tags[33550].value == (30, 30, 0) and not page.is_tiled
        assert np.unique(page.asarray()).size >= 260**2 > 65535


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in -o out --format png", "--preview"),
        ("in/a.png -o a.svg", "--svg"),
        ("in -o out --threshold 2", "threshold must be"),
        ("in -o out --threshold 0.2 --region-count 3", "both"),
        ("in -o out --model nothing", "no model"),
        ("stack.tif -o labels.tif --csv", "has 2 pages"),
    ],
)
def test_invalid_options_are_refused_before_any_output(cli, arguments, message):
    result = cli("segment", *arguments.split())
    assert result.status == 2 and message in result.err and not Path("out").exists()


def test_evaluate_scores_labels_against_each_bsds_annotator(cli):
    assert cli("segment", "in", "-o", "out", "--preview", "--csv").status == 0
    annotations = [EXPECTED + 1, np.minimum(EXPECTED, 1) + 1]
    structs = [{"Segmentation": plane, "Boundaries": 0 * plane} for plane in annotations]
    Path("truth").mkdir()
    scipy.io.savemat("truth/a.mat", {"groundTruth": np.array([structs], object)})
    expected = cenn.score_regions([tifffile.imread("out/a.tif")], [annotations])
    result = evaluate_labels(cli, "out", "truth")
    for key in "covering", "pri", "vi", "object_f":
        assert result[key] == result["images"][0][key] == getattr(expected, key)
    assert cenn.score_regions(["out/a.tif"], ["truth/a.mat"]).vi == expected.vi > 0
    assert f"{expected.pri:.4f}" in cli("evaluate", "out", "truth").out
    assert "require edge maps" in cli("evaluate", "out", "truth", "--nms").err


def test_evaluate_takes_objects_from_walls_or_from_a_binary_mask(cli):
    labels = np.tile(np.arange(30, dtype=np.uint8) // 10 + 1, (10, 1))
    cells = np.full(labels.shape, 255, np.uint8)
    cells[:, [9, 10, 19, 20]] = 0
    cenn.write_image("labels/a.png", labels)
    cenn.write_image("truth/a.png", cells)
    result = evaluate_labels(cli, "labels", "truth", "--labels", "--marks", "dark")
    assert (result["covering"], result["object_f"]) == (1, 1)
    result = evaluate_labels(cli, "labels", "truth", "--labels")
    assert result["covering"] < 0.9 and result["object_f"] == 1
