import numpy as np
import pytest

import deep
from cenn import CennError, simulate
from cenn.network import simulate_layers
from deep.cellular.architecture import Architecture, symmetrize_weights
from deep.cellular.muon import orthogonalize_matrix
from deep.cellular.network import CellularNetwork
from deep.cellular.supervision import EdgeLoss, Probed

SETTINGS = [
    {"steps": 3},
    {"steps": 4, "dt": 0.4, "boundary": "zero_flux"},
    {"steps": 2, "control": 0, "boundary": "periodic"},
    {"steps": 3, "dt": 0.7, "control": 0, "feedback": 5},
    {"steps": 1, "feedback": 0, "control": 4, "stride": 2},
    {"steps": 2, "dt": 0.5, "feedback": 0},
]


def make_layer(settings, rng):
    layer = deep.Cellular(3, 5 if settings.get("control", 3) else 3, **settings).initialize()
    layer.z.value = rng.normal(0.5, 0.3, layer.z.shape)
    return layer


@pytest.mark.parametrize("settings", SETTINGS)
def test_cellular_gradients_match_finite_differences(settings, rng):
    x = rng.uniform(-1.2, 1.2, (2, 7, 5, 3))
    assert deep.check_gradients(make_layer(settings, rng), x) < 1e-6


@pytest.mark.parametrize("settings", SETTINGS)
def test_exported_template_reproduces_layer_output(settings, rng):
    layer, u = make_layer(settings, rng), rng.uniform(-1, 1, (9, 6, 3)).astype(np.float32)
    output, template = layer.forward(u[None])[0], layer.export()
    assert (abs(output) < 1).any() and (abs(output) == 1).any()
    simulated = simulate_layers(template, u, steps=layer.steps, dt=layer.dt)
    np.testing.assert_allclose(simulated.output, output, atol=1e-5)
    np.testing.assert_allclose(simulate(template, u).output, output, atol=1e-5)
    reimported = deep.Cellular.of(template, layer.steps, layer.dt)
    np.testing.assert_allclose(reimported.forward(u[None])[0], output, atol=1e-5)


def test_cellular_layer_trains_and_round_trips_through_file(rng, tmp_path):
    x = rng.uniform(-1, 1, (32, 6, 6, 1)).astype(np.float32)
    y = np.roll(x, 2, axis=2) / 2  # The shift exceeds B's radius, so it requires feedback.
    net = deep.Sequential(deep.Cellular(1, 8, steps=2, boundary="periodic"), deep.Dense(8, 1))
    loss = deep.MeanSquaredError()
    history = net.fit(x, y, loss=loss, optimizer=deep.Muon(0.02, momentum=0.9), epochs=150)
    assert history.loss[-1] < 0.1 * y.var()
    net.save(tmp_path / "net.safetensors")
    assert (deep.load(tmp_path / "net.safetensors").predict(x) == net.predict(x)).all()


@pytest.mark.parametrize("settings", [{"control": 0}, {"dt": 2}, {"boundary": 0}, {"feedback": 2}])
def test_cellular_rejects_invalid_arguments(settings):
    with pytest.raises(CennError):
        deep.Cellular(3, 5, **settings)


@pytest.fixture(scope="module")
def detector():
    down, up = {2: (8, (1,)), 4: (12, (2, 1)), 8: (16, (2,))}, {4: (10, (2,)), 2: (6, ())}
    return Architecture(down, up).make_network(np.eye(48))


def test_exported_network_matches_trainable_network(detector, rng):
    image, net = rng.random((37, 50, 3), np.float32), CellularNetwork(detector)
    expected = 1 / (1 + np.exp(-net.forward(image[None])[0, ..., 0]))
    np.testing.assert_allclose(net.export().strength(image), expected, atol=1e-5)


def test_multiscale_gradients_match_finite_differences(detector, rng):
    image = rng.random((1, 19, 22, 3))
    assert deep.check_gradients(CellularNetwork(detector), image, samples=1) < 1e-5


def test_edge_loss_gradient_matches_directional_difference(detector, rng):
    net = Probed(CellularNetwork(detector), mirrored=False, further={"up4": 1}).astype(np.float64)
    loss = EdgeLoss(15)
    for probe in net.probes:
        probe.B.value = rng.normal(size=probe.B.shape)
    x, target = rng.random((1, 32, 32, 3)), rng.random((1, 32, 32))
    net.backward_parameters(loss(net.forward(x, training=True), target)[1])
    perturbations = [
        (parameter, rng.normal(0, 1e-8, parameter.shape)) for parameter in net.parameters()
    ]
    initial_loss = loss(net.forward(x), target)[0]
    for parameter, perturbation in perturbations:
        parameter.value += perturbation
    predicted = sum(
        (parameter.grad * perturbation).sum() for parameter, perturbation in perturbations
    )
    assert loss(net.forward(x), target)[0] - initial_loss == pytest.approx(predicted, rel=1e-3)


def test_symmetric_network_is_equivariant_to_mirroring(detector, rng):
    image = rng.random((32, 48, 3), np.float32)
    mirrored = detector.strength(image[:, ::-1].copy())[:, ::-1]
    np.testing.assert_allclose(mirrored, detector.strength(image), atol=1e-5)
    weights = symmetrize_weights(rng.normal(size=(3, 3, 4, 6)))
    np.testing.assert_array_equal(symmetrize_weights(weights), weights)


def test_mirrored_network_symmetrizes_gradients(detector, rng):
    x, target = rng.random((1, 16, 16, 3), np.float32), rng.random((1, 16, 16), np.float32)
    untied, tied = (Probed(CellularNetwork(detector), mirrored) for mirrored in (False, True))
    for net in untied, tied:
        net.backward_parameters(EdgeLoss(2)(net.forward(x, training=True), target)[1])
    for untied_parameter, tied_parameter in zip(
        untied.net.parameters(), tied.net.parameters(), strict=True
    ):
        np.testing.assert_allclose(
            tied_parameter.grad, symmetrize_weights(untied_parameter.grad), atol=1e-6
        )
    assert any(
        (parameter.grad != symmetrize_weights(parameter.grad)).any()
        for parameter in untied.net.parameters()
    )


@pytest.mark.parametrize("shape", [(40, 7), (5, 12)])
def test_orthogonalize_preserves_singular_vectors_and_equalizes_singular_values(shape, rng):
    left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    matrix = (left * np.geomspace(1, 0.01, min(shape)) @ right).astype(np.float32)
    singular_matrix = left.T @ orthogonalize_matrix(matrix) @ right.T
    np.testing.assert_allclose(singular_matrix, np.diag(np.diag(singular_matrix)), atol=0.01)
    assert (abs(np.diag(singular_matrix) - 0.95) < 0.3).all()
