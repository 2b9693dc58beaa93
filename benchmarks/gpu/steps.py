"""Training steps of `dcnn_vgg16` in bfloat16 on a resident batch, against the compiled expanded form."""

from collections.abc import Callable, Iterator
from copy import deepcopy

import timm
import torch

import dcnn  # noqa: F401 - Registers the models.
from benchmarks.timing import benchmark_interleaved, format_header, format_row
from benchmarks.workloads import create_expanded_copy, make_training_step

STEPS_PER_SAMPLE = 5  # The host runs ahead of the device within a sample, as it does in training.


def compare_steps(batch_size: int) -> Iterator[str]:
    torch.backends.cudnn.benchmark = True
    model = timm.create_model("dcnn_vgg16").to("cuda", memory_format=torch.channels_last)
    images = torch.randn(batch_size, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    models = {
        "expanded form, compiled": torch.compile(create_expanded_copy(model), dynamic=False),
        "dcnn": model,
        "dcnn, compiled": torch.compile(deepcopy(model), dynamic=False),
    }
    steps = {name: make_training_step(module, images, torch.bfloat16) for name, module in models.items()}
    times = measure_steps(steps)
    yield format_header(
        f"`dcnn_vgg16`, batch {batch_size}", "Step (ms)", "Images/s", "Peak memory (GiB)", "Speedup"
    )
    for name, seconds in times.items():
        torch.cuda.reset_peak_memory_stats()
        steps[name]()
        peak_gib, speedup = (
            torch.cuda.max_memory_allocated() / 2**30,
            times["expanded form, compiled"] / seconds,
        )
        yield format_row(
            name, f"{1e3 * seconds:.1f}", f"{batch_size / seconds:,.0f}", f"{peak_gib:.1f}", f"{speedup:.2f}×"
        )


def measure_steps(steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Return the median seconds per step."""
    repeated_steps = {
        name: lambda step=step: [step() for _ in range(STEPS_PER_SAMPLE)] for name, step in steps.items()
    }
    return {
        name: seconds / STEPS_PER_SAMPLE for name, seconds in benchmark_interleaved(repeated_steps).items()
    }
