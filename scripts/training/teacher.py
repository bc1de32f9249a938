"""The outline teacher: a small head, trained on BSDS500, over frozen SAM 2.1 features."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch.nn import functional
from transformers import Sam2Model

from cenn.files.atomic import atomic_path
from cenn.typing import Array, FloatArray

BACKBONE = "facebook/sam2.1-hiera-tiny"
EDGE_WEIGHT = 16
FEATURE_COUNT = 64  # The number of principal components that the student predicts.
_STAGE_CHANNELS, _HEAD_CHANNELS = (96, 192, 384, 768), (32, 64, 96, 96)
_BACKBONE_STRIDE, _CROP_SIZE, _BATCH_SIZE = 32, 192, 6
# bfloat16 halves the time on a CPU with native support, and is several times slower on others.
_DTYPE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32

# An image and the outputs of the backbone's four stages, each (N, channels, rows, columns).
type View = list[Tensor]


class Backbone:
    def __init__(self) -> None:
        self._network = (
            Sam2Model.from_pretrained(BACKBONE).vision_encoder.backbone.eval().to(_DTYPE)
        )

    @torch.no_grad()
    def __call__(self, image: Array) -> View:
        """Return the view of the uint8 RGB `image`, padded to a multiple of the backbone stride."""
        standardized = (pad_to_stride(image) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        pixels = torch.from_numpy(standardized)[None].to(_DTYPE).permute(0, 3, 1, 2)
        stages = self._network(pixels).intermediate_hidden_states
        normalized = (
            functional.layer_norm(feature_map, feature_map.shape[3:]) for feature_map in stages
        )
        return [pixels, *(feature_map.permute(0, 3, 1, 2) for feature_map in normalized)]


class Head(nn.Module):
    """A top-down decoder that sums the stages, and adds image features at stride 2."""

    def __init__(self) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.Dropout2d(0.15), nn.Conv2d(stage, width, 1))
            for stage, width in zip(_STAGE_CHANNELS, _HEAD_CHANNELS, strict=True)
        )
        self.upward = nn.ModuleList(
            map(_make_convolution, _HEAD_CHANNELS, (16, *_HEAD_CHANNELS[:-1]), strict=False)
        )
        self.detail = nn.Sequential(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), _make_convolution(16, 16))
        self.edges = nn.Sequential(_make_convolution(16, 16), nn.Conv2d(16, 1, 3, padding=1))
        joined = _STAGE_CHANNELS[2] + _STAGE_CHANNELS[3] + _HEAD_CHANNELS[1]
        self.register_buffer("mean", torch.zeros(joined))
        self.register_buffer("axes", torch.zeros(joined, FEATURE_COUNT))

    def forward(self, view: View) -> tuple[Tensor, Tensor]:
        """Return per-pixel logits, and the concatenated features at stride 16, channels last."""
        pixels, *stages = view
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.bfloat16 == _DTYPE):
            context, decoded = 0, {}
            for index in reversed(range(len(stages))):
                joined = functional.relu(self.lateral[index](stages[index]) + context)
                decoded[index] = self.upward[index](joined)
                context = _upsample(decoded[index])
            logits = _upsample(self.edges(self.detail(pixels) + context))
            features = torch.cat([stages[2], _upsample(stages[3]), decoded[2]], dim=1)
        return logits[:, 0].float(), features.permute(0, 2, 3, 1).float()

    @torch.no_grad()
    def predict_labels(self, view: View) -> tuple[FloatArray, FloatArray]:
        """Return per-pixel edge probabilities for `view`, and the features to distil."""
        logits, features = self(view)
        probabilities = torch.sigmoid(logits[0] - math.log(EDGE_WEIGHT))
        return probabilities.numpy(), ((features[0] - self.mean) @ self.axes).numpy()

    def save(self, path: Path) -> None:
        with atomic_path(path) as temporary_path:
            save_model(self.to(memory_format=torch.contiguous_format), str(temporary_path))

    @classmethod
    def load(cls, path: Path) -> Head:
        head = cls()
        load_model(head, path)
        return head.to(memory_format=torch.channels_last).eval()


def train_head(views: Sequence[View], targets: Sequence[FloatArray], steps: int) -> Head:
    """Fit a head to `targets`, the fraction of annotators who marked each pixel of `views`."""
    torch.manual_seed(0)
    rng, head = np.random.default_rng(0), Head().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.1)
    examples = [
        [torch.from_numpy(pad_to_stride(target))[None, None], *view]
        for view, target in zip(views, targets, strict=True)
    ]
    for _ in range(steps):
        crops = [
            _sample_crop(examples[index], rng) for index in rng.choice(len(examples), _BATCH_SIZE)
        ]
        target, *view = map(torch.cat, zip(*crops, strict=True))
        loss = functional.binary_cross_entropy_with_logits(
            head(view)[0], target[:, 0], pos_weight=torch.tensor(EDGE_WEIGHT)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    _fit_principal_axes(head.eval(), views[::5])
    return head


def pad_to_stride(image: Array) -> Array:
    margins = [(0, -size % _BACKBONE_STRIDE) for size in image.shape[:2]] + [(0, 0)] * (
        image.ndim - 2
    )
    return np.pad(image, margins, "symmetric")


@torch.no_grad()
def _fit_principal_axes(head: Head, views: Sequence[View]) -> None:
    """Set `head.axes` by PCA, giving equal variance to the two stages and the head's layer."""
    cells = torch.cat([head(view)[1].flatten(0, 2) for view in views])
    head.mean = cells.mean(dim=0)
    parts = (cells - head.mean).split(
        [_STAGE_CHANNELS[2], _STAGE_CHANNELS[3], _HEAD_CHANNELS[1]], dim=1
    )
    scales = torch.cat([part.var(dim=0).sum().rsqrt().expand(part.shape[1]) for part in parts])
    variances, axes = torch.linalg.eigh(torch.cov((cells * scales).T))
    # Partial whitening prevents the first few components from dominating the loss.
    deviations = variances[-FEATURE_COUNT:] ** 0.25
    axes = (
        scales[:, None] * axes[:, -FEATURE_COUNT:] / deviations / deviations.square().mean().sqrt()
    )
    head.axes = axes.contiguous()


def _sample_crop(maps: list[Tensor], rng: np.random.Generator) -> list[Tensor]:
    """Crop one random square from all `maps`, of which the first has the image's resolution."""
    top, left = (
        rng.integers((size - _CROP_SIZE) // _BACKBONE_STRIDE + 1) * _BACKBONE_STRIDE
        for size in maps[0].shape[2:]
    )
    strides = [maps[0].shape[2] // feature_map.shape[2] for feature_map in maps]
    return [
        feature_map[:, :, top // stride :, left // stride :][
            :, :, : _CROP_SIZE // stride, : _CROP_SIZE // stride
        ]
        for feature_map, stride in zip(maps, strides, strict=True)
    ]


def _make_convolution(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU())


def _upsample(cells: Tensor) -> Tensor:
    return functional.interpolate(cells, scale_factor=2, mode="bilinear")
