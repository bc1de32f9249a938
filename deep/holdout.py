"""The split of samples into a training set and a hold-out that share no identical sample."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from cenn.typing import Array, IntArray


def group_identical_samples(samples: Iterable[Array]) -> IntArray:
    """Return, for each of `samples`, the index of the first one with the same shape and bytes."""
    first_indices: dict[object, int] = {}
    keys = ((sample.shape, hashlib.sha256(sample.tobytes()).digest()) for sample in samples)
    return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)], int)


def split_holdout(
    groups: IntArray,
    fraction: float,
    classes: ArrayLike | None = None,
    order: ArrayLike | None = None,
) -> tuple[IntArray, IntArray]:
    """Hold out about `fraction` of each class, with each group entirely on one side.

    Groups are taken in `order`, and skipped if they would exceed the fraction. If all would, the
    smallest is taken. Each class keeps a group for training, so a class with only one group is
    not held out, and the hold-out may be empty.

    Args:
        groups: The result of `group_identical_samples`.
        fraction: The fraction of the samples to hold out.
        classes: The class of each sample. By default all have the same class.
        order: A permutation of the sample indices. The default is random, with a fixed seed.

    Returns:
        The indices of the training samples and of the held-out samples, each in `order`.
    """
    order = np.random.default_rng(0).permutation(len(groups)) if order is None else np.array(order)
    classes = np.zeros(len(groups)) if classes is None else np.asarray(classes)
    # A group whose samples have conflicting classes counts towards the class of its first sample.
    ordered_groups, ordered_classes = groups[order], classes[groups][order]
    held_out_groups = [
        group
        for label in np.unique(ordered_classes)
        for group in _select_groups(ordered_groups[ordered_classes == label], fraction)
    ]
    is_held_out = np.isin(ordered_groups, held_out_groups)
    return order[~is_held_out], order[is_held_out]


def _select_groups(groups: IntArray, fraction: float) -> list[int]:
    """Select the groups to hold out, from the `groups` of the samples of one class."""
    sizes = Counter(groups.tolist())
    if len(sizes) == 1:
        return []
    selected, remaining_count = [], min(round(fraction * len(groups)), len(groups) - 1)
    for group, size in sizes.items():
        if size <= remaining_count:
            selected.append(group)
            remaining_count -= size
    return selected or [min(sizes, key=sizes.__getitem__)]
