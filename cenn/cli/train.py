"""`cenn train`: train an edge detector or an image model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer
from typer import Argument, Option

from cenn.cli.console import print_message, show_progress
from cenn.cli.ground_truth_options import IgnoreClass, Marks, MatField, Regions
from cenn.cli.options import Overwrite, Range, Resume, Workers
from cenn.cli.outputs import validate_output, validate_resumable_output
from cenn.errors import UsageError

if TYPE_CHECKING:
    from cenn.network import Network
    from deep.cellular.examples import Examples
    from deep.cellular.image_examples import ImageExamples
    from deep.training_loop import Progress

app = typer.Typer()

DEFAULT_MINUTES = 10.0
_METRIC_KEYS = {"Dice": "validation_dice", "ODS": "validation_ods", "PSNR": "validation_psnr"}


@app.command()
def train_model(
    images: Annotated[Path, Argument(help="A directory of images, or the BSDS500 directory.")],
    targets: Annotated[
        Path, Argument(help="The target lines, masks or images, with matching file names.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The .safetensors file to write.")],
    task: Annotated[
        Literal["lines", "image"],
        Option(
            case_sensitive=False,
            help="lines trains an edge detector. image trains any mapping from images to images, "
            "such as denoising.",
        ),
    ] = "lines",
    minutes: Annotated[
        float | None, Option(help=f"The training duration.  [default: {DEFAULT_MINUTES:g}]")
    ] = None,
    steps: Annotated[
        int | None, Option(help="The number of batches to train on, instead of --minutes.")
    ] = None,
    initial_model: Annotated[
        str | None,
        Option(
            "--from",
            metavar="NAME|FILE",
            help="The initial network.  [default: fine for lines, the identity for image]",
        ),
    ] = None,
    holdout: Annotated[
        int | None, Option(help="The number of validation images.  [default: 10%, up to 20]")
    ] = None,
    turns: Annotated[
        bool, Option(help="Rotate and flip the crops. Disable if targets depend on orientation.")
    ] = True,
    recolour: Annotated[
        bool, Option(help="Augment the crops' colours. Disable if targets depend on colour.")
    ] = True,
    marks: Marks = None,
    ignore_class: IgnoreClass = None,
    regions: Regions = False,
    mat_field: MatField = None,
    value_range: Range = None,
    seed: Annotated[int, Option(min=0, help="The random seed for the crops.")] = 0,
    workers: Workers = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train an edge detector for `cenn edges --model FILE`, or an image model for `cenn run FILE`.

    Validation images are plotted with their targets and results in FILE-held-out.png.
    """
    from cenn.images.masks import MaskOptions
    from cenn.network import load_network
    from deep.cellular.training_loop import get_checkpoint_path
    from deep.training_loop import Budget

    minutes = DEFAULT_MINUTES if minutes is None and steps is None else minutes
    Budget(minutes, steps)  # Rejects an invalid budget before the images are read.
    if output.suffix.lower() != ".safetensors":
        raise UsageError(f"--output must end in .safetensors, but got {output}.")
    # `output` may equal `initial_model`, which is scored first and replaced only by a better one.
    is_resuming = validate_resumable_output(
        output, get_checkpoint_path(output), resume=resume, overwrite=overwrite
    )
    examples: Examples | ImageExamples
    if task == "image":
        from deep.cellular import image_examples, image_quality, image_training

        line_options = {
            "--marks": marks,
            "--ignore-class": ignore_class,
            "--regions": regions,
            "--mat-field": mat_field,
            "--range": value_range,
        }
        if name := next((name for name, value in line_options.items() if value), None):
            raise UsageError(f"{name} requires --task lines, but got --task image. Omit {name}.")
        examples = image_examples.ImageExamples.read(images, targets, holdout)
        print_message(examples.summary)
        train = partial(image_training.train_image_model, examples, start=initial_model)
        plot_results = partial(image_quality.plot_image_results, examples)
    else:
        from deep.cellular import examples as edge_examples
        from deep.cellular import training

        initial_network = training.load_initial_network(initial_model)
        mask_options = MaskOptions(marks, regions, mat_field, ignore_class)
        examples = edge_examples.Examples.read(
            images, targets, holdout, marking=mask_options, range=value_range, on_note=print_message
        )
        train = partial(training.train_edges, examples, start=initial_network, recolour=recolour)
        plot_results = partial(training.plot_validation_results, examples)
    plot_path = output.with_name(f"{output.stem}-held-out.png")
    validate_output(plot_path, examples.files, overwrite or is_resuming)

    names = examples.held_out_names
    validation_set = (
        f"{len(names)} held out: {', '.join(names)}"
        if names
        else "the same image, so the score does not measure generalisation"
    )
    print_message(
        f"Training on {len(examples.training)} images, and validating on {validation_set}."
    )
    with _show_training() as show_step:
        progress = train(
            output,
            minutes=minutes,
            steps=steps,
            turns=turns,
            seed=seed,
            resume=is_resuming,
            overwrite=overwrite,
            on_step=show_step,
            on_score=_print_score,
        )
    best_network = load_network(output)
    plot_results(best_network, plot_path)
    metrics = _format_metrics(best_network.notes, " and ", " of")
    split = "validation" if names else "training"
    print_message(f"Wrote {output} and {plot_path}, with a {split} {metrics}.")
    if task == "image":
        _report_image_quality(cast("ImageExamples", examples), best_network)
    else:
        _report_initial_score(best_network, progress)


@contextmanager
def _show_training() -> Iterator[Callable[[Progress], None]]:
    """Yield the `on_step` callback of a progress bar, and explain how to resume after Ctrl-C."""
    with show_progress("Training", 100) as advance:
        displayed_fraction = 0.0

        def show_step(progress: Progress) -> None:
            nonlocal displayed_fraction
            note = f"step {progress.steps}, loss {progress.loss:.3f}"
            advance(100 * (progress.done - displayed_fraction), note)
            displayed_fraction = progress.done

        try:
            yield show_step
        except KeyboardInterrupt:
            print_message("Interrupted. Rerun with --resume to continue from the last checkpoint.")
            raise


def _report_initial_score(network: Network, progress: Progress) -> None:
    first_step, first_score = progress.scores[0]
    if first_step == 0:
        metric = "Dice" if network.mask_threshold else "ODS"
        outcome = "" if progress.best_score > first_score else " Training did not improve on it."
        print_message(f"The initial network's {metric} was {first_score:.4f}.{outcome}")


def _report_image_quality(examples: ImageExamples, network: Network) -> None:
    from deep.cellular.image_quality import measure_quality

    before, after = measure_quality(examples), measure_quality(examples, network)
    print_message(f"Input:  PSNR {before.psnr:.2f} dB, SSIM {before.ssim:.4f}")
    print_message(
        f"Result: PSNR {after.psnr:.2f} dB, SSIM {after.ssim:.4f}, "
        f"a gain of {after.psnr - before.psnr:.2f} dB"
    )


def _print_score(progress: Progress) -> None:
    is_best = progress.scores[-1][1] == progress.best_score
    print_message(
        f"{progress.done:4.0%}  {progress.seconds / 60:5.1f} min  step {progress.steps:6}  "
        f"{_format_metrics(progress.notes, '  ')}{'  best' if is_best else ''}"
    )


def _format_metrics(notes: Mapping[str, object], separator: str, name_suffix: str = "") -> str:
    return separator.join(
        f"{name}{name_suffix} {notes[key]:.4f}"
        for name, key in _METRIC_KEYS.items()
        if key in notes
    )
