"""The block of convolution, batch norm and ReLU from which every model is built."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from dcnn.layers.notation import LayerSpec
from dcnn.ops.batch_norm_relu.function import batch_norm_relu, can_fuse
from dcnn.ops.dispatch import has_hooks


class ConvBlock(nn.Module):
    """A convolution of any kind, batch norm or `nn.Identity`, and ReLU."""

    def __init__(self, conv: nn.Module, bn: nn.BatchNorm2d | nn.Identity) -> None:
        super().__init__()
        self.conv, self.bn, self.act = conv, bn, nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(x)
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips the branch only in this form.
            if isinstance(self.bn, nn.BatchNorm2d) and can_fuse(y, self.bn, self.act):
                return batch_norm_relu(y, self.bn, allow_inplace=y is not x and not has_hooks(self.conv))
        return self.act(self.bn(y))

    def reparameterize(self) -> None:
        """Fold batch norm into a plain convolution. `timm.utils.reparameterize_model` calls this."""
        # The other kinds end in a maximum, which does not commute with a negative scale.
        if type(self.conv) is nn.Conv2d and isinstance(self.bn, nn.BatchNorm2d):
            self.conv, self.bn = fuse_conv_bn_eval(self.conv.eval(), self.bn.eval()), nn.Identity()


@dataclass(frozen=True)
class BlockConfig:
    """The settings shared by all blocks of a network. Without batch norm, the convolutions have a bias."""

    batch_norm: bool = True
    padded: bool = True
    eps: float = 1e-5
    device: torch.device | str | None = None
    dtype: torch.dtype | None = None

    @property
    def factory_kwargs(self) -> dict[str, Any]:
        return {"device": self.device, "dtype": self.dtype}

    def get_padding(self, spec: LayerSpec) -> int:
        return spec.kernel_size // 2 if self.padded else 0

    def create_block(self, in_channels: int, spec: LayerSpec, **conv_kwargs: Any) -> ConvBlock:
        conv_kwargs |= {"padding": self.get_padding(spec), "bias": not self.batch_norm}
        conv = spec.create_layer(in_channels, **conv_kwargs, **self.factory_kwargs)
        nn.init.xavier_uniform_(conv.get_parameter("weight"))
        if not self.batch_norm:
            return ConvBlock(conv, nn.Identity())
        return ConvBlock(conv, nn.BatchNorm2d(spec.out_channels, self.eps, **self.factory_kwargs))
