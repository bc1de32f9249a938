import math

import numpy as np
import pytest

from cenn.errors import UsageError, validate_choice, validate_integer, validate_number


@pytest.mark.parametrize(
    ("bounds", "valid", "invalid", "expected"),
    [
        ({}, -1e300, -math.inf, "a finite number, but got -inf"),
        ({"above": 0}, 1e-300, 0, "a finite number above 0, but got 0"),
        ({"at_least": 0}, 0, math.nan, "a finite number of at least 0, but got nan"),
        ({"above": 0, "at_most": 1}, np.float32(1), 1.5, "above 0 and at most 1, but got 1.5"),
        ({"at_least": 0, "below": 1}, np.int8(0), 1, "at least 0 and below 1, but got 1"),
        ({}, 1, "1", "but got '1'"),
    ],
)
def test_validate_number_applies_each_bound(bounds, valid, invalid, expected):
    assert validate_number("rate", valid, **bounds) == valid
    with pytest.raises(UsageError, match=f"^rate must be .*{expected}"):
        validate_number("rate", invalid, **bounds)


@pytest.mark.parametrize("invalid", [3, None, [1], np.array([1, 2])])
def test_validate_choice_lists_the_choices(invalid):
    assert validate_choice("order", 2, (1, 2)) == 2
    with pytest.raises(UsageError, match="order must be one of 1, 2, but got"):
        validate_choice("order", invalid, (1, 2))


def test_validate_integer_applies_a_maximum_of_zero():
    assert validate_integer("index", 0, minimum=0, maximum=0) == 0
    with pytest.raises(UsageError, match="index must be an integer from 0 to 0, but got 1"):
        validate_integer("index", 1, minimum=0, maximum=0)
