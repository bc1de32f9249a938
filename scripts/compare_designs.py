"""Train alternative `multilayer` architectures briefly, from random weights on the same crops.

python scripts/compare_designs.py BSDS500 LABELS -o DIRECTORY [NAME...]

It resumes from checkpoints, and prints the table once every architecture is trained.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.timing import format_duration, print_table, time_jobs
from train_multilayer import ARCHITECTURE, OutlineTask

from cenn import detect_edges, read_image
from cenn.network import load_network
from deep.cellular.architecture import Architecture, Scales
from deep.cellular.training_loop import get_checkpoint_path, train_network

SAMPLE_PATH = Path(__file__).parents[1] / "datasets" / "samples" / "coffee.jpg"
SMALL_BATCH = {"upright_count": 5, "rotated_count": 1, "annotated_count": 2}

PLAIN = Architecture(
    down={2: (24, (1,)), 4: (48, (2, 1)), 8: (96, (2, 1)), 16: (160, (3, 1, 1)), 32: (192, (1, 1))},
    up={16: (144, (1,)), 8: (64, (2,)), 4: (32, (2,)), 2: (16, ())},
)


def extend_plain_architecture(down: Scales, up: Scales) -> Architecture:
    return Architecture(
        {**PLAIN.down, **down}, dict(sorted({**PLAIN.up, **up}.items(), reverse=True))
    )


ARCHITECTURES = {
    "plain": PLAIN,
    "no-features": PLAIN,
    "unmirrored": PLAIN,
    "far": extend_plain_architecture({64: (192, (1, 1))}, {32: (192, (1,))}),
    "deep": extend_plain_architecture(
        {8: (96, (1,) * 4), 16: (160, (1,) * 6), 32: (192, (1,) * 3)}, {16: (144, (1, 1))}
    ),
    "wide": extend_plain_architecture({16: (208, (3, 1, 1)), 32: (256, (1, 1))}, {16: (176, (1,))}),
    "more-steps": extend_plain_architecture(
        {8: (96, (3, 2)), 16: (208, (3, 2, 2)), 32: (256, (2, 2))}, {16: (176, (2,))}
    ),
    "middle": ARCHITECTURE,
}
TASK_OVERRIDES = {"no-features": {"feature_weight": 0}, "unmirrored": {"mirrored": False}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bsds500", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("names", nargs="*", default=ARCHITECTURES, metavar="NAME")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_intermixed_args()
    paths = {name: options.output / f"{name}.safetensors" for name in options.names}
    for name, path in paths.items():
        if get_checkpoint_path(path).exists() or not path.exists():
            task = OutlineTask(options.bsds500, options.labels)
            vars(task).update(SMALL_BATCH | TASK_OVERRIDES.get(name, {}))
            train_network(
                task,
                ARCHITECTURES[name],
                path,
                steps=options.steps,
                resume=True,
                max_validations=1,
            )

    networks = {name: load_network(path) for name, path in paths.items()}
    image = read_image(SAMPLE_PATH)
    durations = time_jobs(
        {name: partial(detect_edges, image, network) for name, network in networks.items()}
    )
    rows = (
        [
            name,
            f"{paths[name].stat().st_size / 1e6:.1f} MB",
            format_duration(durations[name]),
            network.notes["validation_ods"],
            network.notes["agreement_with_teacher"],
        ]
        for name, network in networks.items()
    )
    print_table(["Design", "File", "Time", "Val ODS", "Agreement with the teacher"], rows)


if __name__ == "__main__":
    main()
