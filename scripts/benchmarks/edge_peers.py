"""Peers for the edge benchmarks: our networks in ONNX Runtime, and PiDiNet-tiny."""

import onnxruntime
import torch
from openvino_peer import Runner
from torch import Tensor, nn
from torch.nn import functional

from cenn.kernels.runtime.threads import get_worker_count
from cenn.typing import FloatArray


def make_onnx_runtime_runner(model: bytes, batch: FloatArray) -> Runner:
    """Return a function that runs `model` on `batch`, optimised for the shape of `batch`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_worker_count()
    # Threads that keep spinning would slow down the job that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, size in zip("NCHW", batch.shape, strict=True):
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(model, options)
    return lambda: session.run(None, {"image": batch})[0]


class PiDiNetTiny(nn.Module):
    """The layers of PiDiNet-tiny (Su and others, 2021), with random weights.

    This is the inference form, with pixel differences reparameterised as plain convolutions.
    """

    def __init__(self) -> None:
        super().__init__()
        widths = 20, 40, 80, 80
        entry_layers = [
            nn.Conv2d(3, 20, 3, padding=1, bias=False),
            *map(Block, widths, widths[1:], strict=False),
        ]
        for block in entry_layers[1:]:
            block.add_downsampling()
        self.scales = nn.ModuleList(
            nn.Sequential(entry_layer, *(Block(width, width, size) for size in (3, 5, 3)))
            for entry_layer, width in zip(entry_layers, widths, strict=True)
        )
        self.side_outputs = nn.ModuleList(map(SideOutput, widths))
        self.fusion = nn.Conv2d(4, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        x, maps = image, []
        for scale, side_output in zip(self.scales, self.side_outputs, strict=True):
            x = scale(x)
            maps.append(functional.interpolate(side_output(x), image.shape[2:], mode="bilinear"))
        return self.fusion(torch.cat(maps, 1)).sigmoid()


class Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, size: int = 3) -> None:
        super().__init__()
        self.pool, self.shortcut = nn.Identity(), nn.Identity()
        self.depthwise = nn.Conv2d(
            in_channels, in_channels, size, padding="same", groups=in_channels, bias=False
        )
        self.pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=False)

    def add_downsampling(self) -> None:
        self.pool = nn.MaxPool2d(2)
        self.shortcut = nn.Conv2d(self.pointwise.in_channels, self.pointwise.out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(x)
        return self.pointwise(self.depthwise(x).relu_()).add_(self.shortcut(x))


class SideOutput(nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.reduction, self.readout = nn.Conv2d(in_channels, 8, 1), nn.Conv2d(8, 1, 1)
        self.dilated = nn.ModuleList(
            nn.Conv2d(8, 8, 3, padding=dilation, dilation=dilation, bias=False)
            for dilation in (5, 7, 9, 11)
        )
        self.attention = nn.Sequential(
            nn.ReLU(), nn.Conv2d(8, 4, 1), nn.Conv2d(4, 1, 3, padding=1, bias=False), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduction(x.relu())
        first, *others = (layer(x) for layer in self.dilated)
        x = sum(others, first)
        return self.readout(x * self.attention(x))
