"""Models, checkpoints and journals that release 0.2.0 wrote load with every stored field.

That release also computed the expected results. Never regenerate these files with later code.
"""

import inspect
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import cenn
import deep
from cenn.files.provenance import make_provenance
from cenn.network import load_network, save_network
from deep.cellular.architecture import Architecture
from deep.cellular.examples import Examples
from deep.cellular.training import train_edges
from deep.jobs.classification.networks import PRESETS, Preset

FIXTURES = Path(__file__).with_name("version1")
MODEL_NAMES = ["convolutional", "dense", "recurrent", "cellular"]
OPTIMIZER_NAMES = ["SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "Muon"]
# Each released layer class, with its constructor keywords and their defaults.
SIGNATURES = json.loads((FIXTURES / "layers/signatures.json").read_text())
EDGE_CHECKPOINT = ".model.safetensors.checkpoint"


def read_header(path):
    with safe_open(path, "numpy") as file:
        return {
            key: text if key == "format" else json.loads(text)
            for key, text in file.metadata().items()
        }


def assert_contains(actual, expected):
    """Assert that JSON values are equal, except that `actual` may have more keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys()
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_same_content(actual_path, expected_path):
    """Assert that a safetensors file has the tensors and header fields of a released one."""
    actual, expected = load_file(actual_path), load_file(expected_path)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(actual[name], tensor, name)
    expected_header = read_header(expected_path)
    del expected_header["version"]
    # `cenn classify` stored the provenance in the metadata. It is now in the training notes.
    (expected_header.get("metadata") or {}).pop("origin", None)
    assert_contains(read_header(actual_path), expected_header)


def iter_layer_descriptions(value):
    if isinstance(value, dict) and "layer" in value:
        yield value
        yield from iter_layer_descriptions([*value["arguments"], *value["options"].values()])
    elif isinstance(value, list):
        for item in value:
            yield from iter_layer_descriptions(item)


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.fixture
def restored_state_path(monkeypatch, tmp_path):
    """The file to which a trainer saves its state immediately after it restores a checkpoint."""
    path, restore = tmp_path / "restored.safetensors", deep.Trainer.restore

    def restore_and_save(trainer, checkpoint):
        notes = restore(trainer, checkpoint)
        trainer.save(path, notes)
        return notes

    monkeypatch.setattr(deep.Trainer, "restore", restore_and_save)
    return path


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_gives_released_outputs(name):
    results = load_file(FIXTURES / "layers/results.safetensors")
    net, x = deep.load(FIXTURES / f"layers/{name}.safetensors"), results[f"{name}/input"]

    def assert_output(actual, key):
        np.testing.assert_allclose(actual, results[f"{name}/{key}"], rtol=1e-4, atol=1e-5)

    assert net.metadata == {"name": name}
    assert_output(net.predict(x), "output")
    assert_output(net(x, training=True), "training_output")  # Depends on `chance`.
    assert_output(net.predict(x), "updated_output")  # Depends on `momentum`.


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_is_saved_again_without_loss(name, tmp_path):
    path = FIXTURES / f"layers/{name}.safetensors"
    deep.load(path).save(tmp_path / path.name)
    assert_same_content(tmp_path / path.name, path)


@pytest.mark.parametrize("class_name", SIGNATURES)
def test_models_cover_each_released_keyword_with_non_default_value(class_name):
    defaults = SIGNATURES[class_name]
    nets = [read_header(FIXTURES / f"layers/{name}.safetensors")["net"] for name in MODEL_NAMES]
    assert any(
        layer["layer"] == class_name
        and all(layer["options"].get(key, default) != default for key, default in defaults.items())
        for layer in iter_layer_descriptions(nets)
    )


@pytest.mark.parametrize("class_name", [name for name in SIGNATURES if SIGNATURES[name]])
def test_constructor_keeps_released_keyword_order_and_defaults(class_name):
    # A file stores only the arguments that were passed, and stores positional ones by index.
    actual = [
        (name, "required" if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(
            getattr(deep, class_name).__init__
        ).parameters.items()
        if name != "self" and parameter.kind is not parameter.VAR_POSITIONAL
    ]
    expected = list(SIGNATURES[class_name].items())
    assert actual[: len(expected)] == expected


@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
def test_fit_resumes_released_checkpoint(name, tmp_path, restored_state_path):
    released, results = (
        FIXTURES / f"fit/{name}.checkpoint",
        load_file(FIXTURES / "fit/results.safetensors"),
    )
    net = deep.Sequential(
        deep.Dense(3, 4, bias=False), deep.BatchNorm(4), deep.Dropout(0.25), deep.Dense(4, 2)
    ).astype(np.float64)
    history = net.fit(
        results["x"],
        results["y"],
        loss=deep.CrossEntropy(),
        optimizer=deep.SGD(0.05, momentum=0.9) if name == "SGD" else getattr(deep, name)(0.05),
        epochs=4,
        batch_size=8,
        validation=0.2,
        metric=deep.accuracy,
        patience=5,
        checkpoint=shutil.copy(released, tmp_path),
        resume=True,
    )
    assert_same_content(restored_state_path, released)
    stored_history = read_header(released)["training"]["notes"]["history"]
    assert {field: getattr(history, field)[:2] for field in stored_history} == stored_history
    np.testing.assert_allclose(history.loss, results[f"{name}/loss"], rtol=1e-6)
    np.testing.assert_allclose(net.predict(results["x"]), results[f"{name}/output"], atol=1e-6)


def test_train_command_resumes_released_checkpoint(
    cli, tmp_path, monkeypatch, restored_state_path, caplog
):
    monkeypatch.chdir(copy_fixture("train", tmp_path))
    command = (
        "train images targets -o model.safetensors --from start.safetensors --steps 5 "
        "--holdout 1 --no-turns --no-recolour --resume --seed"
    )
    rejected = cli(*command.split(), 8)
    assert rejected.status and "--seed" in rejected.err
    restored_state_path.unlink(missing_ok=True)
    assert cli(*command.split(), 7).status == 0 and not caplog.records
    assert_same_content(restored_state_path, FIXTURES / "train" / EDGE_CHECKPOINT)


def test_train_edges_restores_each_progress_field(tmp_path, monkeypatch):
    directory, batch_losses, snapshots = copy_fixture("train", tmp_path), [], []
    step = deep.Trainer.step

    def step_and_record_loss(*arguments):
        batch_losses.append(step(*arguments))
        return batch_losses[-1]

    monkeypatch.setattr(deep.Trainer, "step", step_and_record_loss)
    train_edges(
        Examples.read(directory / "images", directory / "targets", 1),
        directory / "model.safetensors",
        steps=5,
        start=directory / "start.safetensors",
        turns=False,
        recolour=False,
        seed=7,
        resume=True,
        on_step=lambda progress: snapshots.append(asdict(progress)),
    )
    stored = read_header(FIXTURES / "train" / EDGE_CHECKPOINT)["training"]["notes"]
    assert stored.keys() == {"origin", "done", "steps", "seconds", "loss", "scores", "notes"}
    assert (stored["steps"], stored["done"], stored["seconds"]) == (3, 0.6, 3000)
    progress, _ = snapshots  # The state after steps 4 and 5.
    assert (progress["steps"], progress["done"]) == (4, pytest.approx(0.8))
    assert progress["seconds"] >= stored["seconds"]
    assert progress["loss"] == pytest.approx((3 * stored["loss"] + batch_losses[0]) / 4)
    assert list(map(list, progress["scores"])) == stored["scores"]
    assert progress["notes"] == stored["notes"]


def test_trained_network_is_saved_again_without_loss(tmp_path):
    path = FIXTURES / "train/model.safetensors"
    save_network(load_network(path), tmp_path / path.name)
    assert_same_content(tmp_path / path.name, path)


def test_architecture_keeps_digest_that_checkpoints_store():
    architecture = Architecture({2: (2, (1,)), 4: (2, ())}, {2: (2, ())})
    assert make_provenance({"--from": architecture}) == {"--from": "#02fa9a26938a45fb"}


def test_classify_command_resumes_released_checkpoint(
    cli, tmp_path, monkeypatch, restored_state_path, caplog
):
    def build_layers(size, class_count):
        return [deep.GlobalAvgPool2d(), deep.Dense(3, class_count)]

    # The checkpoint of a built-in network would take over a megabyte.
    monkeypatch.setitem(PRESETS, "dense", Preset(build_layers, 3, 0.5))
    monkeypatch.chdir(copy_fixture("classify", tmp_path))
    command = (
        "classify train images -o model.safetensors --network dense --epochs 4 --size 16 "
        "--flip --range 0 250 --resume --seed"
    )
    rejected = cli(*command.split(), 8)
    assert rejected.status and "--seed" in rejected.err
    assert cli(*command.split(), 7).status == 0 and not caplog.records
    assert_same_content(restored_state_path, FIXTURES / "classify/model.safetensors.checkpoint")
    actual, expected = load_file("model.safetensors"), load_file("finished.safetensors")
    for name, tensor in expected.items():
        np.testing.assert_allclose(actual[name], tensor, atol=1e-4)
    assert_contains(
        read_header("model.safetensors")["metadata"],
        read_header("finished.safetensors")["metadata"],
    )


def test_classifier_gives_released_probabilities(cli):
    directory = FIXTURES / "classify"
    result = cli(
        "classify",
        "predict",
        directory / "finished.safetensors",
        directory / "images/val",
        "--json",
    )
    predictions = json.loads(result.out)["images"]
    assert [prediction["class"] for prediction in predictions] == ["blue", "red"]
    probabilities = [prediction["probability"] for prediction in predictions]
    assert probabilities == pytest.approx([0.5154, 0.7261], abs=2e-4)


def test_batch_resumes_from_released_journal(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cenn, "__version__", "0.2.0")  # A journal is valid for one version.
    monkeypatch.chdir(copy_fixture("batch", tmp_path))
    result_path = Path("results/0.png")
    modified_time, released_result = result_path.stat().st_mtime_ns, result_path.read_bytes()

    def resume_batch(white=250):
        template = FIXTURES / "template.json"
        return cli("run", template, "images", "-o", "results", "--resume", "--range", 0, white)

    rejected = resume_batch(white=200)  # Uses the stored settings.
    assert rejected.status and "--range" in rejected.err
    verified = resume_batch()
    assert verified.status == 0 and result_path.stat().st_mtime_ns == modified_time
    result_path.write_bytes(released_result + b"\0")  # Differs from the stored size.
    unverified = resume_batch()
    assert unverified.status == 0 and "check" in unverified.err and "check" not in verified.err
    shutil.copy(FIXTURES / "train/images/1.png", "images/0.png")  # Differs from the stored digest.
    rejected = resume_batch()
    assert rejected.status and "0.png" in rejected.err
