from hypothesis import given
from hypothesis import strategies as st

from cenn.kernels.runtime.buffers import split_range


@given(st.integers(0, 500), st.integers(1, 40), st.integers(1, 16), st.integers(0, 9))
def test_split_range_covers_each_item_once(count, max_ranges, multiple, start):
    ranges = [range(*bounds) for bounds in split_range(count, max_ranges, multiple, start)]
    assert [item for part in ranges for item in part] == list(range(start, start + count))
    assert len(ranges) <= max_ranges
    assert all(len(part) % multiple == 0 for part in ranges[:-1])
    assert all(0 < len(part) < count / max_ranges + multiple for part in ranges)
