"""Options and helpers shared by the scripts that train the shipped networks."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cenn import detect_edges, score_edges
from cenn.edges import load_model
from cenn.network import Network, load_network
from cenn.scoring import EdgeScore
from cenn.simulation.fixed_steps import sum_weights
from cenn.typing import BoolArray, Image
from deep.cellular.architecture import Architecture
from deep.cellular.network import CellularNetwork
from deep.cellular.training_loop import TrainingTask, get_checkpoint_path, train_network
from deep.training_loop import Progress


def add_options(parser: argparse.ArgumentParser, name: str, steps: int) -> None:
    parser.add_argument("-o", "--output", type=Path, default=f"{name}.safetensors")
    parser.add_argument("--overwrite", action="store_true", help="replace an output or checkpoint")
    parser.add_argument("--from", dest="start", help="initial network, of the same size or smaller")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--minutes", type=float, help="training time; overrides --steps")
    parser.add_argument("--rate", type=float, help="learning rate; overrides the task's default")
    parser.add_argument("--seed", type=int, default=0)


def run_training(
    task: TrainingTask, architecture: Architecture, options: argparse.Namespace
) -> None:
    """Train `architecture` on `task`, resuming from the checkpoint of the output if it exists."""

    def print_progress(progress: Progress) -> None:
        print(
            f"{progress.done:4.0%} {progress.seconds / 60:6.1f} min  step {progress.steps:6}  "
            f"loss {progress.loss:.4f}  score {progress.scores[-1][1]:.4f}",
            flush=True,
        )

    has_checkpoint = get_checkpoint_path(options.output).exists()
    if options.output.exists() and not (has_checkpoint or options.overwrite):
        raise SystemExit(f"The output {options.output} exists. Pass --overwrite to replace it.")
    task.rate = options.rate or task.rate
    start: Architecture | Network = architecture
    resume = has_checkpoint and not options.overwrite
    if resume and options.start and Path(options.start).resolve() == options.output.resolve():
        start = load_network(options.output)  # The interrupted run has already expanded it.
    elif options.start:
        untrained_network = architecture.make_network(
            task.compute_whitening(architecture.patch_size), options.seed
        )
        start = expand_network(load_model(options.start), untrained_network)
    length = {"minutes": options.minutes} if options.minutes else {"steps": options.steps}
    train_network(
        task,
        start,
        options.output,
        seed=options.seed,
        resume=resume,
        overwrite=options.overwrite,
        on_score=print_progress,
        **length,
    )


def expand_network(small_network: Network, large_network: Network) -> Network:
    """Return `large_network` with weights set so that its output equals that of `small_network`."""
    stage_names = (stage.name for stage in small_network.stages)
    small_cells_by_name = dict(zip(stage_names, CellularNetwork(small_network).cells, strict=True))
    trainable = CellularNetwork(large_network)
    bias_sources = {stage.bias for stage in large_network.stages}
    for stage, cells in zip(large_network.stages, trainable.cells, strict=True):
        weights = (cells.B or cells.A).value
        if previous := small_cells_by_name.get(stage.name):
            weights[..., : previous.layers] = 0
            weights[:, :, : previous.inputs, : previous.layers] = (previous.B or previous.A).value
            cells.z.value[: previous.layers] = previous.z.value
        elif stage.bias:  # A joining stage starts as the identity.
            weights[...] = np.eye(*weights.shape[2:])
        elif cells.A or stage.name in bias_sources:
            weights[...] = 0
    return trainable.export()


def to_half_precision(network: Network) -> Network:
    """Round A and B to float16 to halve the file size, and adjust z for the rounding error."""
    stages = []
    for stage in network.stages:
        previous = stage.template
        A, B = (
            None if weights is None else weights.astype(np.float16)
            for weights in (previous.A, previous.B)
        )
        z = previous.z + sum_weights(A, B) - sum_weights(previous.A, previous.B)
        stages.append(stage.replace(template=previous.replace(A=A, B=B, z=z)))
    return Network(stages)


def score_network(
    network: Network, images: Iterable[Image], ground_truths: Sequence[list[BoolArray]]
) -> EdgeScore:
    maps = (detect_edges(image, network) for image in images)
    return score_edges(maps, ground_truths, thresholds=49, invert=False)
