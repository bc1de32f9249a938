"""`cenn run`: apply a template or an image model to images."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from cenn.cli.batch import run_batch
from cenn.cli.batch_options import BatchOptions, add_batch_options
from cenn.cli.options import parse_integers
from cenn.cli.outputs import validate_output
from cenn.errors import CennError, UsageError

app = typer.Typer()


@app.command()
@add_batch_options
def run_template(
    context: typer.Context,
    template: Annotated[
        str,
        Argument(
            help="A template name or file, a comma-separated chain of them, or the .safetensors "
            "file of an image model."
        ),
    ],
    batch_options: BatchOptions,
    state: Annotated[Path | None, Option(metavar="IMAGE", help="The initial state.")] = None,
    bias: Annotated[
        Path | None,
        Option(metavar="IMAGE", help="A per-cell bias added to z: black is +1, white is -1."),
    ] = None,
    frozen: Annotated[
        Path | None, Option(metavar="IMAGE", help="A mask that is black where the state is fixed.")
    ] = None,
    repeat: Annotated[
        bool, Option("--repeat", help="Repeat until the output is unchanged.")
    ] = False,
    carry_state: Annotated[
        bool,
        Option("--carry-state", help="Keep the state between frames, each of which lasts --t-end."),
    ] = False,
    t_end: Annotated[
        float | None, Option(metavar="T", help="Stop at this time, regardless of convergence.")
    ] = None,
    max_time: Annotated[
        float | None, Option(metavar="T", help="The limit on simulated time for convergence.")
    ] = None,
    dt: Annotated[
        float | None, Option(metavar="T", help="The time step.  [default: a stable step]")
    ] = None,
    method: Annotated[
        Literal["euler", "heun", "rk4"] | None,
        Option(case_sensitive=False, help="The integration method."),
    ] = None,
    animate: Annotated[bool, Option("--animate", help="Also write STEM.gif.")] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot a single input's states and energy.")
    ] = None,
    cell: Annotated[
        list[str] | None, Option(metavar="ROW,COLUMN", help="A cell to plot. Repeatable.")
    ] = None,
    layer: Annotated[int, Option(min=0, help="The index of the coupled layer to write.")] = 0,
    device: Annotated[
        Literal["cpu", "cuda"], Option(case_sensitive=False, help="The device to simulate on.")
    ] = "cpu",
) -> None:
    """Apply a template, a chain of templates or an image model to images and directories.

    Each template runs until it reaches a steady state. `cenn templates` lists the template names.
    """
    path = Path(template)
    if path.suffix.lower() == ".safetensors" and ("," not in template or path.exists()):
        _run_image_model(path, batch_options, context)
        return
    from cenn.batch.carry_state import CarryState
    from cenn.batch.operations import ANIMATION_SUFFIX
    from cenn.batch.run_template import RunTemplate, read_auxiliary_images
    from cenn.simulation.options import SimulationOptions
    from cenn.templates.loading import load_template, make_chain

    protected_paths = [
        *filter(None, (state, bias, frozen)),
        *map(Path, [template, *template.split(",")]),
    ]
    if plot:
        _validate_plot(plot, batch_options, protected_paths)
    elif cell:
        raise UsageError("--cell requires --plot, which is missing. Add --plot FILE.")
    try:
        network = load_template(template)
    except CennError:
        _reject_edge_model(template)
        raise
    operation = (CarryState if carry_state else RunTemplate)(
        make_chain(network, repeat=True) if repeat else network,
        SimulationOptions(t_end=t_end, max_time=max_time, dt=dt, method=method, device=device),
        read_auxiliary_images(state, bias, frozen),
        animate,
        plot and plot.absolute(),
        tuple(parse_integers("--cell", text, "10,25") for text in cell or ()),
        layer,
    )
    run_batch(
        operation,
        batch_options,
        side_suffixes=[ANIMATION_SUFFIX] if animate else [],
        image_only_option="--animate" if animate else None,
        protected_paths=protected_paths,
    )


def _run_image_model(path: Path, options: BatchOptions, context: typer.Context) -> None:
    from cenn.batch.run_image_model import RunImageModel
    from cenn.network.image_model import load_image_model

    operation = RunImageModel(load_image_model(path))
    accepted_names = {"template", *vars(options)} - {"value_range"}
    for parameter in context.command.params:
        value = context.params[str(parameter.name)]
        if parameter.name not in accepted_names and value not in (parameter.default, ()):
            raise UsageError(
                f"{parameter.opts[0]} applies only to templates, but {path} is an image model, "
                f"which stores its own steps and value range. Omit {parameter.opts[0]}."
            )
    run_batch(
        operation,
        options,
        default_format=operation.default_format,
        keeps_stored_values=True,
        protected_paths=[path],
    )


def _reject_edge_model(source: str) -> None:
    """Raise `UsageError` if `source` is the name or the path of an edge model."""
    from cenn.edges import load_model

    try:
        load_model(source)
    except CennError:
        return
    raise UsageError(
        f"Expected a template or an image model, but got the edge model {source}. "
        f"Apply it with `cenn edges --model {source}`."
    )


def _validate_plot(plot: Path, options: BatchOptions, protected_paths: list[Path]) -> None:
    from cenn.images.video import is_video_file

    inputs, output = options.inputs, Path(options.output)
    if len(inputs) > 1 or inputs[0].is_dir() or is_video_file(inputs[0]):
        raise UsageError(
            f"--plot requires a single image file as INPUT, but got {', '.join(map(str, inputs))}."
        )
    # If `output` is a directory, the output file has the input's stem.
    output_path = output if output.suffix else output / f"{inputs[0].stem}.png"
    if plot.resolve() == output_path.resolve():
        raise UsageError(f"--plot must differ from the output path, but both are {plot}.")
    validate_output(None, inputs + protected_paths, options.overwrite, plot=plot)
