"""`cenn classify`: train and use an image classifier."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cenn.cli.console import print_error, print_message, show_progress
from cenn.cli.options import Overwrite, Range, Resume, Workers
from cenn.cli.outputs import validate_resumable_output, write_csv
from cenn.errors import CennError

if TYPE_CHECKING:
    from deep.jobs.classification import Dataset

app = typer.Typer(help="Train and use an image classifier.", no_args_is_help=True)

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@app.command("train", short_help="Train a classifier, and print its accuracy.")
def train_model(
    directory: Annotated[
        Path,
        typer.Argument(
            help="A directory with one subdirectory of images per class, a directory with train/ "
            "and test/ in that layout, or CIFAR-10."
        ),
    ],
    output: Annotated[Path, typer.Option("-o", "--output", help="The .safetensors file to write.")],
    network: Annotated[
        str, typer.Option(help="The architecture: residual, small or dense.")
    ] = "residual",
    epochs: Annotated[
        int | None, typer.Option(min=1, help="The number of passes over the training set.")
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(help="Resize images to N×N pixels.  [default: their own size, up to 64]"),
    ] = None,
    flip: Annotated[
        bool, typer.Option("--flip", help="Augment with horizontal flips, for natural images.")
    ] = False,
    seed: Annotated[
        int, typer.Option(min=0, help="The random seed for the initial weights and the batches.")
    ] = 0,
    value_range: Range = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    workers: Workers = None,
    as_json: AsJson = False,
) -> None:
    """Train a classifier, and print its accuracy on held-out images."""
    from cenn.images import find_images
    from deep.jobs.classification import get_preset, load_dataset, train_classifier

    get_preset(network)
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    may_be_input = output.exists() and directory.is_dir()
    inputs = [*find_images(directory), *directory.rglob("*_batch*.bin")] if may_be_input else []
    resume = validate_resumable_output(
        output, checkpoint, inputs, resume=resume, overwrite=overwrite
    )

    log = _ReadLog()
    with show_progress("Reading", None) as advance:
        dataset = load_dataset(
            directory, size, log.record_error, advance, range=value_range, on_scale=log.record_scale
        )
    _print_dataset(dataset)
    with show_progress("Training, %", 100) as advance:
        classifier = train_classifier(
            dataset,
            network,
            epochs=epochs,
            flip=flip,
            seed=seed,
            checkpoint=checkpoint,
            resume=resume,
            overwrite=overwrite,
            on_batch=lambda completed_count, batch_count, loss: advance(100 / batch_count),
            on_epoch=lambda history: print_message(history.format_last_epoch()),
        )
    classifier.save(output)
    checkpoint.unlink(missing_ok=True)

    splits = {"validation": dataset.validation, "test": dataset.test}
    scores = {name: classifier.score_split(split) for name, split in splits.items() if split}
    for name, score in scores.items():
        (print_message if as_json else print)(score.format_report(f"{name.capitalize()} accuracy"))
    if not scores:
        print_message("The classifier is not scored: no class has two distinct images.")
    if as_json:
        fields = {
            f"{name}_{metric}": getattr(score, metric)
            for name, score in scores.items()
            for metric in ("accuracy", "majority_accuracy", "recalls")
        }
        print(json.dumps(fields | {"classes": dataset.classes}))
    log.report_summary()


@app.command("predict")
def predict_classes(
    model: Annotated[Path, typer.Argument(help="A model file from `cenn classify train`.")],
    inputs: Annotated[list[Path], typer.Argument(help="Images, directories, or CIFAR-10 batches.")],
    value_range: Range = None,
    workers: Workers = None,
    as_json: AsJson = False,
) -> None:
    """Print each image's most probable class, as CSV."""
    from deep.jobs.classification import Classifier, Score, classify_files

    classifier, log = Classifier.load(model), _ReadLog()
    predictions = list(
        classify_files(
            classifier, inputs, log.record_error, range=value_range, on_scale=log.record_scale
        )
    )
    header, rows = ("image", "class", "probability"), [prediction[:3] for prediction in predictions]
    if as_json:
        print(json.dumps({"images": [dict(zip(header, row, strict=True)) for row in rows]}))
    else:
        write_csv(sys.stdout, [header, *rows])
    indices = {name: index for index, name in enumerate(classifier.classes)}
    if pairs := [
        (indices[row.true_label], indices[row.label]) for row in predictions if row.true_label
    ]:
        score = Score.from_labels(classifier.classes, *zip(*pairs, strict=True))
        print_message(
            score.format_report(f"Accuracy on the {len(pairs):,} images of a known class")
        )
    log.report_summary()


def _print_dataset(dataset: Dataset) -> None:
    """Print the notes of `dataset`, and the number of images of each class in each split."""
    image_count, size = dataset.train.pixels.shape[:2]
    for note in dataset.notes:
        print_message(note)
    print_message(
        f"Training on {image_count:,} images of {size}×{size} pixels "
        f"in {len(dataset.classes)} classes."
    )
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    counts = {name: Counter(split.labels.tolist()) for name, split in splits.items() if split}
    for label, class_name in enumerate(dataset.classes):
        text = ", ".join(f"{counter[label]:,} {name}" for name, counter in counts.items())
        print_message(f"  {class_name}: {text}")


class _ReadLog:
    """Prints each read error without aborting the command, and counts the intensity scales."""

    def __init__(self) -> None:
        self.error_count = 0
        self.scale_counts: Counter[str] = Counter()

    def record_scale(self, scale: str) -> None:
        self.scale_counts[scale] += 1

    def record_error(self, error: CennError) -> None:
        print_error(error)
        self.error_count += 1

    def report_summary(self) -> None:
        """Print the most common intensity scales, and raise `CennError` if any read failed."""
        for scale, count in self.scale_counts.most_common(3):
            print_message(f"Images read as {scale}: {count:,}.")
        if len(self.scale_counts) > 1:
            print_message(
                f"The images have {len(self.scale_counts):,} intensity scales. "
                "Pass --range to read all of them with one scale."
            )
        if self.error_count:
            raise CennError(f"Images skipped because of read errors: {self.error_count}.")
