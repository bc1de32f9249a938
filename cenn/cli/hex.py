"""`cenn hex`: write a template's fixed-point test vectors."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from cenn.cli.console import print_message
from cenn.cli.options import Overwrite
from cenn.cli.outputs import validate_output
from cenn.errors import UsageError, validate_same_size
from cenn.typing import Cells

app = typer.Typer()


@app.command()
def write_test_vectors(
    template: Annotated[str, Argument(help="A template name or file.")],
    image: Annotated[Path, Argument(help="The input image.")],
    output_directory: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="The directory to write to.")
    ],
    state: Annotated[Path | None, Option(metavar="IMAGE", help="The initial state.")] = None,
    weight_bits: Annotated[
        int | None, Option(metavar="N", help="First quantise the weights to N bits.")
    ] = None,
    word_bits: Annotated[int, Option(metavar="N", help="The bits of a word, with its sign.")] = 16,
    fraction_bits: Annotated[int, Option(metavar="N", help="The bits after the point.")] = 8,
    dt: Annotated[
        float | None, Option(metavar="T", help="The time step, a power of two.  [default: 0.25]")
    ] = None,
    steps: Annotated[
        int | None,
        Option(metavar="N", help="The number of steps.  [default: the duration, or 100]"),
    ] = None,
    rounding: Annotated[
        Literal["nearest", "floor"], Option(help="How each step's sum is rounded.")
    ] = "nearest",
    overflow: Annotated[
        Literal["saturate", "wrap"], Option(help="What a state that overflows does.")
    ] = "saturate",
    every_step: Annotated[
        bool, Option("--every-step", help="Write the state after each step, not only the last.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Write integer weights, inputs and expected states as hex files for Verilog's $readmemh."""
    from cenn.hardware import quantize_template
    from cenn.hardware.fixed_point import FixedPointFormat, FixedPointNetwork
    from cenn.hardware.hex_files import FILE_NAMES, write_hex_files
    from cenn.hardware.validation import validate_template
    from cenn.templates.library import requires_binary_input
    from cenn.templates.loading import load_template

    if output_directory.exists() and not output_directory.is_dir():
        raise UsageError(f"--output must be a directory, but {output_directory} is a file.")
    for name in FILE_NAMES:
        protected_paths = filter(None, [Path(template), image, state])
        validate_output(output_directory / name, protected_paths, overwrite)
    number_format = FixedPointFormat(word_bits, fraction_bits, rounding, overflow)
    cell_template = validate_template(load_template(template), "Fixed point", ["C"])
    is_binary = requires_binary_input(cell_template)
    u, x0 = _read_cells(image, is_binary), None
    if state:
        x0 = _read_cells(state, is_binary)
        validate_same_size(image, u.shape, "--state", x0.shape)
    problems = []
    if weight_bits is not None:
        quantization = quantize_template(cell_template, weight_bits, keep_initial=bool(state))
        cell_template, problems = quantization.template, [quantization.problem]
    network = FixedPointNetwork(cell_template, u, x0, number_format, dt, steps)
    result = write_hex_files(network, output_directory, every_step)
    for problem in filter(None, [*problems, result.problem]):
        print_message(f"warning: {problem}")
    status = "settled" if result.settled else "still changing"
    print_message(f"Wrote {output_directory}. After {result.steps:,} steps the state is {status}.")


def _read_cells(path: Path, is_binary: bool) -> Cells:
    """Read the image at `path` as cells, which are thresholded as in `cenn run` if `is_binary`."""
    import numpy as np

    from cenn.batch.run_template import THRESHOLD_NOTE
    from cenn.images import read_picture, to_cells

    cells = to_cells(read_picture(path)[0])
    if not is_binary or np.allclose(np.abs(cells), 1):
        return cells
    print_message(f"{path}: {THRESHOLD_NOTE}")
    return to_cells(cells <= 0)
