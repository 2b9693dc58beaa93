"""Workarounds for faults in torch that some models meet during training."""

from functools import partial

from torch import Tensor, nn

# The number of float32 lanes in an AVX-512 vector.
MIN_SAFE_CHANNEL_COUNT = 16


def rewrite_strided_pointwise_convs(model: nn.Module) -> None:
    """Make each strided 1×1 convolution with few input channels subsample its input and use stride 1.

    The outputs and the state dict are unchanged. On the CPU with torch 2.14, the channels-last backward pass
    of the strided form corrupts the heap. The stems of FastViT and MobileOne contain such a layer.
    """
    for conv in model.modules():
        if (
            type(conv) is nn.Conv2d
            and conv.in_channels < MIN_SAFE_CHANNEL_COUNT
            and conv.kernel_size == (1, 1)
            and conv.padding == (0, 0)
            and conv.stride != (1, 1)
        ):
            conv.register_forward_pre_hook(partial(_subsample_input, conv.stride))
            conv.stride = (1, 1)


def _subsample_input(stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]
