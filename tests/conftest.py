from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from cenn.cli import main
from cenn.cli.console import COMPILATION_MESSAGE

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Return a function that runs `cenn` in this process and captures its status and output."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return CommandResult(exit_info.value.code, out, err.replace(COMPILATION_MESSAGE + "\n", ""))

    return run_command
