import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deep.holdout import group_identical_samples, split_holdout

FRACTIONS = st.floats(0.01, 0.99)


@given(st.lists(st.integers(0, 11), min_size=1, max_size=60), FRACTIONS)
def test_split_separates_copies_and_has_each_class_on_both_sides(values, fraction):
    values = np.array(values)
    groups = group_identical_samples(np.full((2, 2), value) for value in values)
    training, held_out = split_holdout(groups, fraction, values % 3)
    assert sorted([*training, *held_out]) == list(range(len(values)))
    assert not set(values[training]) & set(values[held_out])
    assert set(values[training] % 3) == set(values % 3)
    distinct_counts = np.bincount(np.unique(values) % 3)
    assert set(values[held_out] % 3) == set(np.flatnonzero(distinct_counts > 1))


def test_split_holds_out_fraction_of_each_class():
    classes = np.repeat(["good", "defect"], [200, 5])
    _, held_out = split_holdout(np.arange(205), 0.1, classes)
    assert sorted(classes[held_out]) == ["defect"] + 20 * ["good"]


def test_split_skips_group_larger_than_fraction():
    groups = group_identical_samples(np.maximum(np.arange(100), 60)[:, None])
    _, held_out = split_holdout(groups, 0.2, order=range(100))
    assert held_out.tolist() == list(range(61, 81))


def test_copies_with_conflicting_classes_stay_on_one_side():
    groups = np.arange(40) % 20
    training, held_out = split_holdout(groups, 0.3, np.arange(40) // 15)
    assert held_out.size and not set(groups[training]) & set(groups[held_out])


def test_samples_with_equal_bytes_and_different_shapes_are_distinct():
    samples = [np.zeros((2, 3)), np.zeros((3, 2)), np.zeros((2, 3))]
    assert group_identical_samples(samples).tolist() == [0, 1, 0]
