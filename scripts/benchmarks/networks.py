"""Time training and inference of `deep` against PyTorch: python networks.py [NETWORK...]"""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from timing import Job, format_duration, print_table, time_jobs

import deep
from cenn.typing import FloatArray, IntArray
from deep import LSTM, BatchNorm, Conv2d, Dense, MaxPool2d, ReLU, Sequential

CLASS_COUNT = 10


class Case(NamedTuple):
    make_network: Callable[[], Sequential]
    sample_shape: tuple[int, ...]
    batch_size: int
    step_count: int  # Per call of `fit`.


def make_small_cnn(*widths: int) -> Sequential:
    layers: list[deep.Layer] = []
    for inputs, outputs in pairwise((3, *widths)):
        layers += [Conv2d(inputs, outputs, 3, padding=1), ReLU(), MaxPool2d(2)]
    head = (
        deep.Flatten(),
        Dense(16 * widths[-1], 128),
        ReLU(),
        deep.Dropout(0.4),
        Dense(128, CLASS_COUNT),
    )
    return Sequential(*layers, *head)


def make_residual_cnn(*widths: int) -> Sequential:
    def make_conv_block(inputs: int, outputs: int) -> list[deep.Layer]:
        return [Conv2d(inputs, outputs, 3, padding=1, bias=False), BatchNorm(outputs)]

    layers = [*make_conv_block(3, widths[0]), ReLU()]
    for inputs, width in pairwise(widths):
        block = deep.Residual(
            *make_conv_block(width, width), ReLU(), *make_conv_block(width, width)
        )
        layers += [*make_conv_block(inputs, width), ReLU(), MaxPool2d(2), block, ReLU()]
    return Sequential(*layers, deep.GlobalAvgPool2d(), Dense(widths[-1], CLASS_COUNT))


def make_lstm(inputs: int, *widths: int) -> Sequential:
    sizes = inputs, *widths
    layers = [LSTM(sizes[i], width, i < len(widths) - 1) for i, width in enumerate(widths)]
    return Sequential(*layers, Dense(widths[-1], CLASS_COUNT))


def make_dense_network() -> Sequential:
    return Sequential(Dense(784, 256), ReLU(), Dense(256, 256), ReLU(), Dense(256, CLASS_COUNT))


CASES = {
    "lenet": Case(deep.lenet, (32, 32, 1), 64, 16),
    "cnn-32-64-64": Case(lambda: make_small_cnn(32, 64, 64), (32, 32, 3), 128, 8),
    "cnn-20-36-50": Case(lambda: make_small_cnn(20, 36, 50), (32, 32, 3), 64, 8),
    "residual-32-64-128": Case(lambda: make_residual_cnn(32, 64, 128), (32, 32, 3), 64, 4),
    "vgg-16-half": Case(lambda: deep.vgg(CLASS_COUNT, size=64, width=0.5), (64, 64, 3), 16, 4),
    "resnet-50-half": Case(lambda: deep.resnet(CLASS_COUNT, width=0.5), (128, 128, 3), 16, 4),
    "googlenet-half": Case(lambda: deep.googlenet(CLASS_COUNT, width=0.5), (128, 128, 3), 16, 4),
    "lstm-64": Case(lambda: make_lstm(1, 64), (50, 1), 32, 16),
    "lstm-100-50": Case(lambda: make_lstm(7, 100, 50), (60, 7), 50, 8),
    "lstm-256-256": Case(lambda: make_lstm(32, 256, 256), (50, 32), 64, 4),
    "lstm-512": Case(lambda: make_lstm(128, 512), (50, 128), 64, 4),
    "dense-256-256": Case(make_dense_network, (784,), 128, 32),
}
JOB_NAMES = ("fit", "predict", "predict one", "step")


def make_data(case: Case) -> tuple[FloatArray, IntArray]:
    rng, sample_count = np.random.default_rng(0), case.batch_size * case.step_count
    return rng.standard_normal((sample_count, *case.sample_shape), np.float32), rng.integers(
        CLASS_COUNT, size=sample_count
    )


def make_deep_jobs(case: Case) -> list[Job]:
    network, (x, y) = case.make_network(), make_data(case)
    settings = {
        "loss": deep.CrossEntropy(),
        "optimizer": deep.Adam(1e-5),
        "batch_size": case.batch_size,
    }
    get_predictor = cache(network.compile)
    get_trainer = cache(
        lambda: deep.Trainer(case.make_network(), deep.CrossEntropy(), deep.Adam(1e-5))
    )
    return [
        lambda: network.fit(x, y, **settings),
        lambda: network.predict(x, case.batch_size),
        lambda: get_predictor().predict(x[:1]),
        lambda: get_trainer().step(x[: case.batch_size], y[: case.batch_size]),
    ]


def make_torch_jobs(case: Case) -> list[Job]:
    import torch
    from torch_conversion import get_trainable_parameters, make_torch_module, to_torch

    torch.set_flush_denormal(True)
    network = make_torch_module(case.make_network().initialize(), len(case.sample_shape) == 3)
    (x, y) = map(to_torch, make_data(case))
    optimizer = torch.optim.Adam(get_trainable_parameters(network), 1e-5, fused=True)
    batches = list(zip(x.split(case.batch_size), y.split(case.batch_size), strict=True))

    def train_steps(step_count: int = case.step_count) -> None:
        network.train()
        for batch, labels in batches[:step_count]:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(batch), labels).backward()
            optimizer.step()

    @torch.inference_mode()
    def predict_batches(samples: torch.Tensor) -> None:
        if network.training:
            network.eval()
        for batch in samples.split(case.batch_size):
            network(batch)

    return [
        train_steps,
        lambda: predict_batches(x),
        lambda: predict_batches(x[:1]),
        lambda: train_steps(1),
    ]


def compare_with_torch(names: list[str]) -> Iterator[list[str]]:
    for name in names:
        case, columns = CASES[name], []
        for job_name, deep_job, torch_job in zip(
            JOB_NAMES, make_deep_jobs(case), make_torch_jobs(case), strict=True
        ):
            durations = time_jobs({"deep": deep_job, "torch": torch_job}, seconds=0.9)
            batch_count = case.step_count if job_name in ("fit", "predict") else 1
            pair = " / ".join(
                format_duration(seconds / batch_count) for seconds in durations.values()
            )
            columns.append(f"{pair} = **{durations['torch'] / durations['deep']:.1f}x**")
        yield [name, "×".join(map(str, (case.batch_size, *case.sample_shape))), *columns]


def main(names: list[str] | None = None) -> None:
    titles = "A step of a short fit", "Predicting a batch", "Predicting one sample", "A later step"
    print_table(
        ["Network (deep / PyTorch)", "Batch", *titles], compare_with_torch(names or list(CASES))
    )


if __name__ == "__main__":
    main(sys.argv[1:])
