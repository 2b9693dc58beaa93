"""Parameter counts and multiply-adds of a network."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from dcnn.errors import UserError
from dcnn.layers.double_conv import DoubleConv2d
from dcnn.layers.rotation import ROTATION_COUNT, RotationConv2d
from dcnn.models.factory import Architecture
from dcnn.ops.double_conv.geometry import Geometry

WeightShapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Complexity:
    """The size of a network, and the multiply-adds of its convolutions and matrix products for one image.

    Attributes:
        parameters: All parameters, including those of auxiliary heads.
        macs: Multiply-adds if every window of a meta filter is applied as a filter of its own.
        shared_macs: Multiply-adds if each tap of a meta filter is applied once per output pixel.
    """

    parameters: int | None = None
    macs: int | None = None
    shared_macs: int | None = None


def get_weight_shapes(state_dict: Mapping[str, object]) -> WeightShapes:
    return {name: tuple(value.shape) for name, value in state_dict.items() if isinstance(value, Tensor)}


def measure_complexity(
    architecture: Architecture, input_shape: tuple[int, int, int], expected_shapes: WeightShapes | None = None
) -> Complexity:
    """Count on the meta device, for an image of `input_shape` (channels, height, width).

    Raises:
        UserError: If the network cannot be built or run without real values, or if its state dict does
            not have the `expected_shapes`.
    """
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            network = architecture.create().eval()
            if expected_shapes is not None and get_weight_shapes(network.state_dict()) != expected_shapes:
                raise UserError(f"The code of {architecture.name} builds other layers than were trained.")
            return _measure_network(network, torch.empty(1, *input_shape))
    except (RuntimeError, TypeError) as error:
        raise UserError(f"{architecture.name} does not run on the meta device: {error}") from error


def _measure_network(network: nn.Module, image: Tensor) -> Complexity:
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    saved_macs: list[int] = []
    for layer in network.modules():
        if isinstance(layer, DoubleConv2d | RotationConv2d):
            layer.register_forward_hook(
                lambda layer, _, output: saved_macs.append(_count_saved_macs(layer, output))
            )
    with FlopCounterMode(display=False) as counter:
        network(image)
    macs = counter.get_total_flops() // 2
    return Complexity(parameter_count, macs, macs - sum(saved_macs))


def _count_saved_macs(layer: nn.Module, output: Tensor) -> int:
    """Return how many multiply-adds the shared taps save over the expanded form in this call."""
    assert isinstance(layer, DoubleConv2d | RotationConv2d)
    filter_count, channel_count, *meta_size = layer.weight.shape
    geometry = Geometry.from_sizes(meta_size, layer.kernel_size, layer.pool_size, (0, 0))
    if isinstance(layer, DoubleConv2d):
        geometry = replace(geometry, stride=layer.stride, dilation=layer.dilation, conv_groups=layer.groups)
    saved_tap_count = geometry.expanded_product_count - geometry.product_count
    rotation_count = ROTATION_COUNT if isinstance(layer, RotationConv2d) else 1
    pixel_count = math.prod(output.shape) // layer.out_channels
    return pixel_count * rotation_count * filter_count * channel_count * saved_tap_count
