import errno
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import cenn
from cenn.batch import formats
from cenn.batch.journal import JOURNAL_NAME
from cenn.images import writing

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "datasets" / "samples"


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    image = cenn.read_image(SAMPLE_DIRECTORY / "astronaut.jpg")[::4, ::3]
    Image.fromarray(image).save("in/a.png")
    return image


@pytest.fixture
def run_edges(cli):
    return lambda *options: cli("edges", "in", "-o", "out", "--model", "classic", *options)


def detect_classic(image, **options):
    return np.rint(255 * cenn.detect_edges(image, "classic", **options))


def list_files(directory):
    return sorted(path.name for path in Path(directory).iterdir() if path.name != JOURNAL_NAME)


def test_script_detects_edges_in_samples(tmp_path, monkeypatch, capsys):
    script = SAMPLE_DIRECTORY.parents[1] / "scripts" / "detect_edges.py"
    monkeypatch.setattr(
        sys, "argv", ["detect_edges.py", str(SAMPLE_DIRECTORY), "-o", str(tmp_path)]
    )
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "4 images done" in capsys.readouterr().err
    for sample in SAMPLE_DIRECTORY.iterdir():
        expected = np.rint(255 * cenn.detect_edges(cenn.read_image(sample)))
        assert np.array_equal(Image.open(tmp_path / f"{sample.stem}.png"), expected)
        assert 0.002 < (expected > 60).mean() < 0.3


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        (["--soft"], {"thin": False}),
        (["--binary"], {"binary": True}),
        (["--threshold", "0.9", "--workers", "1"], {"threshold": 0.9}),
    ],
)
def test_cli_options_match_python_api(image, run_edges, options, arguments):
    assert run_edges(*options).status == 0
    assert np.array_equal(Image.open("out/a.png"), detect_classic(image, **arguments))


def test_output_formats_contain_same_map(image, run_edges):
    for name in ("TIFF", "npy"):
        assert run_edges("--format", name).status == 0
    assert np.array_equal(Image.open("out/a.tiff"), detect_classic(image))
    assert np.array_equal(np.load("out/a.npy"), cenn.detect_edges(image, "classic"))


def test_corrupt_inputs_are_reported_and_others_processed(image, run_edges):
    contents = Path("in/a.png").read_bytes()
    Path("in/0-cut.png").write_bytes(contents[: len(contents) // 2])
    Path("in/empty.jpg").touch()
    Path("in/gone.jpg").symlink_to("nowhere")
    Path("in/notes.txt").touch()
    Path("in/loop.png").symlink_to("loop.png")
    Path("in/loop").symlink_to("loop")
    Path("in/1.CR2").touch()
    Path("in/2.cr2").touch()
    result = run_edges()
    assert result.status == 1
    assert list_files("out") == ["a.png"]
    for name in ("0-cut.png", "empty.jpg", "gone.jpg", "loop.png", "loop"):
        assert f"error: {Path('in', name)}: " in result.err
    assert result.err.endswith("5 failed; skipped 2 .cr2, 1 .txt.\n")


def test_symlink_loop_argument_does_not_affect_other_inputs(image, cli):
    Path("loop.png").symlink_to("loop.png")
    result = cli("edges", "loop.png", "in/a.png", "-o", "out", "--model", "classic")
    assert (result.status, list_files("out")) == (1, ["a.png"])


def test_single_input_is_written_to_output_file(image, cli):
    command = "edges", "in/a.png", "--model", "classic", "-o"
    assert cli(*command, "out/b.PNG").status == cli(*command, "out/b.npy").status == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["b.PNG", "b.npy"]
    assert np.array_equal(Image.open("out/b.PNG"), detect_classic(image))
    assert np.array_equal(np.load("out/b.npy"), cenn.detect_edges(image, "classic"))
    assert "--overwrite" in cli(*command, "out/b.PNG", "--resume").err


def test_intensity_range_is_estimated_or_explicit_and_reported(image, run_edges):
    grey = image[..., 1] // 2 * 2
    Path("in/a.png").unlink()
    tifffile.imwrite("in/a.tif", grey.astype(np.uint16) * 16)
    assert f"1 read as 0 to {16 * int(grey.max())} (stretched" in run_edges("--soft").err
    assert np.abs(Image.open("out/a.png") - detect_classic(grey, thin=False)).mean() < 0.5
    assert "1 read as 0 to 8160" in run_edges("--soft", "--overwrite", "--range", 0, 8160).err
    assert np.abs(Image.open("out/a.png") - detect_classic(grey // 2, thin=False)).max() <= 1


def test_resume_keeps_and_overwrite_replaces_output(image, run_edges):
    Path("out").mkdir()
    Path("out/a.png").write_text("mine")
    Image.fromarray(image).save("in/b.bmp", dpi=(0, 0))
    assert run_edges().status == 2
    assert list_files("out") == ["a.png"]
    resumed = run_edges("--resume").err
    assert "1 already done" in resumed
    assert "Could not check the provenance of 1 of the outputs" in resumed
    assert Path("out/a.png").read_text() == "mine"
    assert run_edges("--overwrite").status == 0
    assert Path("out/a.png").read_bytes() == Path("out/b.png").read_bytes()


def test_resume_reports_changed_model_or_option(image, run_edges, cli):
    cenn.load_template("edge_grey").save("mine.json")
    command = "edges", "in", "-o", "out", "--model", "mine.json", "--resume"
    assert cli(*command).status == 0
    assert "check" not in cli(*command).err
    assert "--soft (not given before, given now)" in cli(*command, "--soft").err
    assert "--range" in cli(*command, "--range", 0, 100).err
    cenn.load_template("edge_grey").replace(z=-0.1).save("mine.json")
    result = cli(*command)
    assert result.status == 2
    assert "differs in the model" in result.err


def test_resume_identifies_template_by_weights(image, cli):
    options = "in", "-o", "out", "--resume"
    assert cli("run", "edge_grey,hole_fill", *options).status == 0
    assert "1 already done" in cli("run", "edge_grey,hole_fill", *options).err
    assert "differs in the template" in cli("run", "hole_fill,edge_grey", *options).err
    assert (
        "differs in --bias" in cli("run", "edge_grey,hole_fill", *options, "--bias", "in/a.png").err
    )


def test_full_disk_preserves_existing_output(image, run_edges, monkeypatch):
    def raise_disk_full(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run_edges()
    original_bytes = Path("out/a.png").read_bytes()
    monkeypatch.setattr(writing, "write_png", raise_disk_full)
    result = run_edges("--overwrite")
    assert result.status == 1
    assert "No space left" in result.err
    assert list_files("out") == ["a.png"]
    assert Path("out/a.png").read_bytes() == original_bytes


def test_unwritable_output_is_reported_once(image, cli):
    result = cli("edges", "in", "-o", "in/a.png/out")
    assert result.status == 1
    assert result.err.count("\n") == result.err.count("Cannot write to") == 1


def test_resume_removes_own_temporary_files(image, run_edges):
    pending_writes = [
        cenn.files.atomic.atomic_path(f"out/{name}.png") for name in ("a", "not-ours")
    ]
    own_temporary, foreign_temporary = (write.__enter__() for write in pending_writes)
    own_temporary.touch()
    foreign_temporary.touch()
    assert run_edges("--resume").status == 0
    assert list_files("out") == [foreign_temporary.name, "a.png"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "canny"], "model must be a file path or one of classic"),
        (
            ["--threshold", "50"],
            "threshold must be a finite number above 0 and at most 1, but got 50",
        ),
        (["--range", "9", "1"], "two finite numbers with LOW < HIGH"),
        (["--resume", "--overwrite"], "not both"),
    ],
)
def test_usage_error_writes_no_output(image, run_edges, options, message):
    result = run_edges(*options)
    assert result.status == 2
    assert message in result.err
    assert not Path("out").exists()


@pytest.mark.parametrize("options", [["--scheduler", "inproc://unused"], ["--format", "zarr"]])
def test_missing_extra_error_includes_install_command(image, run_edges, monkeypatch, options):
    monkeypatch.setitem(sys.modules, "distributed", None)
    result = run_edges(*options)
    assert result.status == 1
    assert "pip install 'cenn[dask]'" in result.err


def test_images_above_pixel_limit_are_processed_in_chunks(image, run_edges, monkeypatch):
    zarr = pytest.importorskip("zarr")
    monkeypatch.setattr(formats, "LARGE_PIXELS", 30_000)
    monkeypatch.setattr(formats, "MAX_PIXELS", 50_000)
    monkeypatch.setattr("cenn.images.stores.BLOCK_SIZE", 256)
    monkeypatch.setattr("cenn.images.stores.ZARR_CHUNK_SIZE", 256)
    large = np.tile(image, (3, 2, 1))
    tifffile.imwrite("in/tiled.tif", large, tile=(64, 64))
    tifffile.imwrite("in/strips.tif", large)
    zarr.create_array("in/large.zarr", data=large, chunks=(100, 100, 3))
    zarr.create_array("in/small.zarr", data=image)

    assert "strips.tif: The image has more than" in run_edges().err
    assert list_files("out") == ["a.png", "large.zarr", "small.png", "tiled.tiff"]
    assert np.array_equal(Image.open("out/tiled.tiff"), detect_classic(large))
    assert np.array_equal(zarr.open_array("out/large.zarr")[:], detect_classic(large))
    assert np.array_equal(Image.open("out/small.png"), detect_classic(image))
    assert "tiled.tif: An image of more" in run_edges("--format", "png", "--resume").err
