from dataclasses import dataclass

import numpy as np
import pytest

from cenn.errors import UsageError
from cenn.files.provenance import compute_digest, make_provenance, validate_provenance


@dataclass
class Weights:
    values: object


def test_digest_differs_for_different_values():
    grid = np.arange(6, dtype=np.uint8).reshape(2, 3)
    values = [grid, grid.T, grid.reshape(3, 2), grid.view(np.int8), Weights(grid), Weights(None)]
    values += [["ab", "c"], ["a", "bc"], [[1], 2], [[1, 2]], {"a": 1}, {"b": 1}, 1, "1"]
    assert len(set(map(compute_digest, values))) == len(values)
    assert compute_digest(grid.T) == compute_digest(grid.T.copy())


def test_file_digest_depends_only_on_content(tmp_path):
    for name, text in {"a": "one", "b": "one", "c": "two"}.items():
        (tmp_path / name).write_text(text)
    assert (
        compute_digest(tmp_path / "a")
        == compute_digest(tmp_path / "b")
        != compute_digest(tmp_path / "c")
    )


def test_provenance_error_lists_only_changed_settings():
    previous = make_provenance(
        {"--seed": 0, "--flip": False, "--size": 8, "the images": np.ones(3)}
    )
    current = make_provenance({"--seed": 1, "--flip": True, "--size": 8, "the images": np.zeros(3)})
    validate_provenance("run", previous, previous)
    with pytest.raises(UsageError) as exception_info:
        validate_provenance("run", previous, current)
    expected = "in --seed (0 before, 1 now), --flip (not given before, given now), the images."
    assert expected in str(exception_info.value)


def test_missing_provenance_logs_warning(caplog):
    validate_provenance("old.checkpoint", None, make_provenance({"--seed": 0}))
    assert "Could not check that old.checkpoint" in caplog.text
