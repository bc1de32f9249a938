"""Image classification, from one directory of images per class or from CIFAR-10."""

from deep.jobs.classification.classifier import (
    Classifier,
    classify_files,
    get_preset,
    train_classifier,
)
from deep.jobs.classification.datasets import Dataset, Split, load_dataset
from deep.jobs.classification.scores import Score

__all__ = [
    "Classifier",
    "Dataset",
    "Score",
    "Split",
    "classify_files",
    "get_preset",
    "load_dataset",
    "train_classifier",
]
