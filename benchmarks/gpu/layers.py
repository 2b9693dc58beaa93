"""Single layers in bfloat16: every candidate algorithm, and the tuned layer against the expanded form."""

import math
from collections.abc import Iterator

import torch

from benchmarks.timing import format_header, format_row
from benchmarks.workloads import LayerShape, compile_model, create_expanded_copy, make_forward_backward
from dcnn.ops.double_conv.cuda.algorithms import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from dcnn.ops.double_conv.cuda.launch import get_problem
from dcnn.ops.double_conv.cuda.tuning import measure_candidates, measure_latency
from dcnn.ops.double_conv.geometry import Geometry

VGG_SHAPES = [
    LayerShape(32, channel_count, size, size, filter_count)
    for size, channel_count, filter_count in [
        (224, 3, 64),
        (224, 64, 64),
        (112, 64, 128),
        (112, 128, 128),
        (56, 128, 256),
        (56, 256, 256),
        (28, 256, 512),
        (28, 512, 512),
        (14, 512, 512),
    ]
]
CIFAR_SHAPES = [LayerShape(200, 128, 32, 32, 128), LayerShape(200, 128, 16, 16, 32, meta_size=6)]
# The tile configurations were not chosen for these.
OTHER_SHAPES = [
    LayerShape(48, 96, 38, 66, 160),
    LayerShape(64, 64, 56, 56, 128, stride=2),
    LayerShape(64, 128, 28, 28, 128, groups=4),
    LayerShape(128, 37, 20, 20, 23),
    LayerShape(200, 256, 16, 16, 4, meta_size=10, pool_size=1),
    LayerShape(200, 1, 28, 28, 2, meta_size=6, kernel_size=5),
    LayerShape(1, 8, 4, 4, 8),
]


def measure_all_candidates() -> Iterator[str]:
    yield format_header("Layer", "Pass", "Algorithm", "Time (µs)", "Unpooling (µs)")
    for shape in VGG_SHAPES + CIFAR_SHAPES:
        layer, x = shape.build("cuda", torch.bfloat16)
        geometry = Geometry.from_sizes(layer.meta_size, layer.kernel_size, layer.pool_size, layer.padding)
        for pass_name in (FORWARD, INPUT_GRAD, WEIGHT_GRAD):
            for result in measure_candidates(get_problem(geometry, x, layer.weight), pass_name, x.device):
                time_cell = (
                    f"{1e3 * result.run_time:.0f}" if math.isfinite(result.run_time) else repr(result.error)
                )
                yield format_row(shape, pass_name, result.name, time_cell, f"{1e3 * result.unpool_time:.0f}")


def compare_model_layers() -> Iterator[str]:
    return _compare_layers([*VGG_SHAPES[:2], *VGG_SHAPES[3::2], *CIFAR_SHAPES])


def compare_other_layers() -> Iterator[str]:
    return _compare_layers(OTHER_SHAPES)


def _compare_layers(shapes: list[LayerShape]) -> Iterator[str]:
    """Time forward and backward against the faster of the expanded form run eagerly and compiled."""
    torch.backends.cudnn.benchmark = True
    yield format_header("Layer", "dcnn (µs)", "Expanded, eager (µs)", "Expanded, compiled (µs)", "Speedup")
    for shape in shapes:
        layer, x = shape.build("cuda", torch.bfloat16)
        baseline = create_expanded_copy(layer)
        calls = [make_forward_backward(module, x) for module in (layer, baseline, compile_model(baseline))]
        times = [min(measure_latency(call) for _ in range(3)) for call in calls]
        yield format_row(shape, *(f"{1e3 * time:.0f}" for time in times), f"{min(times[1:]) / times[0]:.2f}×")
