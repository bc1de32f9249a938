import numpy as np
import pytest
from scipy import special

from deep.cellular.supervision import EdgeLoss


def test_edge_loss_averages_over_valid_pixels_at_each_scale(rng):
    validity = np.float32(rng.random((2, 8, 8)) < 0.2)
    targets = np.float32(rng.random((2, 8, 8)) < 0.5) * validity
    outputs = [rng.standard_normal((2, size, size, 1), np.float32) for size in (8, 4)]
    loss, gradients = EdgeLoss(1, probe_weight=1)(outputs, (targets, validity))

    # Each valid pixel is a target of the cell that contains it.
    samples, rows, columns = np.nonzero(validity)
    signs, expected = 2 * targets[samples, rows, columns] - 1, 0
    for scale, logits, gradient in zip((1, 2), outputs, gradients, strict=True):
        cells = samples, rows // scale, columns // scale, 0
        expected -= special.log_expit(signs * logits[cells]).mean()
        assert gradient[cells].all()
        gradient[cells] = 0
        assert not gradient.any()
    assert loss == pytest.approx(expected, rel=1e-4)
