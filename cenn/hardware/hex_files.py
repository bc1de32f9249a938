"""Writing a fixed-point run as test vectors: hex files for `$readmemh`, and a Verilog header."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from cenn.errors import UsageError
from cenn.files.atomic import atomic_path
from cenn.hardware.fixed_point import FixedPointNetwork, FixedPointResult
from cenn.typing import IntArray

FILE_NAMES = (*(f"{name}.hex" for name in ("A", "B", "C", "z", "u", "x0", "x", "y")), "cenn.vh")
MAX_STATE_WORDS = 10**9


def write_hex_files(
    network: FixedPointNetwork, output_directory: Path, every_step: bool = False
) -> FixedPointResult:
    """Run the 2-D `network`, and write `FILE_NAMES` to `output_directory` once all are complete.

    x.hex holds the state after the last step or, with `every_step`, after each step in turn.
    """
    state_count = network.step_count if every_step else 1
    if state_count * network.state.size > MAX_STATE_WORDS:
        raise UsageError(
            f"x.hex may hold at most {MAX_STATE_WORDS:,} words, but {state_count:,} steps of "
            f"{network.state.size:,} cells exceed that. Use fewer steps or a smaller image."
        )
    word_bits = network.format.word_bits
    with ExitStack() as stack:
        paths = {
            Path(name).stem: stack.enter_context(atomic_path(output_directory / name))
            for name in FILE_NAMES
        }
        paths["cenn"].write_bytes(_format_header(network, state_count).encode())
        for name, words in (network.weights | {"u": network.u, "x0": network.state}).items():
            paths[name].write_bytes(format_words(words, word_bits))
        with paths["x"].open("wb") as file:
            for _ in range(state_count):
                network.advance(1 if every_step else network.step_count)
                file.write(format_words(network.state, word_bits))
        paths["y"].write_bytes(format_words(network.output, word_bits))
    return network.make_result()


def format_words(words: IntArray, word_bits: int) -> bytes:
    """Return `words` in row-major order, one to a line, as two's complement hex of `word_bits`."""
    unsigned = np.ravel(words) % (1 << word_bits)
    digit_shifts = np.arange(0, word_bits, 4)[::-1]
    lines = np.full((unsigned.size, len(digit_shifts) + 1), ord("\n"), np.uint8)
    for column, shift in enumerate(digit_shifts):
        lines[:, column] = np.frombuffer(b"0123456789abcdef", np.uint8)[unsigned >> shift & 15]
    return lines.tobytes()


def _format_header(network: FixedPointNetwork, state_count: int) -> str:
    template, number_format = network.template, network.format
    is_fixed = isinstance(network.boundary, int)
    parameters = {
        "WORD_BITS": number_format.word_bits,
        "FRACTION_BITS": number_format.fraction_bits,
        "DT_SHIFT": network.dt_shift,
        "STEP_COUNT": network.step_count,
        "STATE_COUNT": state_count,
        "ROW_COUNT": network.u.shape[0],
        "COLUMN_COUNT": network.u.shape[1],
        "TEMPLATE_ROW_COUNT": network.weights["A"].shape[0],
        "TEMPLATE_COLUMN_COUNT": network.weights["A"].shape[1],
        "ROUNDING": f'"{number_format.rounding}"',
        "OVERFLOW": f'"{number_format.overflow}"',
        "OUTPUT": f'"{template.output}"',
        "BOUNDARY": f'"{"fixed" if is_fixed else network.boundary}"',
        "BOUNDARY_VALUE": network.boundary if is_fixed else 0,
    }
    return "".join(f"localparam {name} = {value};\n" for name, value in parameters.items())
