"""Train three networks on CIFAR-10, and print their accuracies with the published ones.

    python scripts/classify_cifar10.py CIFAR10 [dense] [small] [residual]

CIFAR10 is the directory from `cenn fetch cifar10`, or one with train/CLASS and test/CLASS images.
Each network trains on 45,000 images; 5,000 more are for validation.
"""

import argparse
import time
from pathlib import Path

from benchmarks.timing import print_table

from deep.jobs.classification import Dataset, load_dataset, train_classifier
from deep.jobs.classification.networks import PRESETS

PUBLISHED_ACCURACIES = {"dense": "about 52%", "small": "68.32%"}


def measure_classifier(dataset: Dataset, network: str) -> list[object]:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    classifier = train_classifier(dataset, network, flip=True, progress=True)
    minutes = (time.perf_counter() - wall_start) / 60, (time.process_time() - cpu_start) / 60
    return [
        network,
        PRESETS[network].epochs,
        *(
            f"{classifier.accuracy(split):.2%}" if split else "–"
            for split in (dataset.validation, dataset.test)
        ),
        PUBLISHED_ACCURACIES.get(network, "–"),
        *(f"{elapsed:.1f} min" for elapsed in minutes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("networks", nargs="*", default=list(PRESETS))
    options = parser.parse_args()
    dataset = load_dataset(options.cifar10)
    header = ["Network", "Epochs", "Validation", "Test", "Published", "Wall time", "CPU time"]
    print_table(header, (measure_classifier(dataset, network) for network in options.networks))


if __name__ == "__main__":
    main()
