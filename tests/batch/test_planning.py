import unicodedata
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cenn.batch import Outcome, make_plan, run_plan
from cenn.batch.output_names import make_output_stems
from cenn.batch.sources import Source, count_common_parts, strip_leading_parts
from cenn.errors import UsageError
from tests.batch.operations import Invert


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_images(*paths, page_count=1):
    for name in paths:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        first_page, *other_pages = (Image.new("L", (4, 3), 20 * page) for page in range(page_count))
        first_page.save(name, save_all=bool(other_pages), append_images=other_pages)


def plan_output_names(*inputs, output="out", **options):
    plan = make_plan(Invert(), [Path(name) for name in inputs], output, **options)
    return {
        Path(job.label).as_posix(): " ".join(
            path.relative_to(plan.output_directory).as_posix() for path in job.outputs
        )
        for job in plan.jobs
    }


def test_output_tree_mirrors_input_tree():
    create_images("in/a.v2.JPG", "in/sub/ảnh.png", "in/._a.jpg", "in/out/old.png")
    Path("in/Thumbs.db").touch()
    assert plan_output_names("in", output="in/out") == {
        "in/a.v2.JPG": "a.v2.png",
        "in/sub/ảnh.png": "sub/ảnh.png",
    }


def test_multiple_directories_keep_names_and_duplicates_are_removed():
    create_images("set/train/a.png", "set/val/a.png", "b.png")
    assert plan_output_names("set/train", "set/val", "set/../b.png", "b.png", "set/val/") == {
        "b.png": "b.png",
        "set/train/a.png": "train/a.png",
        "set/val/a.png": "val/a.png",
    }


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["C:/set/a", "C:/set/b"], ["a", "b"]),
        (["C:/photos", "D:/photos", "//nas/share/x"], ["C/photos", "D/photos", "nas-share/x"]),
    ],
)
def test_directories_on_different_drives_are_prefixed_with_drive(directories, expected):
    paths = list(map(PureWindowsPath, directories))
    assert [
        strip_leading_parts(path, count_common_parts(paths)).as_posix() for path in paths
    ] == expected


def test_output_with_suffix_is_file_unless_directory_exists():
    create_images("in/a.jpg")
    Path("maps.png").mkdir()
    assert plan_output_names("in", output="new/b.TIF") == {"in/a.jpg": "b.TIF"}
    assert (
        plan_output_names("in", output="maps.png")
        == plan_output_names("in", output="v1.2")
        == plan_output_names("in", output="maps.old/")
        == {"in/a.jpg": "a.png"}
    )


def test_file_manager_metadata_is_skipped():
    create_images("a.png")
    Path("Thumbs.db").touch()
    plan = make_plan(Invert(), sorted(Path().iterdir()), Path("out"))
    assert [job.label for job in plan.jobs] == ["a.png"]
    assert not plan.rejected


@pytest.mark.parametrize("inputs", [["in"], ["in/a.jpg", "in/#recycle", "in/@eaDir"]])
def test_system_directories_are_skipped_and_counted(inputs):
    create_images("in/a.jpg", "in/@eaDir/a.jpg/THUMB_M.jpg", "in/#recycle/b.jpg")
    plan = make_plan(Invert(), list(map(Path, inputs)), "out")
    assert [job.source.name for job in plan.jobs] == ["a.jpg"]
    assert plan.skipped_summary == "2 system directories (#recycle, @eaDir)"
    assert list(plan_output_names("in/#recycle")) == ["in/#recycle/b.jpg"]


def test_colliding_names_are_qualified():
    create_images("x/a.jpg", "x/a.png", "x/b.jpg", "y/b.jpg", "x/c-page2.png")
    create_images("x/c.tif", page_count=2)
    assert plan_output_names("x", "y/b.jpg") == {
        "x/a.jpg": "a.jpg.png",
        "x/a.png": "a.png.png",
        "x/b.jpg": "x/b.jpg.png",
        "y/b.jpg": "y/b.jpg.png",
        "x/c-page2.png": "c-page2.png.png",
        "x/c.tif": "c.tif-page1.png c.tif-page2.png",
    }


name_parts = st.lists(
    st.sampled_from(["a", "A", ".png", ".jpg", "-page1", "~1", "é", "e\u0301"]), max_size=3
)


@given(st.lists(st.tuples(name_parts, st.integers(1, 2)), max_size=30))
def test_output_stems_are_unique(files):
    page_counts = {Path("a" + "".join(parts) + ".png"): count for parts, count in files}
    stems = make_output_stems(
        [Source("", path, path, path) for path in page_counts], list(page_counts.values())
    )
    distinct = {
        unicodedata.normalize("NFD", stem.lower()) for page_stems in stems for stem in page_stems
    }
    assert len(distinct) == sum(page_counts.values())


def test_existing_outputs_require_resume_or_overwrite():
    create_images("in/a.png", "in/b.png", "out/a.png")
    with pytest.raises(UsageError, match=r"a\.png exists.*--overwrite.*--resume"):
        plan_output_names("in")
    assert list(plan_output_names("in", resume=True)) == ["in/b.png"]
    assert list(plan_output_names("in", overwrite=True)) == ["in/a.png", "in/b.png"]
    assert list(plan_output_names("in", resume=True, side_suffixes=[".gif"])) == [
        "in/a.png",
        "in/b.png",
    ]


@pytest.mark.parametrize(
    ("inputs", "output", "options"),
    [
        (["in"], "in", {}),
        (["in", "other"], "in", {}),
        (["in/a.png"], "in", {}),
        (["in/a.png"], "link", {}),
        (["in/a.png"], "missing/../in", {}),
        (["other/a.jpg"], "in", {"protected_paths": [Path("link/a.png")]}),
        (["in/b.gif"], "in", {"side_suffixes": [".gif"]}),
        (["in/a.png"], "link/a.png", {}),
    ],
)
def test_inputs_are_never_overwritten(inputs, output, options):
    create_images("in/a.png", "in/b.gif", "other/a.jpg")
    Path("link").symlink_to("in")
    with pytest.raises(UsageError, match="input"):
        plan_output_names(*inputs, output=output, overwrite=True, **options)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["nowhere"], {}, "does not exist"),
        (["empty"], {}, "no images"),
        (["raw"], {}, "no images in raw, only 1 .cr2"),
        (["a.png"], {"output": "raw/a.CR2"}, "must be a directory"),
        (["a.png"], {"output": "b.jpg"}, "unsupported suffix .jpg"),
        (["a.png"], {"output": "d.pdf"}, "unsupported suffix .pdf"),
        (["a.png"], {"output": "new/x.DXF"}, "unsupported suffix .dxf"),
        (["a.png"], {"output": "b.svg"}, "format svg is not supported"),
        (
            ["a.png"],
            {"output": "b.png", "format": "tiff"},
            "--format tiff conflicts with --output b.png",
        ),
        (["a.png", "two.tif"], {"output": "b.png"}, "there are 2 inputs"),
        (["two.tif"], {"output": "b.png"}, "has 2 pages"),
    ],
)
def test_invalid_arguments_raise_usage_error(inputs, options, message):
    create_images("a.png")
    create_images("two.tif", page_count=2)
    Path("empty").mkdir()
    Path("raw").mkdir()
    Path("raw/a.CR2").touch()
    with pytest.raises(UsageError, match=message):
        plan_output_names(*inputs, **options)


class Animate(Invert):
    def __call__(self, page, output_type):
        image = page.pixels
        warning = None if image.any() else "Too dark."
        return Outcome(255 - image, warning, ("seen",), {".gif": [image] * 2})


def test_multipage_job_reports_warnings_and_writes_animations():
    create_images("a.tif", page_count=2)
    (report,) = run_plan(make_plan(Animate(), [Path("a.tif")], Path("out"), side_suffixes=[".gif"]))
    assert (report.warnings, report.notes) == (("Page 1: Too dark.",), ("seen",))
    assert sorted(path.name for path in Path("out").glob("a*")) == [
        f"a-page{page}.{suffix}" for page in (1, 2) for suffix in ("gif", "png")
    ]
    assert np.asarray(Image.open("out/a-page2.png")).max() == 235


def test_image_too_large_for_memory_requires_a_chunked_format(tmp_path):
    zarr = pytest.importorskip("zarr")
    source = tmp_path / "large.zarr"
    zarr.create_array(source, shape=(20_000, 20_000), chunks=(500, 500), dtype="u1")[0, 0] = 1
    (job,) = make_plan(Invert(), [source], tmp_path / "out").jobs
    assert job.is_chunked and job.outputs[0].name == "large.zarr"
    (report,) = make_plan(Invert(), [source], tmp_path / "out", format="png").rejected
    assert "requires --format tiff or --format zarr" in report.error
