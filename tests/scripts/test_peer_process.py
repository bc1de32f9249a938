"""Tests of the benchmarks' child processes, with this interpreter in place of uv's."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "scripts" / "benchmarks"
PEER_SOURCE = """
from peer_process import serve_job

print("Output on import.")

def make_scaling_job(array, factor):
    def scale_array():
        print("A library's own output must not be read as a response.")
        array[...] *= factor
        return array
    return scale_array

serve_job(scaling=make_scaling_job)
"""


@pytest.fixture
def peer_process(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    monkeypatch.setenv("PYTHONPATH", str(BENCHMARK_DIRECTORY))
    module = importlib.import_module("peer_process")
    monkeypatch.setattr(module, "PYTHON_COMMAND", [sys.executable])
    return module


@pytest.fixture
def peer_script(tmp_path):
    (path := tmp_path / "peer.py").write_text(PEER_SOURCE)
    return path


def test_peer_runs_job_once_per_request(peer_process, peer_script):
    with peer_process.start_peer(peer_script, "scaling", np.arange(3.0), 2) as peer:
        assert peer().tolist() == [0, 2, 4]
        assert len(peer.time_calls(0)) == 1
        assert peer().tolist() == [0, 8, 16]


def test_time_jobs_uses_durations_from_peer(peer_process, peer_script, monkeypatch):
    with peer_process.start_peer(peer_script, "scaling", np.ones(1), 2) as peer:
        monkeypatch.setattr(peer, "read_response", lambda read=peer.read_response: read() and [7.0])
        assert importlib.import_module("timing").time_jobs({"peer": peer}, 0) == {"peer": 7.0}
        assert peer().tolist() == [2**5]  # One warm-up call, three rounds, and this call.


def test_start_peer_reports_exit_status_of_failed_child(peer_process, peer_script):
    with (
        pytest.raises(SystemExit, match=r"peer\.py exited with status 1 before it responded"),
        peer_process.start_peer(peer_script, "unknown"),
    ):
        pass
