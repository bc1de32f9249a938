"""The simulator's interaction with threads, fork and signals."""

import multiprocessing
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cenn import load_template, simulate

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGINT")


def simulate_diffusion(seed):
    u = np.random.default_rng(seed).uniform(-1, 1, (200, 300)).astype(np.float32)
    return simulate(load_template("diffusion"), u, dt=0.1, method="euler", workers=2).state


def test_concurrent_simulations_match_serial_results():
    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(simulate_diffusion, range(12)))
    assert np.array_equal(concurrent_results, [simulate_diffusion(seed) for seed in range(12)])


@posix_only
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_simulate_works_in_forked_child():
    expected = simulate_diffusion(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(simulate_diffusion, [0]).get(60), expected)


@posix_only
def test_sigint_interrupts_long_simulation():
    program = """if True:
        import signal, cenn, numpy as np
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cycle = cenn.Template([[2, 2, -2]], 0, 0, boundary="periodic", initial="input")
        u = np.random.default_rng(0).uniform(-1, 1, (400, 400)).astype("f4")
        for t_end in 10, 1e7:
            cenn.simulate(cycle, u, t_end=t_end, dt=0.1, method="euler")
            print(flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()
