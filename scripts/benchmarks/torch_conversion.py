"""Convert a `deep` network to a channels-last PyTorch module with the same weights."""

from collections.abc import Callable

import torch
from torch import nn

import deep
from cenn.typing import Array
from deep.layers.cascade import Cascade


class FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor], *submodules: nn.Module) -> None:  # type: ignore[explicit-any]
        super().__init__()
        self.function, self.submodules = function, nn.ModuleList(submodules)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *self.submodules)


def to_torch(x: Array) -> torch.Tensor:
    """Return a tensor view of `x`. Images get shape (N, C, H, W) with channels-last strides."""
    return torch.from_numpy(x).permute(0, 3, 1, 2) if x.ndim == 4 else torch.from_numpy(x)


def make_torch_module(network: deep.Layer, has_spatial_axes: bool) -> nn.Module:
    module = _convert_layer(network, has_spatial_axes).to(getattr(torch, network.dtype.name))
    module = module.to(memory_format=torch.channels_last)
    with torch.no_grad():
        for array, parameter in zip(
            to_torch_layout(network, "value"), get_trainable_parameters(module), strict=True
        ):
            parameter.copy_(torch.from_numpy(array))
    return module


def get_trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def to_torch_layout(network: deep.Layer, attribute: str) -> list[Array]:
    """Return `attribute` (value or grad) of each parameter, in PyTorch's order and shape."""
    arrays, hidden_sizes = [], {}
    for _, layer in network.named_layers():
        if isinstance(layer, deep.LSTM | deep.RNN):
            hidden_sizes[layer.weight] = layer.hidden
    for parameter in network.parameters():
        array = getattr(parameter, attribute)
        if hidden_size := hidden_sizes.get(parameter):
            arrays += [array[hidden_size:].T, array[:hidden_size].T]
        else:
            arrays.append(array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T)
    return arrays


def _convert_layer(layer: deep.Layer, has_spatial_axes: bool) -> nn.Module:
    positional, keywords = layer.arguments
    keywords = {name: value for name, value in keywords.items() if name != "initial"}
    match layer:
        case Cascade():
            modules = []
            for sublayer in layer.layers:
                modules.append(_convert_layer(sublayer, has_spatial_axes))
                has_spatial_axes &= not isinstance(sublayer, deep.Flatten | deep.GlobalAvgPool2d)
            return nn.Sequential(*modules)
        case deep.Residual():
            paths = (
                _convert_layer(layer.body, has_spatial_axes),
                _convert_layer(layer.shortcut, has_spatial_axes),
            )
            return FunctionModule(lambda x, body, shortcut: body(x).add_(shortcut(x)), *paths)
        case deep.Parallel():
            branches = (_convert_layer(branch, has_spatial_axes) for branch in layer.branches)
            return FunctionModule(
                lambda x, *submodules: torch.cat([submodule(x) for submodule in submodules], 1),
                *branches,
            )
        case deep.LSTM() | deep.RNN():
            cell = getattr(nn, type(layer).__name__)(layer.inputs, layer.hidden, batch_first=True)
            cell.bias_hh_l0.requires_grad_(False).zero_()
            steps = slice(None) if layer.sequences else -1
            return FunctionModule(lambda x, cell: cell(x)[0][:, steps], cell)
        case deep.BatchNorm() if has_spatial_axes:
            return nn.BatchNorm2d(layer.channels)
        case deep.BatchNorm():
            norm = nn.BatchNorm1d(layer.channels)
            return FunctionModule(lambda x, norm: norm(x.flatten(0, -2)).view(x.shape), norm)
        case deep.Flatten() if has_spatial_axes:
            return FunctionModule(lambda x: x.permute(0, 2, 3, 1).flatten(1))
        case deep.GlobalAvgPool2d():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case deep.AvgPool2d():
            return nn.AvgPool2d(*positional, **keywords, count_include_pad=False)
        case deep.Upsample():
            return nn.Upsample(scale_factor=layer.scale, mode=keywords.get("mode", "bilinear"))
        case deep.ReLU():
            return nn.ReLU(inplace=True)
        case deep.Softmax():
            return nn.Softmax(1 if has_spatial_axes else -1)
    name = type(layer).__name__
    module_class = getattr(nn, {"Dense": "Linear", "Saturation": "Hardtanh"}.get(name, name))
    return module_class(*positional, **keywords)
