"""Tests against a real scheduler and workers on the loopback interface."""

import concurrent.futures
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import cenn
from cenn.batch import Outcome, formats, make_plan, run_plan
from tests.batch.operations import Invert

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
zarr = pytest.importorskip("zarr")

from cenn.batch import cluster  # noqa: E402


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """Yield the address of a scheduler with two workers.

    The scheduler has its own process too, so its connections to killed workers cannot be left
    for the garbage collector to warn about during a later test.
    """
    directory = tmp_path_factory.mktemp("cluster")
    scheduler_file = directory / "scheduler.json"
    shared_options = ["--host=127.0.0.1", "--no-dashboard", f"--scheduler-file={scheduler_file}"]
    shared_options += ["--dashboard-address=127.0.0.1:0"]
    worker_command = ["distributed.cli.dask_worker", "--nthreads=1", "--no-nanny"]
    commands = [["distributed.cli.dask_scheduler", "--port=0"], worker_command, worker_command]
    processes = [
        subprocess.Popen([sys.executable, "-m", *command, *shared_options], cwd=directory)
        for command in commands
    ]
    try:
        while not scheduler_file.exists():  # Client would wait forever for a failed scheduler.
            assert processes[0].poll() is None
            time.sleep(0.05)
        with distributed.Client(scheduler_file=str(scheduler_file)) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def input_directory(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    for index in range(40):
        image = Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8))
        image.save(f"in/{'sub/' * (index % 2)}{index}.png")


def make_operation(function):
    """Wrap `function` in a class that pickles by value, since workers cannot import this file."""
    members = {"output_types": ("pixels",), "settings": {}, "__call__": staticmethod(function)}
    return type("Operation", (), members)()


def read_files(directory):
    paths = Path(directory).rglob("*")
    return {path.relative_to(directory): path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.parametrize(
    ("command", "format"),
    [(("edges", "--model", "classic"), "tiff"), (("run", "edge_grey"), "zarr")],
)
def test_cluster_outputs_errors_and_resume_match_local_run(
    cli, scheduler, input_directory, monkeypatch, rng, command, format
):
    monkeypatch.setattr(formats, "LARGE_PIXELS", 10_000)
    large_image = rng.integers(0, 256, (40, 2300), np.uint8)
    tifffile.imwrite("in/large.tif", large_image, tile=(32, 256))
    zarr.create_array("in/store.zarr", data=large_image)
    Path("in/cut.png").write_bytes(Path("in/0.png").read_bytes()[:-900])

    arguments = (*command, "in", "--format", format)
    local = cli(*arguments, "-o", "local")
    remote = cli(*arguments, "-o", "remote", "--scheduler", scheduler)
    assert local.status == remote.status == 1
    assert local.err.splitlines()[:-1] == remote.err.splitlines()[:-1]
    assert "42 images done" in remote.err
    assert read_files("remote") == read_files("local")

    Path(f"remote/0.{format}").rename("moved")
    assert (
        "41 already done"
        in cli(*arguments, "-o", "remote", "--scheduler", scheduler, "--resume").err
    )
    assert read_files("remote") == read_files("local")


def test_pending_tasks_are_bounded_and_kernels_are_serial(scheduler, input_directory, monkeypatch):
    @make_operation
    def count_threads(page, output_type):
        from cenn.kernels.runtime.threads import get_worker_count

        return Outcome(page.pixels, warning=str(get_worker_count()))

    monkeypatch.setattr(cluster, "TASKS_PER_THREAD", 2)
    monkeypatch.setattr(cluster, "MAX_GROUP_SIZE", 1)
    reports = run_plan(make_plan(count_threads, [Path("in")], Path("out")), scheduler=scheduler)
    assert next(reports).warnings == ("1",)
    time.sleep(0.3)
    assert len(list(Path("out").rglob("*.png"))) <= 4
    assert len(list(reports)) == 39


def test_distributed_hole_fill_matches_scipy(scheduler):
    ring = np.ones((20, 1100), bool)
    ring[3:-3, 500:530] = False
    ring[4:-4, 501:529] = True
    with distributed.Client(scheduler) as client:
        u = cenn.to_cells(da.from_array(ring, 512))
        result = cenn.simulate(cenn.load_template("hole_fill"), u)
        assert client.who_has()
        assert result.settled
        assert np.array_equal(result.output.compute() > 0, ndimage.binary_fill_holes(~ring))


def test_worker_version_mismatch_is_reported(cli, scheduler, input_directory, monkeypatch):
    client_pid = os.getpid()
    monkeypatch.setattr(cluster, "version", lambda name: "2" if os.getpid() == client_pid else "1")
    result = cli("edges", "in", "-o", "out", "--model", "classic", "--scheduler", scheduler)
    assert result.status == 1
    assert "must have cenn 2, but reported '1'" in result.err


def test_worker_crash_during_write_loses_no_output(scheduler, input_directory):
    crash_marker, client_pid = Path("crashed").absolute(), os.getpid()

    @make_operation
    def crash_once_while_writing(page, output_type):
        from cenn.images import writing

        def write_partial_file_and_crash(path, *_):
            path.write_bytes(b"half")
            os.kill(os.getpid(), 9)

        if os.getpid() != client_pid and len(list(crash_marker.parent.glob("out/*.png"))) > 5:
            try:
                crash_marker.mkdir()
                writing.write_png = write_partial_file_and_crash
            except FileExistsError:
                pass
        return Outcome(255 - page.pixels)

    for output, address in (("local", None), ("out", scheduler)):
        plan = make_plan(crash_once_while_writing, [Path("in")], Path(output))
        reports = list(run_plan(plan, scheduler=address))
        assert [report.error for report in reports] == [None] * 40
    assert crash_marker.exists()
    assert read_files("out") == read_files("local")


def test_only_job_that_terminates_workers_fails(input_directory, monkeypatch):
    """Emulate the scheduler, which blames every task that runs beside the fatal one."""

    class Future(concurrent.futures.Future):
        def result(self):
            if self in client.blamed:
                raise distributed.KilledWorker("task", None, 3)
            client.pending.remove(self)
            return super().result()

    class Client:
        pending, blamed = [], []

        def submit(self, function, group, operation, pure):
            future = Future()
            future.set_result(function(group, operation))
            self.pending.append(future)
            if any(job.source.name == "4.png" for job in group):
                self.blamed += self.pending
                self.pending.clear()
            return future

    client = Client()
    monkeypatch.setattr(cluster, "_connect_client", lambda address: nullcontext(client))
    monkeypatch.setattr(cluster, "_wait_for_threads", lambda client: 4)
    monkeypatch.setattr(cluster, "_validate_worker_versions", lambda client: None)
    reports = list(run_plan(make_plan(Invert(), [Path("in")], "out"), scheduler="emulated"))
    assert len(reports) == 40 and len(client.blamed) > 3
    assert [report.job.source.name for report in reports if report.error] == ["4.png"]


def test_unreachable_scheduler_is_reported_and_client_loop_stops(cli, input_directory, monkeypatch):
    monkeypatch.setattr(cluster, "TIMEOUT_SECONDS", 0.3)
    threads_before = set(threading.enumerate())
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # The port is bound, but not listening.
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        result = cli("edges", "in", "-o", "out", "--model", "classic", "--scheduler", address)
    assert result.status == 1
    assert f"Cannot connect to a Dask scheduler at {address}" in result.err
    assert "IO loop" not in [thread.name for thread in set(threading.enumerate()) - threads_before]
