"""A max-pooling layer that uses dcnn's kernels. GoogLeNet has thirteen pools, most of them overlapping."""

from timm.layers import register_notrace_module
from torch import Tensor, nn

from dcnn.ops.max_pool.function import max_pool2d


@register_notrace_module
class MaxPool(nn.Module):
    """Equivalent to `nn.MaxPool2d` with a square window and `ceil_mode=True`."""

    def __init__(self, kernel_size: int, stride: int, padding: int = 0) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding

    def forward(self, x: Tensor) -> Tensor:
        return max_pool2d(x, self.kernel_size, self.stride, self.padding)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
