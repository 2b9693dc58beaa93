"""Double convolution against its expanded form on the CPU: `python -m benchmarks.double_conv`."""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import networks
from benchmarks.timing import (
    BenchmarkResult,
    benchmark_interleaved,
    describe_hardware,
    format_results,
    log_rows,
)
from benchmarks.workloads import (
    DTYPES,
    LayerShape,
    compare_with_expanded,
    create_expanded_copy,
    make_forward_backward,
)

# In each family, the last shape is in none of our models.
FAMILIES = {
    "z′ = 4": [
        LayerShape(2, 64, 112, 112, 128),
        LayerShape(8, 256, 28, 28, 256),
        LayerShape(16, 512, 7, 7, 512),
        LayerShape(8, 96, 19, 33, 160),
    ],
    "z′ = 6": [
        LayerShape(32, 128, 16, 16, 32, meta_size=6),
        LayerShape(32, 256, 8, 8, 16, meta_size=6, pool_size=1),
        LayerShape(8, 48, 21, 30, 80, meta_size=6, pool_size=4),
    ],
    "z′ = 10": [
        LayerShape(32, 256, 16, 16, 4, meta_size=10, pool_size=1),
        LayerShape(8, 80, 18, 25, 12, meta_size=10, pool_size=4),
    ],
}
EDGE_CASE_SHAPES = [
    LayerShape(4, 3, 112, 112, 64),
    LayerShape(200, 1, 28, 28, 2, meta_size=6, kernel_size=5),
    LayerShape(200, 2, 28, 28, 4, meta_size=6, kernel_size=5),
    LayerShape(32, 512, 2, 2, 512),
    LayerShape(8, 37, 20, 20, 23),
    LayerShape(8, 32, 20, 20, 16, meta_size=8, kernel_size=7),
    LayerShape(1, 8, 4, 4, 8),
]


def measure_families() -> Iterator[BenchmarkResult]:
    for dtype_name, dtype in DTYPES.items():
        for family, shapes in FAMILIES.items():
            ratios = []
            for shape in shapes:
                layer, x = shape.build("cpu", dtype)
                result = compare_with_expanded(
                    f"{shape}, {dtype_name}", layer, partial(make_forward_backward, x=x)
                )
                ratios.append(result.ratio)
                yield result
            yield BenchmarkResult(
                f"**{family}, {dtype_name}, geometric mean**", "", "", statistics.geometric_mean(ratios)
            )


def measure_edge_cases() -> Iterator[BenchmarkResult]:
    """Compare with the expanded form run eagerly."""
    for dtype_name, dtype in DTYPES.items():
        for shape in EDGE_CASE_SHAPES:
            layer, x = shape.build("cpu", dtype)
            calls = {
                "dcnn": make_forward_backward(layer, x),
                "eager": make_forward_backward(create_expanded_copy(layer), x),
            }
            yield BenchmarkResult.from_times(
                f"{shape}, {dtype_name}", *benchmark_interleaved(calls, seconds=0.5).values()
            )


SECTIONS = {
    "layers": measure_families,
    "edge_cases": measure_edge_cases,
    "vgg": networks.measure_vgg,
    "onnx": networks.measure_onnx,
    "googlenet": networks.measure_googlenet,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(SECTIONS), nargs="+", default=list(SECTIONS))
    torch.manual_seed(0)
    rows = [row for name in parser.parse_args().only for row in log_rows(SECTIONS[name]())]
    print(describe_hardware(), format_results(rows), sep="\n\n")


if __name__ == "__main__":
    main()
