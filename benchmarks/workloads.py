"""The workloads of the double convolution benchmarks, and their baseline, the expanded form."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.timing import BenchmarkResult, benchmark_interleaved, format_duration
from dcnn.layers.double_conv import DoubleConv2d
from dcnn.ops.double_conv.reference import expanded_double_conv2d

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
Call = Callable[[], object]


class LayerShape(NamedTuple):
    batch_size: int
    channel_count: int
    height: int
    width: int
    filter_count: int
    meta_size: int = 4
    kernel_size: int = 3
    pool_size: int = 2
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        name = f"DC-{self.filter_count}-{self.meta_size}-{self.kernel_size}-{self.pool_size}"
        options = [
            f", {option} {getattr(self, option)}"
            for option in ("stride", "groups")
            if getattr(self, option) > 1
        ]
        return f"`{name}` on {'×'.join(map(str, self[:4]))}{''.join(options)}"

    def build(self, device: str, dtype: torch.dtype) -> tuple[DoubleConv2d, Tensor]:
        """Return the layer and a random input, both channels-last."""
        pool_count = ((self.meta_size - self.kernel_size + 1) // self.pool_size) ** 2
        options = {
            name: getattr(self, name)
            for name in ("kernel_size", "stride", "groups", "meta_size", "pool_size")
        }
        output_channels = self.filter_count * pool_count
        layer = DoubleConv2d(
            self.channel_count, output_channels, padding=self.kernel_size // 2, bias=False, **options
        )
        x = torch.randn(self[:4], device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
        x.requires_grad_(self.channel_count not in (1, 3))  # A first layer's input needs no gradient.
        return layer.to(device, dtype, memory_format=torch.channels_last), x


class ExpandedConv2d(DoubleConv2d):
    def forward(self, x: Tensor) -> Tensor:
        sizes = (self.kernel_size, self.pool_size, self.stride, self.padding, self.dilation)
        return expanded_double_conv2d(x, self.weight, *map(list, sizes), self.groups)


def create_expanded_copy(model: nn.Module) -> nn.Module:
    """Return a copy whose double convolutions, which must have no bias, all use the expanded form."""
    baseline = copy.deepcopy(model)
    for module in baseline.modules():
        if isinstance(module, DoubleConv2d):
            assert module.bias is None
            module.__class__ = ExpandedConv2d
    return baseline


def compile_model(model: nn.Module) -> Any:
    # Past its limit of recompilations, torch.compile would silently hand back the eager model.
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, dynamic=False)


def compare_with_expanded(
    label: str, model: nn.Module, make_call: Callable[[nn.Module], Call]
) -> BenchmarkResult:
    """Time `model` run eagerly against the faster of its expanded form run eagerly and compiled."""
    baseline = create_expanded_copy(model)
    modules = {"dcnn": model, "eager": baseline, "compiled": compile_model(baseline)}
    times = benchmark_interleaved({name: make_call(module) for name, module in modules.items()})
    seconds, fastest = times.pop("dcnn"), min(times, key=times.__getitem__)
    return BenchmarkResult(
        label,
        format_duration(seconds),
        f"{format_duration(times[fastest])}, {fastest}",
        times[fastest] / seconds,
    )


def make_forward_backward(layer: nn.Module, x: Tensor) -> Call:
    inputs = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    grad = torch.randn_like(layer(x))
    return lambda: torch.autograd.grad(layer(x), inputs, grad)


def make_training_step(model: nn.Module, images: Tensor, dtype: torch.dtype) -> Call:
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3, momentum=0.9, fused=True)
    labels = torch.arange(len(images), device=images.device) % 2

    def run_step() -> None:
        with _create_autocast(images, dtype):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def make_inference(model: nn.Module, images: Tensor, dtype: torch.dtype) -> Call:
    model.eval()

    def predict() -> Tensor:
        with torch.no_grad(), _create_autocast(images, dtype):
            return model(images)

    return predict


def _create_autocast(images: Tensor, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32)


def count_saved_bytes(model: nn.Module, images: Tensor) -> int:
    """Count the bytes that autograd saves, each storage once, without the parameters."""
    bytes_by_address = {}

    def record_storage(tensor: Tensor) -> Tensor:
        bytes_by_address[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        model.train()(images)
    parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in bytes_by_address.items() if address not in parameter_addresses)
