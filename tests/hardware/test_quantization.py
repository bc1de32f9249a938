import numpy as np
import pytest
from scipy import ndimage

from cenn import CennError, Template, UsageError, load_template, quantize_template, simulate


def make_cells(rng, density, shape=(40, 50)):
    return np.where(rng.random(shape) < density, 1, -1).astype(np.float32)


def list_weights(template):
    return np.r_[template.A.ravel(), template.B.ravel(), template.z]


@pytest.mark.parametrize("name", ["corner_chua", "concavity_fill", "erode8", "ccd_horizontal"])
def test_four_bit_template_matches_on_unseen_inputs(rng, name):
    original = load_template(name)
    quantization = quantize_template(original, weight_bits=4)
    assert (quantization.error_count, quantization.problem) == (0, None)
    integers = list_weights(quantization.template) / quantization.step
    assert set(integers) <= set(range(-7, 8))
    np.testing.assert_array_equal(quantization.integers["B"].ravel(), integers[9:18])
    for density in 0.1, 0.5, 0.9:
        u = make_cells(rng, density)
        expected = simulate(original, u).output
        np.testing.assert_array_equal(simulate(quantization.template, u).output, expected)


def test_representable_template_is_unchanged():
    assert quantize_template(load_template("hole_fill")).template == load_template("hole_fill")


def test_powers_of_two_fill_holes(rng):
    template = quantize_template(load_template("hole_fill"), powers_of_two=True).template
    weights = list_weights(template)
    assert (np.log2(np.abs(weights[weights != 0])) % 1 == 0).all()
    u = make_cells(rng, 0.5)
    np.testing.assert_array_equal(
        simulate(template, u).output > 0, ndimage.binary_fill_holes(u > 0)
    )


def test_too_few_bits_report_the_cells_that_differ(rng):
    original, u = load_template("erode8"), make_cells(rng, 0.9, (16, 16))
    quantization = quantize_template(original, 2, inputs=u, keep_initial=True)
    errors = simulate(quantization.template, u).output - simulate(original, u).output
    assert quantization.template.initial == original.initial
    assert quantization.error_count == np.count_nonzero(errors) > 0
    assert quantization.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert f"weight_bits=2, {quantization.error_count} of 256 cells" in quantization.problem


def test_initial_states_are_paired_with_inputs(rng):
    inputs = [make_cells(rng, 0.4, shape) for shape in [(20, 20), (15, 30)]]
    markers = [np.minimum(u, make_cells(rng, 0.05, u.shape)) for u in inputs]
    template = quantize_template(load_template("recall"), inputs=inputs, x0=markers).template
    for u, x0 in zip(inputs, markers, strict=True):
        expected = ndimage.binary_propagation(x0 > 0, np.ones((3, 3)), u > 0)
        np.testing.assert_array_equal(simulate(template, u, x0).output, np.where(expected, 1, -1))


def test_state_and_delayed_weights_share_the_step():
    original = Template([0, 0.26, 0], 0.49, 0, C=0.24, A_delayed=-0.51, delay=1, duration=2, tau=2)
    quantization = quantize_template(original, 12)
    assert quantization.error_count == 0
    assert list(quantization.integers) == ["A", "B", "C", "A_delayed", "z"]
    for name, integers in quantization.integers.items():
        np.testing.assert_array_equal(
            getattr(quantization.template, name), integers * quantization.step
        )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("edge", {"weight_bits": 1}, "weight_bits must be an integer from 2 to 16, but got 1"),
        ("edge", {"weight_bits": 7, "powers_of_two": True}, "from 2 to 6, but got 7"),
        ("edge", {"inputs": []}, "at least one grid"),
        ("edge", {"x0": 1}, "x0 requires inputs"),
        ("edge", {"inputs": np.ones((3, 4, 4)), "x0": np.ones((2, 4, 4))}, "3 inputs, but got 2"),
        ("median", {}, "template with nonlinear"),
        ("skeleton", {}, "got a Chain"),
        ("autowaves", {}, "got a LayeredTemplate"),
    ],
)
def test_invalid_arguments_are_named(name, options, message):
    with pytest.raises(UsageError, match=message):
        quantize_template(load_template(name), **options)


def test_oscillating_template_is_rejected():
    oscillator = Template(-2, 0, 0, initial="input", output="sign")
    with pytest.raises(CennError, match="Give it a duration"):
        quantize_template(oscillator, inputs=np.ones((2, 2)))
