import numpy as np
import pytest
from scipy import special

import deep
from cenn.errors import CennError
from deep import BatchNorm, Dense, ReLU, Sequential

FIT_OPTIONS = {"loss": deep.CrossEntropy(), "batch_size": 16}


def make_classifier():
    return Sequential(Dense(2, 16), BatchNorm(16), ReLU(), deep.Dropout(0.1), Dense(16, 2))


def flatten_weights(net):
    return np.concatenate(
        [parameter.value.ravel() for parameter in net.named_parameters().values()]
    )


@pytest.fixture
def xor_data(rng):
    x = rng.standard_normal((100, 2))
    return x, (x[:, 0] * x[:, 1] > 0).astype(int)


def compute_momentum_step(gradient, weight, state, t, nesterov=False):
    gradient = gradient + 0.1 * weight
    state[0] = 0.9 * state[0] + gradient
    return gradient + 0.9 * state[0] if nesterov else state[0]


def compute_adagrad_step(gradient, weight, state, t):
    state[0] += gradient**2
    return gradient / (np.sqrt(state[0]) + 1e-10)


def compute_rmsprop_step(gradient, weight, state, t):
    state[0] = 0.99 * state[0] + 0.01 * gradient**2
    return gradient / (np.sqrt(state[0]) + 1e-8)


def compute_adadelta_step(gradient, weight, state, t):
    state[0] = 0.9 * state[0] + 0.1 * gradient**2
    step = gradient * np.sqrt(state[1] + 1e-6) / np.sqrt(state[0] + 1e-6)
    state[1] = 0.9 * state[1] + 0.1 * step**2
    return step


def compute_adamw_step(gradient, weight, state, t):
    state[0], state[1] = 0.9 * state[0] + 0.1 * gradient, 0.999 * state[1] + 0.001 * gradient**2
    return state[0] / (1 - 0.9**t) / (np.sqrt(state[1] / (1 - 0.999**t)) + 1e-8) + 0.1 * weight


@pytest.mark.parametrize(
    ("optimizer", "compute_step"),
    [
        (deep.SGD(0.3), lambda gradient, *_: gradient),
        (deep.SGD(0.3, 0.9, weight_decay=0.1), compute_momentum_step),
        (deep.SGD(0.3, 0.9, True, 0.1), lambda *args: compute_momentum_step(*args, nesterov=True)),
        (deep.Adagrad(0.3), compute_adagrad_step),
        (deep.RMSprop(0.3), compute_rmsprop_step),
        (deep.Adadelta(0.3), compute_adadelta_step),
        (deep.Adam(0.3, weight_decay=0.1), compute_adamw_step),
    ],
)
def test_optimizer_matches_reference_equations(optimizer, compute_step, rng):
    parameter, state = deep.Parameter((3, 7), deep.he), np.zeros((2, 3, 7))
    expected = parameter.initialize(rng).astype(float)
    for step in range(1, 6):
        gradient = rng.standard_normal((3, 7))
        parameter.grad += gradient
        optimizer.step([parameter])
        expected -= 0.3 * compute_step(gradient, expected, state, step)
    np.testing.assert_allclose(parameter.value, expected, atol=2e-5)


def test_losses_match_reference_formulas(rng):
    logits, labels, probabilities = (
        rng.normal(0, 30, (9, 4)),
        rng.integers(4, size=9),
        rng.random((9, 4)),
    )
    log_likelihoods = special.log_softmax(logits, axis=1)[np.arange(9), labels]
    assert deep.CrossEntropy()(logits, labels)[0] == pytest.approx(-log_likelihoods.mean())
    binned = deep.BinnedCrossEntropy([0, 1, 2, 3, 4])
    assert binned(logits, labels + 0.3)[0] == pytest.approx(-log_likelihoods.mean())
    assert binned.expected(100 * np.eye(4)) == pytest.approx([0.5, 1.5, 2.5, 3.5])
    binary_log_likelihoods = 3 * probabilities * special.log_expit(logits) + (
        1 - probabilities
    ) * special.log_expit(-logits)
    weighted = deep.BinaryCrossEntropy(3)(logits, (probabilities, probabilities**2))[0]
    assert weighted == pytest.approx(-(binary_log_likelihoods * probabilities**2).mean(), rel=1e-12)
    squared = deep.MeanSquaredError()(logits[:, :1], labels)[0]
    assert squared == pytest.approx(np.mean((logits[:, 0] - labels) ** 2))


def test_trainer_applies_penalties_and_gradient_clipping():
    def run_step(**options):
        net = Sequential(Dense(2, 1))
        net.layers[0].weight.value = [[3], [-4]]
        trainer = deep.Trainer(net, deep.MeanSquaredError(), deep.SGD(1), **options)
        return trainer.step(np.zeros((1, 2)), np.zeros(1)), *flatten_weights(net)

    assert run_step(l1=0.5) == pytest.approx((3.5, 2.5, -3.5, 0))
    assert run_step(l2=0.25) == pytest.approx((6.25, 1.5, -2, 0))
    assert run_step(l2=1, clip_norm=1) == pytest.approx((25, 2.4, -3.2, 0))


def test_schedules_return_expected_factors():
    fractions = [0, 0.1, 0.2, 0.6, 1]
    assert list(map(deep.linear_decay(0.2), fractions)) == pytest.approx([0, 0.5, 1, 0.5, 0])
    assert list(map(deep.cosine_decay(0.2), fractions)) == pytest.approx([0, 0.5, 1, 0.5, 0])
    assert list(map(deep.step_decay(), fractions)) == pytest.approx([1, 1, 1, 0.1, 0.01])
    assert deep.exponential_decay(0.25)(0.5) == 0.5


@pytest.mark.parametrize("batch_size", [1, 16, None])
def test_sgd_converges_at_any_batch_size(batch_size, rng):
    x, net = rng.standard_normal((40, 3)), Sequential(Dense(3, 1))
    options = {"loss": deep.MeanSquaredError(), "optimizer": deep.SGD(0.1), "epochs": 70}
    net.fit(x, x @ [1, -2, 3] + 4, batch_size=batch_size, **options)
    np.testing.assert_allclose(flatten_weights(net), [1, -2, 3, 4], atol=0.02)


def test_fit_learns_xor_and_reports_progress(xor_data, capsys):
    reported_steps, net = [], make_classifier()
    history = net.fit(
        *xor_data,
        **FIT_OPTIONS,
        optimizer=deep.Adam(0.02),
        epochs=30,
        validation=xor_data,
        metric=deep.accuracy,
        progress=True,
        on_batch=lambda step, step_count, loss: reported_steps.append((step, step_count)),
    )
    assert (
        history.validation_metric[-1]
        == np.mean(net.predict(xor_data[0], 7).argmax(1) == xor_data[1])
        > 0.9
    )
    assert reported_steps == [(step + 1, 210) for step in range(210)]
    assert "epoch 30: loss" in capsys.readouterr().err


def test_seed_determines_trained_weights(xor_data):
    nets = [make_classifier() for _ in range(3)]
    assert "(16,)" in nets[0].summary((2,))
    for net, seed in zip(nets, (1, 1, 2), strict=True):
        net.fit(*xor_data, **FIT_OPTIONS, seed=seed)
    assert (flatten_weights(nets[0]) == flatten_weights(nets[1])).all()
    assert (flatten_weights(nets[0]) != flatten_weights(nets[2])).all()


def test_validation_split_is_independent_of_seed():
    x, training_targets, validation_targets = np.arange(50)[:, None], set(), set()
    options = {
        "augment": lambda x, y, rng: training_targets.update(y) or (x, y),
        "metric": lambda _, y: validation_targets.update(y) or 0,
        "loss": deep.MeanSquaredError(),
    }
    for seed in 0, 1:
        Sequential(Dense(1, 1)).fit(x, x[:, 0], validation=0.2, seed=seed, **options)
    assert len(validation_targets) == 10 and training_targets == set(range(50)) - validation_targets
    assert (
        min(validation_targets) < 25 < max(validation_targets)
    )  # A contiguous split would drop a class from sorted data.


def test_early_stopping_restores_best_weights(xor_data):
    net, inverted_data = make_classifier(), (xor_data[0], 1 - xor_data[1])
    options = {"optimizer": deep.Adam(0.02), "validation": inverted_data, "patience": 3}
    history = net.fit(*xor_data, **FIT_OPTIONS, **options, epochs=50)
    assert history.epochs == history.best_epoch + 4 < 50
    assert FIT_OPTIONS["loss"](net.predict(xor_data[0]), inverted_data[1])[0] == min(
        history.validation_loss
    )


def test_resumed_run_equals_uninterrupted_run(xor_data, tmp_path):
    def run_training(path, **options):
        net = make_classifier()
        history = net.fit(
            *xor_data,
            **FIT_OPTIONS,
            **options,
            epochs=5,
            schedule=deep.one_cycle(),
            augment=lambda x, y, rng: (x + rng.normal(0, 0.1, x.shape), y),
            validation=(xor_data[0], 1 - xor_data[1]),
            patience=9,
            checkpoint=tmp_path / path,
            resume=True,
        )
        return (
            history.loss,
            flatten_weights(net).tolist(),
            flatten_weights(deep.load(tmp_path / path)).tolist(),
        )

    def raise_interrupt(step, *_):
        if step == 24:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training("interrupted", on_batch=raise_interrupt)
    assert run_training("interrupted") == run_training("uninterrupted")


def test_nan_loss_raises_and_restores_last_completed_epoch(xor_data, tmp_path):
    net, path, snapshots = make_classifier(), tmp_path / "run.safetensors", []

    def inject_nan(x, y, rng):
        return (x * np.nan if len(snapshots) == 2 and len(x) < 16 else x), y

    options = {"augment": inject_nan, "on_epoch": lambda _: snapshots.append(flatten_weights(net))}
    with pytest.raises(deep.Diverged, match="nan after 20 steps"):
        net.fit(*xor_data, **FIT_OPTIONS, **options, epochs=5, checkpoint=path)
    assert (flatten_weights(net) == snapshots[1]).all()
    assert (flatten_weights(deep.load(path)) == snapshots[1]).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": np.zeros(99)}, r"\(100, 2\).*\(99,\)"),
        ({"y": np.full(100, 2)}, "labels must be integers from 0 to 1, but got 2"),
        ({"y": np.full(100, "cat")}, "must be numbers"),
        ({"y": np.zeros((100, 3))}, r"CrossEntropy.*\(16,\).*\(16, 3\)"),
        ({"x": np.zeros((0, 2))}, "one or more samples"),
        ({"batch_size": 0}, "batch_size"),
        ({"validation": 20}, "fraction between 0 and 1"),
        ({"validation": 0.999}, "at least one training sample"),
        ({"seed": -1}, "seed"),
        ({"patience": 2}, "require validation"),
        ({"resume": True}, "requires checkpoint"),
        ({"loss": deep.CrossEntropy}, r"CrossEntropy\(\)"),
        ({"net": Sequential(Dense(2, 2), deep.Softmax())}, "expects logits"),
        ({"net": Sequential(Dense(2, 2), Sequential(deep.Softmax(), deep.Flatten()))}, "logits"),
    ],
)
def test_fit_rejects_invalid_arguments(overrides, message, xor_data):
    with pytest.raises(CennError, match=message):
        deep.fit(
            **{
                "net": make_classifier(),
                "x": xor_data[0],
                "y": xor_data[1],
                **FIT_OPTIONS,
                **overrides,
            }
        )


def test_lstm_learns_to_output_first_time_step(rng):
    x, net = rng.choice([-1, 1], (64, 8, 1)), Sequential(deep.LSTM(1, 12), Dense(12, 1))
    net.fit(x, x[:, 0], loss=deep.MeanSquaredError(), optimizer=deep.Adam(0.02), epochs=60)
    unseen = rng.choice([-1, 1], (50, 8, 1))
    assert abs(net.predict(unseen) - unseen[:, 0]).max() < 0.3


@pytest.mark.parametrize(
    ("net", "size"),
    [
        (deep.lenet(4, 3), 32),
        (deep.alexnet(4, size=63, width=1 / 16), 63),
        (deep.vgg(4, size=32, width=1 / 16), 32),
        (deep.googlenet(4, width=1 / 16), 32),
        (deep.resnet(4, width=1 / 16, depths=(1, 2, 1, 1)), 32),
    ],
    ids=["lenet", "alexnet", "vgg", "googlenet", "resnet"],
)
def test_architecture_overfits_small_dataset(net, size, rng):
    x, y = rng.standard_normal((8, size, size, 3)), np.arange(8) % 4
    net.fit(x, y, loss=deep.CrossEntropy(), epochs=100, schedule=deep.linear_decay(0.1))
    assert deep.accuracy(net.predict(x), y) == 1


def test_architectures_have_published_parameter_counts():
    for net, count in (
        (deep.lenet(), 61_706),
        (deep.vgg(), 138_357_544),
        (deep.resnet(), 25_557_032),
    ):
        assert sum(parameter.size for parameter in net.parameters()) == count


def test_single_sample_batch_norm_training_updates_only_trainable_parameters(xor_data):
    net = Sequential(Dense(2, 4), ReLU(), Dense(4, 4), BatchNorm(4), Dense(4, 2)).initialize()
    for parameter in net.layers[0].parameters():
        parameter.trainable = False
    frozen, trainable = flatten_weights(net.layers[0]), flatten_weights(net.layers[2])
    net.fit(*xor_data, loss=deep.CrossEntropy(), batch_size=1)
    assert (flatten_weights(net.layers[0]) == frozen).all()
    assert (flatten_weights(net.layers[2]) != trainable).all()


def fit_with_checkpoint(path, data, activation=ReLU, **options):
    net = Sequential(Dense(2, 4), activation(), Dense(4, 2))
    options = FIT_OPTIONS | {"x": data[0], "y": data[1], "epochs": 3, "checkpoint": path} | options
    return net.fit(**options)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x": np.ones((100, 2))}, "differs in x"),
        ({"y": np.ones(100, int)}, "differs in y"),
        ({"activation": deep.Tanh}, "the layers"),
        ({"validation": 0.2}, "validation"),
        ({"loss": deep.CrossEntropy(0.1)}, "loss"),
        ({"optimizer": deep.Adam(0.1)}, "optimizer"),
        ({"schedule": deep.one_cycle()}, "schedule"),
        ({"batch_size": 8}, r"batch_size \(16 before, 8 now\)"),
        ({"seed": 1}, "seed"),
        ({"resume": False}, "exists"),
        ({"overwrite": True}, "not both"),
    ],
)
def test_checkpoint_of_another_run_is_refused_and_kept(overrides, message, xor_data, tmp_path):
    fit_with_checkpoint(path := tmp_path / "run", xor_data)
    content = path.read_bytes()
    with pytest.raises(CennError, match=message):
        fit_with_checkpoint(path, xor_data, **{"resume": True, "epochs": 5} | overrides)
    assert path.read_bytes() == content


def test_checkpoint_is_extended_by_resume_and_replaced_by_overwrite(xor_data, tmp_path):
    first = fit_with_checkpoint(path := tmp_path / "run", xor_data)
    extended = fit_with_checkpoint(path, xor_data, resume=True, epochs=5)
    assert (extended.epochs, extended.seconds[:3]) == (5, first.seconds)
    assert fit_with_checkpoint(path, xor_data, resume=True).seconds == extended.seconds
    fit_with_checkpoint(path, xor_data, overwrite=True, epochs=1, seed=1)
    assert fit_with_checkpoint(path, xor_data, resume=True, epochs=1, seed=1).epochs == 1


@pytest.mark.parametrize("name", ["file/run", "."])
def test_unwritable_checkpoint_is_refused_before_first_step(name, xor_data, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CennError, match=r"Cannot write|is a directory"):
        fit_with_checkpoint(tmp_path / name, xor_data, overwrite=True, on_batch=pytest.fail)


def test_checkpoint_without_provenance_is_refused_for_other_layers(xor_data, tmp_path):
    net = Sequential(Dense(2, 4), deep.Tanh(), Dense(4, 2))
    trainer = deep.Trainer(net, deep.CrossEntropy(), deep.Adam())
    trainer.save(path := tmp_path / "run", {"history": {"loss": [1.0]}})
    with pytest.raises(CennError, match="the layers"):
        fit_with_checkpoint(path, xor_data, resume=True)
    assert fit_with_checkpoint(path, xor_data, deep.Tanh, resume=True).loss[0] == 1


def test_validation_fraction_on_copied_noise_scores_at_chance(rng, capsys):
    x, y = np.tile(rng.normal(size=(100, 200)), (3, 1)), np.tile(np.arange(100) % 2, 3)
    options = {"validation": 0.3, "metric": deep.accuracy, "epochs": 10, "progress": True}
    history = Sequential(Dense(200, 2)).fit(
        x, y, **FIT_OPTIONS, optimizer=deep.Adam(0.02), **options
    )
    assert history.loss[-1] < 0.05 and history.validation_metric[-1] < 0.75
    report = capsys.readouterr().err.splitlines()[0]
    assert report.startswith("Training on 210 samples, and validating on 90:")
    assert "of class 0" in report and "of class 1" in report


@pytest.mark.parametrize(
    ("head", "loss", "negative_target", "threshold"),
    [
        ([deep.Sigmoid()], deep.MeanSquaredError(), 0, 0.5),
        ([], deep.MeanSquaredError(), 0, 0.5),
        ([deep.Tanh()], deep.MeanSquaredError(), -1, 0),
        ([], deep.BinaryCrossEntropy(), 0, 0),
    ],
)
def test_accuracy_in_fit_uses_threshold_of_output(head, loss, negative_target, threshold, rng):
    x, net = rng.normal(size=(200, 2)), Sequential(Dense(2, 1), *head)
    y = np.where(x[:, 0] > 0, 1, negative_target)
    options = {"optimizer": deep.Adam(0.1), "epochs": 10, "validation": (x, y)}
    history = net.fit(x, y, loss=loss, metric=deep.accuracy, **options)
    expected = np.mean((net.predict(x)[:, 0] > threshold) == (y == 1))
    assert history.validation_metric[-1] == expected > 0.9


def test_accuracy_requires_threshold_for_single_probabilities():
    probabilities, labels = np.array([[0.1], [0.9]]), np.array([0, 1])
    with pytest.raises(CennError, match="requires threshold"):
        deep.accuracy(probabilities, labels)
    assert deep.accuracy(probabilities, labels, threshold=0.5) == 1
    assert deep.accuracy(special.logit(probabilities), labels) == 1


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (deep.CrossEntropy(), 2 * np.eye(2) - 1),
        (deep.CrossEntropy(), 255 * np.eye(2)),
        (deep.BinaryCrossEntropy(), 2 * np.eye(2) - 1),
        (deep.BinaryCrossEntropy(), (np.eye(2), -np.ones((2, 2)))),
    ],
)
def test_cross_entropy_rejects_targets_that_are_not_probabilities(loss, target):
    with pytest.raises(CennError, match=r"from 0 to 1|at least 0"):
        loss(np.zeros((2, 2)), target)
