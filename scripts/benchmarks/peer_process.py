"""Run a peer library that has no build for our Python in a child process under Python 3.12.

A peer script declares its dependencies as inline script metadata, which uv installs, and calls
`serve_job`. Arrays pass through files, and requests and responses are lines of JSON on the child's
standard streams. Both processes import this module, so it must run under Python 3.12.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import ArrayLike, NDArray
from timing import time_calls

PYTHON_COMMAND = [sys.executable, "-m", "uv", "run", "--python", "3.12", "--script"]
RESPONSE_PREFIX = "response: "  # Libraries print to standard output too, even on import.

type ArrayJob = Callable[[], ArrayLike]


class PeerJob:
    """The parent's proxy for a job in a child process. `time_jobs` accepts it like any job."""

    def __init__(self, script: Path, process: subprocess.Popen[str], directory: Path) -> None:
        self._script, self._process, self._directory = script, process, directory

    def __call__(self) -> NDArray[np.float32 | np.float64]:
        """Run the job once, and return its result."""
        self._send_request(None)
        return np.load(self._directory / "result.npy")

    def time_calls(self, seconds: float) -> list[float]:
        """Run `timing.time_calls` on the job in the child process."""
        return self._send_request(seconds)

    def read_response(self) -> list[float]:
        """Wait for the child's next response, and exit with a message if the child has exited."""
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(RESPONSE_PREFIX):
                return json.loads(line.removeprefix(RESPONSE_PREFIX))
            sys.stderr.write(line)
        sys.exit(
            f"{self._script.name} exited with status {self._process.wait()} before it "
            "responded. It requires uv and Python 3.12: see docs/figures.md."
        )

    def _send_request(self, seconds: float | None) -> list[float]:
        print(json.dumps(seconds), file=self._process.stdin, flush=True)
        return self.read_response()


@contextmanager
def start_peer(script: Path, job_name: str, *arguments: ArrayLike) -> Iterator[PeerJob]:
    """Start `script`, and yield the job that its factory `job_name` makes from `arguments`."""
    with TemporaryDirectory() as directory:
        np.savez(Path(directory, "arguments.npz"), *arguments)
        command = [*PYTHON_COMMAND, str(script), job_name, directory]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process:
            job = PeerJob(script, process, Path(directory))
            job.read_response()  # The child's start-up must not overlap a measurement.
            yield job


def serve_job(**factories: Callable[..., ArrayJob]) -> None:  # type: ignore[explicit-any]
    """Make the job that `start_peer` named, and answer requests until standard input closes."""
    job_name, directory = sys.argv[1:]
    with np.load(Path(directory, "arguments.npz")) as arguments:
        job = factories[job_name](*arguments.values())
    _send_response([])
    for seconds in map(json.loads, sys.stdin):
        if seconds is None:
            np.save(Path(directory, "result.npy"), job())
            _send_response([])
        else:
            _send_response(time_calls(job, seconds))


def _send_response(durations: list[float]) -> None:
    print(RESPONSE_PREFIX + json.dumps(durations), flush=True)
