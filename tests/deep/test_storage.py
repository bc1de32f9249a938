import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import deep
from cenn.errors import CennError
from deep import Conv2d, Dense, Sequential


@pytest.fixture
def path(tmp_path):
    Sequential(Dense(2, 3)).save(tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_model_round_trips_through_file(dtype, path, rng):
    shared, x = Conv2d(3, 3, (1, 3), padding=(0, 1)), rng.standard_normal((5, 4, 4, 3))
    net = Sequential(
        deep.Standardize(np.arange(3), np.float32(2)),
        deep.Residual(shared, deep.BatchNorm(3), shortcut=shared),
        deep.Parallel(deep.MaxPool2d((2, 2)), Sequential(deep.AvgPool2d(2), deep.ReLU())),
        deep.Flatten(),
        Dense(np.int64(24), 2),
    ).astype(dtype)
    net.metadata = {"classes": ["chat", "犬"]}
    net.fit(x, x[:, 0, 0, :2], loss=deep.MeanSquaredError())
    net.save(path)
    loaded = deep.load(path)
    assert loaded.metadata == net.metadata
    assert loaded.predict(x).dtype == dtype
    assert (loaded.predict(x) == net.predict(x)).all()


def make_layer_json(layer, *arguments):
    return json.dumps({"layer": layer, "arguments": arguments, "options": {}})


@pytest.mark.parametrize(
    ("header_update", "message"),
    [
        ({"version": "2"}, "version.*2"),
        ({"format": "pt"}, "not a model saved by deep"),
        ({"net": "{"}, "damaged"),
        ({"net": "7"}, "damaged"),
        ({"net": make_layer_json("system")}, "layer class system"),
        ({"net": make_layer_json("Dense", 10**9, 10**9)}, "requires a tensor weight of shape"),
        ({"net": make_layer_json("Dense")}, "damaged"),
    ],
)
def test_invalid_header_error_reports_path(header_update, message, path):
    with safe_open(path, "numpy") as file:
        header = file.metadata()
    save_file(load_file(path), path, header | header_update)
    with pytest.raises(CennError, match=f"net.safetensors: .*{message}"):
        deep.load(path)


def test_load_rejects_truncated_file(path):
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(CennError, match="damaged"):
            deep.load(path)


def test_failed_save_preserves_existing_file(path):
    net, original_bytes = Sequential(Dense(1, 1)), path.read_bytes()
    net.metadata["bad"] = object()
    with pytest.raises(CennError, match="not a JSON value"):
        net.save(path)
    assert path.read_bytes() == original_bytes


def test_checkpoint_preserves_non_contiguous_arrays(path):
    # safetensors copies `nbytes` from the data pointer, and ignores strides.
    trainer = deep.Trainer(Sequential(Dense(2, 3)), deep.MeanSquaredError(), deep.SGD())
    matrix = np.arange(12.0).reshape(3, 4)
    trainer.net[0].weight.value = matrix[:, :2].T
    trainer.extra_arrays = {"transposed": matrix.T, "strided": matrix[:, ::2]}
    trainer.save(path)
    saved = load_file(path)
    assert saved["layers.0.weight"].tolist() == matrix[:, :2].T.tolist()
    assert saved["kept/transposed"].tolist() == matrix.T.tolist()
    assert saved["kept/strided"].tolist() == matrix[:, ::2].tolist()


def test_restore_accepts_only_matching_checkpoint(path):
    def make_trainer(outputs, optimizer):
        return deep.Trainer(Sequential(Dense(2, outputs)), deep.MeanSquaredError(), optimizer)

    with pytest.raises(CennError, match="Expected a checkpoint, but got a model"):
        make_trainer(3, deep.Adam()).restore(path)
    make_trainer(3, deep.Adam()).save(path, notes=[1])
    assert make_trainer(3, deep.Adam()).restore(path) == [1]
    with pytest.raises(CennError, match="must be Adam, as in the checkpoint, but got SGD"):
        make_trainer(3, deep.SGD()).restore(path)
    with pytest.raises(CennError, match=r"weight of shape \(2, 4\)"):
        make_trainer(4, deep.Adam()).restore(path)
