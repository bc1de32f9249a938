import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cenn.batch import make_plan, run_plan
from cenn.batch.journal import JOURNAL_NAME, Journal
from cenn.errors import UsageError
from tests.batch.operations import Invert


@pytest.fixture(autouse=True)
def input_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate("abc"):
        save_image(f"in/{name}.bmp", index)


def save_image(name, intensity):
    Path(name).parent.mkdir(exist_ok=True)
    Image.new("L", (4, 3), intensity).save(name)


def run_batch(white=255, source="in", output="out", **options):
    plan = make_plan(Invert(white), [Path(source)], Path(output), **options)
    assert not any(report.error for report in run_plan(plan, workers=1))
    return "".join(job.source.stem for job in plan.jobs), plan.unverified_count


def interrupt_batch(output_count, *arguments, **options):
    """Interrupt a run after it writes `output_count` outputs, before it records the last one."""
    record_completion, calls = Journal.record_completion, iter(range(output_count - 1))
    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):

        def record_or_interrupt(*args, **kwargs):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            record_completion(*args, **kwargs)

        patch.setattr(Journal, "record_completion", record_or_interrupt)
        run_batch(*arguments, **options)


def read_intensities(directory="out"):
    return [np.asarray(Image.open(path))[0, 0] for path in sorted(Path(directory).glob("*.png"))]


def test_resume_rejects_changed_settings_without_writing():
    run_batch()
    Path("out/b.png").unlink()
    with pytest.raises(UsageError, match=r"--white \(255 before, 99 now\)"):
        run_batch(99, resume=True)
    assert read_intensities() == [255, 253]
    assert run_batch(resume=True) == ("b", 0)


def test_resume_recomputes_modified_input_with_same_size_and_mtime():
    run_batch()
    original_stat = Path("in/b.bmp").stat()
    save_image("in/b.bmp", 50)
    os.utime(
        "in/b.bmp",
        ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns + (os.name == "nt") * 100),
    )
    assert run_batch(resume=True) == ("b", 0)
    assert read_intensities() == [255, 205, 253]


def test_resume_accepts_copied_inputs_and_rejects_different_ones():
    run_batch()
    shutil.copytree("in", "copy", copy_function=shutil.copy)
    shutil.copytree("out", "moved", copy_function=shutil.copy)
    assert run_batch(source="copy", output="moved", resume=True) == ("", 0)
    save_image("copy/b.bmp", 50)
    with pytest.raises(UsageError, match=r"computed from an input other than copy.b\.bmp"):
        run_batch(source="copy", resume=True)


def test_interrupted_run_keeps_provenance_of_written_outputs():
    interrupt_batch(2)
    with Path("out", JOURNAL_NAME).open("a") as journal_file:
        journal_file.write('\n["b.png", "unfini')
    with pytest.raises(UsageError, match="--white"):
        run_batch(99, resume=True)
    assert run_batch(resume=True) == ("c", 0)


def test_unverified_outputs_are_kept_and_counted_on_each_resume():
    save_image("out/a.png", 7)
    assert run_batch(resume=True) == ("bc", 1)
    Path("out/b.png").write_text("retouched")
    Path("out/c.png").write_text("")  # A power failure can leave an empty file.
    assert run_batch(resume=True) == ("c", 2)


def test_single_output_file_is_added_to_existing_journal():
    run_batch()
    run_batch(99, "in/b.bmp", "out/b.png", overwrite=True)
    with pytest.raises(UsageError, match=r"b\.png differs in --white"):
        run_batch(resume=True)


def test_concurrent_runs_share_journal_and_reruns_do_not_grow_it():
    first, second = (
        run_plan(make_plan(Invert(), [Path(f"in/{name}.bmp")], Path("out"))) for name in "ab"
    )
    next(first), list(second), list(first)
    assert run_batch(resume=True) == ("c", 0)
    run_batch(overwrite=True)
    size = Path("out", JOURNAL_NAME).stat().st_size
    run_batch(overwrite=True)
    assert Path("out", JOURNAL_NAME).stat().st_size == size


@pytest.mark.parametrize("kept_size", [0, 40])
def test_resume_recomputes_zeroed_output(kept_size):
    run_batch()
    content = Path("out/b.png").read_bytes()
    Path("out/b.png").write_bytes(content[:kept_size].ljust(len(content), b"\0"))
    assert run_batch(resume=True) == ("b", 0)
    assert Path("out/b.png").read_bytes() == content


def test_resume_recomputes_store_with_zeroed_chunk():
    pytest.importorskip("zarr")
    run_batch(format="zarr")
    chunk_path = Path("out/b.zarr/c/0/0")
    chunk_path.write_bytes(bytes(chunk_path.stat().st_size))
    assert run_batch(format="zarr", resume=True) == ("b", 0)


def save_stack(page_count):
    page = Image.new("L", (4, 3))
    page.save("in/s.tif", save_all=True, append_images=[page] * (page_count - 1))


@pytest.mark.parametrize("option", ["resume", "overwrite"])
@pytest.mark.parametrize(
    ("old_count", "new_count", "expected"),
    [(3, 2, "s-page1 s-page2"), (2, 1, "s"), (1, 2, "s-page1 s-page2"), (10, 1, "s")],
)
def test_outputs_of_removed_pages_are_deleted(option, old_count, new_count, expected):
    save_stack(old_count)
    run_batch()
    save_stack(new_count)
    run_batch(**{option: True})
    assert sorted(path.stem for path in Path("out").glob("s*")) == expected.split()


def test_edited_pages_and_other_formats_and_settings_are_not_deleted():
    save_stack(3)
    run_batch(source="in/s.tif")
    run_batch(source="in/s.tif", format="tiff")
    Path("out/s-page3.png").write_text("retouched")
    save_stack(1)
    with pytest.raises(UsageError, match="--white"):
        run_batch(99, resume=True)
    run_batch(resume=True)
    assert sorted(path.name for path in Path("out").glob("s*.png")) == ["s-page3.png", "s.png"]
    assert len(list(Path("out").glob("s*.tiff"))) == 3


@pytest.mark.parametrize("value", [[], {"a": 1}, 1.5])
@pytest.mark.parametrize("field", ["version", "key", "origin", *range(7)])
def test_field_of_wrong_type_is_reported(cli, field, value):
    command = "run", "not", "in/a.bmp", "-o", "out", "--resume"
    cli(*command)
    journal_path = Path("out", JOURNAL_NAME)
    header, entry = map(json.loads, journal_path.read_text().strip().splitlines())
    (header if isinstance(field, str) else entry)[field] = value
    journal_path.write_text(f"{json.dumps(header)}\n{json.dumps(entry)}")
    result = cli(*command)
    assert result.status == 0
    assert "is damaged. Ignored 1 of its lines" in result.err and "Could not check" in result.err


run_steps = st.tuples(st.sampled_from([200, 255]), st.booleans(), st.integers(1, 4), st.booleans())


@settings(max_examples=40)
@given(st.lists(run_steps, max_size=5))
def test_resume_after_any_history_is_correct_or_rejected(history):
    shutil.rmtree("out", ignore_errors=True)
    intensities = [0, 1, 2]
    save_image("in/b.bmp", 1)
    for white, overwrite, output_count, modify_input in history:
        with suppress(UsageError):
            interrupt_batch(output_count, white, overwrite=overwrite, resume=not overwrite)
        if modify_input:
            intensities[1] += 10
            save_image("in/b.bmp", intensities[1])
            os.utime("in/b.bmp", (0, 1e9 + intensities[1]))  # Clock resolution is coarse.
    resumed_count = 0
    for white in 200, 255:
        with suppress(UsageError):
            assert run_batch(white, resume=True)[1] == 0
            assert read_intensities() == [white - intensity for intensity in intensities]
            resumed_count += 1
    assert resumed_count == 1
