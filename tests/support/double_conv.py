"""Random test cases, and the comparison of any path with Algorithm 1."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from dcnn.ops.double_conv.functional import double_conv2d


def run_algorithm_1(x, weight, kernel_size, pool_size, stride=1, padding=0, dilation=1, groups=1):
    filter_count, channel_count = weight.shape[:2]
    tap_count = channel_count * kernel_size[0] * kernel_size[1]
    identity = torch.eye(tap_count, dtype=weight.dtype, device=weight.device).view(
        tap_count, channel_count, *kernel_size
    )
    windows = F.conv2d(weight, identity)
    grid_size = windows.shape[2:]
    filters = windows.permute(0, 2, 3, 1).reshape(-1, channel_count, *kernel_size)
    responses = F.conv2d(x, filters, None, stride, padding, dilation, groups)
    batch_size, _, height, width = responses.shape
    grids = responses.permute(0, 2, 3, 1).reshape(batch_size * height * width, filter_count, *grid_size)
    pooled = F.max_pool2d(grids, pool_size).flatten(1)
    return pooled.view(batch_size, height, width, pooled.shape[1]).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class ConvTestCase:
    shape: tuple = (2, 16, 5, 6)
    filters: int = 16
    meta: tuple = (4, 4)
    kernel: tuple = (3, 3)
    pool: tuple = (2, 2)
    padding: tuple = (1, 1)
    stride: tuple = (1, 1)
    dilation: tuple = (1, 1)
    groups: int = 1

    @classmethod
    def sample_random(cls, seed, max_pool_count=2):
        """Return a case that the CPU kernels accept. Rows and columns differ in every respect."""
        rng = random.Random(seed)
        kernel = rng.randint(2, 4), rng.randint(1, 3)
        pool = rng.choice([(1, 1), (2, 2), (2, 2), (1, 2), (3, 2), (2, 1)])
        offset_counts = [s * rng.randint(1, max_pool_count) if s > 1 else 2 for s in pool]
        padding = rng.randint(0, 4), rng.randint(0, 2)
        size = [max(z - 2 * p, 1) + rng.choice([0, 1, 4, 22]) for z, p in zip(kernel, padding, strict=True)]
        shape = (rng.randint(1, 3), rng.choice([1, 2, 3, 7, 16, 24, 32, 80]), *size)
        meta_size = tuple(z + m - 1 for z, m in zip(kernel, offset_counts, strict=True))
        return cls(shape, rng.choice([1, 2, 3, 4, 10, 16, 48]), meta_size, kernel, pool, padding)

    def create_operands(self, dtype=torch.float32, device="cpu"):
        """Return small integers, so that every sum is exact in any order, and ties are common."""
        weight_shape = (self.filters, self.shape[1] // self.groups, *self.meta)
        return [
            make_integers(shape).to(device, dtype).requires_grad_() for shape in (self.shape, weight_shape)
        ]

    def run_op(self, x, weight):
        sizes = map(list, (self.kernel, self.pool, self.stride, self.padding, self.dilation))
        return double_conv2d(x, weight, None, *sizes, self.groups)

    def run_reference(self, x, weight):
        sizes = self.kernel, self.pool, self.stride, self.padding, self.dilation
        return run_algorithm_1(x, weight, *sizes, self.groups)


def make_integers(shape):
    return torch.randint(-1, 2, tuple(shape), generator=torch.Generator().manual_seed(sum(shape)))


def run_with_gradients(function, x, weight):
    y = function(x, weight)
    return y, *torch.autograd.grad(y, (x, weight), make_integers(y.shape).to(y))


def assert_equals_algorithm_1(case, dtype=torch.float32, device="cpu", function=None):
    """Assert that the output and both gradients are bit-identical, and return the output."""
    actual = run_with_gradients(function or case.run_op, *case.create_operands(dtype, device))
    expected = run_with_gradients(case.run_reference, *case.create_operands(torch.float64))
    for name, actual_value, expected_value in zip(
        ("y", "x.grad", "weight.grad"), actual, expected, strict=True
    ):
        assert actual_value.dtype == dtype
        assert torch.equal(actual_value.cpu(), expected_value.to(dtype)), f"{name} differs for {case}"
    return actual[0]


def has_kernel_node(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return any("dcnn_double_conv" in node.name() for node in nodes)
