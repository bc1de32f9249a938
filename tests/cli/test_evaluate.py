import json

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

GROUND_TRUTH = np.zeros((40, 60), np.uint8)
GROUND_TRUTH[10, 10:50] = 1
# The map has the full ground-truth line, and a false-positive line of half its length.
EDGE_MAP = GROUND_TRUTH * np.uint8(153)
EDGE_MAP[30, 10:30] = 153


def save_image(path, pixels):
    Image.fromarray(pixels).save(path)


def save_annotators(path, masks):
    cells = np.empty((1, len(masks)), object)
    cells[0] = [{"Segmentation": mask + 1, "Boundaries": mask} for mask in masks]
    savemat(path, {"groundTruth": cells})


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("maps", "truth"):
        (tmp_path / name).mkdir()


@pytest.fixture
def single_pair():
    save_image("maps/a.png", EDGE_MAP)
    save_image("truth/a.png", GROUND_TRUTH)


def test_all_file_formats_give_equal_scores(cli):
    save_image("maps/a.png", EDGE_MAP)
    save_image("maps/b.TIF", EDGE_MAP.astype(np.uint16) * 257)
    np.save("maps/c.npy", EDGE_MAP / 255)
    savemat("maps/d.mat", {"result": EDGE_MAP / 255})
    savemat("maps/e.mat", {"ucm2": np.pad(np.kron(EDGE_MAP / 255, [[0, 0], [0, 1]]), (1, 0))})
    save_image("maps/f.png", EDGE_MAP // 153)
    save_image("truth/a.png", GROUND_TRUTH)
    save_image("truth/b.jpg", GROUND_TRUTH * 255)
    save_image("truth/c.png", np.dstack([GROUND_TRUTH * 255] * 3))
    save_annotators("truth/d.mat", [GROUND_TRUTH, GROUND_TRUTH])
    savemat("truth/e.mat", {"edges": GROUND_TRUTH > 0})
    np.save("truth/f.npy", [GROUND_TRUTH, GROUND_TRUTH])
    report = json.loads(cli("evaluate", "maps", "truth", "--json", "--thresholds", 9).out)
    assert [image["f"] for image in report["images"]] == pytest.approx([0.8] * 6)
    assert (report["ods"], report["ois"]) == pytest.approx((0.8, 0.8))
    assert report["settings"]["thresholds"] == len(report["curve"]["recall"]) == 9


def test_multiple_directories_are_compared_and_plotted(cli, single_pair, tmp_path):
    (tmp_path / "$^$").mkdir()
    save_image("$^$/a.png", GROUND_TRUTH * 255)
    result = cli("evaluate", "maps", "$^$", "truth", "--per-image", "--plot", "curves.svg")
    assert result.status == 0
    rows = [line.split() for line in result.out.splitlines()]
    assert ["0.0100", "1.0000", "0.6667", "0.8000", "a"] in rows
    assert ["1.0000", "1.0000", "0.0000", "0.0100", "$^$"] in rows
    assert "99 thresholds, tolerance 0.0075" in result.out
    assert "0.800  maps" in (tmp_path / "curves.svg").read_text()


def test_existing_plot_requires_overwrite(cli, single_pair, tmp_path):
    (tmp_path / "curves.svg").write_text("earlier")
    result = cli("evaluate", "maps", "truth", "--plot", "curves.svg")
    assert result.status == 2 and "--overwrite" in result.err
    assert (tmp_path / "curves.svg").read_text() == "earlier"


def test_published_curves_are_plotted(cli, single_pair, tmp_path):
    (tmp_path / "papers/Second").mkdir(parents=True)
    (tmp_path / "papers/First_bdry_thr.txt").write_text("  0.25 0.9 0.5 0.64\n 0.75 0.5 0.9 0.64\n")
    csv_text = "0.5,0.2,0.2,0.2\r\n0.9,0,NaN,NaN\r\n\r\n"
    (tmp_path / "papers/Second/eval_bdry_thr.txt").write_text(csv_text, "utf-8-sig")
    command = ("evaluate", "maps", "truth", "--plot", "curves.svg", "--published")
    (tmp_path / "eval_bdry_img.txt").write_text("1 0.5 0.9 0.5 0.64\n")
    assert "is not a curve" in cli(*command, "eval_bdry_img.txt").err
    assert cli(*command, "papers").status == 0
    svg = (tmp_path / "curves.svg").read_text()
    assert "0.700  First" in svg and "0.200  Second" in svg


def test_wide_ground_truth_is_thinned_and_scored_by_dice(cli, tmp_path):
    wide_mask, view = np.zeros((40, 60), np.uint8), np.full((40, 60), 255, np.uint8)
    wide_mask[9:12], view[35:] = 255, 0
    prediction = np.zeros_like(wide_mask)
    prediction[9:11] = prediction[38] = 255
    (tmp_path / "views").mkdir()
    save_image("maps/07_test.png", prediction)
    save_image("truth/07_manual1.gif", wide_mask)
    save_image("views/07_test_mask.gif", view)
    command = ("evaluate", "maps", "truth", "--field-of-view", "views")
    report = json.loads(cli(*command, "--json").out)
    metrics = [report[key] for key in ("dice", "iou", "centre_line_dice")]
    assert metrics == pytest.approx([0.8, 2 / 3, 1])
    assert "thinned from 180 pixels to 58" in cli(*command).out
    assert "as it was drawn" in cli(*command, "--no-thin-truth").out


def test_faint_map_is_read_as_strengths(cli):
    save_image("maps/a.png", GROUND_TRUTH * 30 + np.roll(GROUND_TRUTH, 9, axis=0) * 6)
    save_image("truth/a.png", GROUND_TRUTH)
    assert json.loads(cli("evaluate", "maps", "truth", "--json").out)["ods"] == 1


def test_ignored_class_is_left_out_of_scores(cli):
    ground_truth = GROUND_TRUTH.copy()
    ground_truth[20:] = 255
    save_image("maps/a.png", EDGE_MAP)
    save_image("truth/a.png", ground_truth)
    command = ("evaluate", "maps", "truth", "--json", "--dice")
    assert json.loads(cli(*command, "--marks", 1).out)["ods"] == pytest.approx(0.8)
    report = json.loads(cli(*command, "--ignore-class", 255).out)
    assert (report["ods"], report["dice"]) == (1, 1)


def test_missing_path_exits_with_usage_status(cli, single_pair):
    assert (
        cli("evaluate", "absent", "truth").status == cli("evaluate", "maps", "absent").status == 2
    )


def test_ground_truth_without_map_requires_partial(cli, single_pair):
    save_image("truth/b.png", GROUND_TRUTH)
    result = cli("evaluate", "maps", "truth")
    assert result.status == 1 and "b.png" in result.err and "--partial" in result.err
    assert cli("evaluate", "maps", "truth", "--partial").status == 0


@pytest.mark.parametrize("name", ["b.png", "b.npy", "b.mat"])
def test_corrupt_map_error_names_file(cli, single_pair, tmp_path, name):
    save_image("truth/b.png", GROUND_TRUTH)
    (tmp_path / "maps" / name).write_bytes(b"not what its name says")
    result = cli("evaluate", "maps", "truth")
    assert (result.status, result.out, result.err.count(name)) == (1, "", 1)


@pytest.mark.parametrize(
    "option",
    [
        ("--thresholds", 0),
        ("--tolerance", 2),
        ("--plot", "x.doc"),
        ("--plot", "maps/a.png"),
        ("--marks", "red"),
        ("--published", "x_thr.txt"),
    ],
)
def test_invalid_option_exits_with_usage_status(cli, single_pair, option):
    assert cli("evaluate", "maps", "truth", *option).status == 2
