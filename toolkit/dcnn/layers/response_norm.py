"""Local response normalization (Krizhevsky et al., 2012), with GoogLeNet's constants."""

import torch.nn.functional as F
from timm.layers import register_notrace_module
from torch import Tensor, nn


@register_notrace_module
class ResponseNorm(nn.Module):
    """`nn.LocalResponseNorm(5, alpha=1e-4, beta=0.75)`, but deterministic on CUDA, and channels-last."""

    def forward(self, x: Tensor) -> Tensor:
        channel_count = x.shape[1]
        # Scaled before squaring, which would otherwise overflow float16.
        squares = F.pad((x * (1e-4 / 5) ** 0.5).square(), [0, 0, 0, 0, 2, 2])
        pair_sums = squares[:, 1:] + squares[:, :-1]
        window_sums = pair_sums[:, :channel_count] + pair_sums[:, 2:-1] + squares[:, 4:]
        inverse_root = (1 + window_sums).rsqrt()
        return (x * inverse_root * inverse_root.sqrt()).to(x.dtype)
