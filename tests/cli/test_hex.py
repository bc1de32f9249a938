import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from cenn import Template, load_template, simulate, simulate_fixed_point, to_cells, write_image

TESTBENCH_PATH = Path(__file__).parents[1] / "hardware/testbench.v"


@pytest.fixture
def image(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = rng.integers(0, 256, (5, 7), np.uint8)
    write_image("u.png", pixels)
    return pixels


def read_words(name, word_bits=16):
    unsigned = np.array([int(line, 16) for line in Path("out", name).read_text().splitlines()])
    assert unsigned.max() < 2**word_bits
    return unsigned - (unsigned >> (word_bits - 1) << word_bits)


def test_files_hold_twos_complement_words(cli, image):
    options = "--word-bits", 13, "--fraction-bits", 6, "--steps", 3, "--every-step"
    assert cli("hex", "edge_grey", "u.png", "-o", "out", *options).status == 0
    assert Path("out/B.hex").read_text() == "1fc0\n" * 4 + "0200\n" + "1fc0\n" * 4
    u, template = to_cells(image), load_template("edge_grey")
    np.testing.assert_array_equal(read_words("u.hex", 13), np.rint(64 * u).ravel())
    for step, words in enumerate(read_words("x.hex", 13).reshape(3, 5, 7), 1):
        result = simulate_fixed_point(template, u, word_bits=13, fraction_bits=6, steps=step)
        np.testing.assert_array_equal(words, result.integer_state)
    np.testing.assert_array_equal(read_words("y.hex", 13), result.integer_output.ravel())


def test_binary_template_is_quantized_and_gets_a_thresholded_image(cli, image):
    result = cli("hex", "corner_chua", "u.png", "-o", "out", "--weight-bits", 4)
    assert "thresholded" in result.err
    expected = simulate(load_template("corner_chua"), np.sign(to_cells(image))).output
    np.testing.assert_array_equal(read_words("y.hex"), 256 * expected.ravel())
    weights = np.r_[read_words("A.hex"), read_words("B.hex"), read_words("z.hex")]
    assert np.abs(weights).max() <= 7 * np.gcd.reduce(weights)


def test_existing_files_need_overwrite_and_overflow_is_a_warning(cli, image):
    arguments = "hex", "hole_fill", "u.png", "-o", "out", "--word-bits", 12
    assert "warning: The state overflows" in cli(*arguments, "--state", "u.png").err
    assert "--overwrite" in cli(*arguments).err
    assert cli(*arguments, "--overwrite").status == 0


def test_invalid_dt_writes_nothing(cli, image):
    result = cli("hex", "edge", "u.png", "-o", "out", "--dt", 0.1)
    assert (result.status, Path("out").exists()) == (2, False)
    assert "dt=0.1" in result.err


@pytest.mark.skipif(not shutil.which("iverilog"), reason="Icarus Verilog is not installed")
@pytest.mark.parametrize(
    ("boundary", "options"),
    [
        (-1, []),
        ("zero_flux", ["--word-bits", 11, "--rounding", "floor"]),
        ("periodic", ["--word-bits", 9, "--fraction-bits", 6, "--overflow", "wrap", "--dt", 0.5]),
    ],
)
def test_verilog_cells_give_the_same_states(cli, image, rng, boundary, options):
    A, B = rng.uniform(-2, 2, (3, 3)), rng.uniform(-2, 2, (3, 5))
    Template(A, B, 0.3, initial="input", boundary=boundary).save("template.json")
    result = cli("hex", "template.json", "u.png", "-o", "out", "--every-step", *options)
    assert ("overflows" in result.err) == ("--word-bits" in options)
    compile_command = ["iverilog", "-g2012", "-I", ".", "-o", "bench", TESTBENCH_PATH]
    subprocess.run(compile_command, cwd="out", check=True)
    output = subprocess.check_output(["vvp", "bench"], cwd="out", text=True)
    assert output == "0 errors in 3535 words\n"
