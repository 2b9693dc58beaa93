"""Estimate the time of an ImageNet epoch on 1 to 64 GPUs: `python -m benchmarks.scaling`."""

import timm

from benchmarks.timing import format_table
from dcnn.analysis.complexity import measure_complexity
from dcnn.models.factory import Architecture

IMAGE_COUNT = 1_281_167
GPU_COUNTS = (1, 4, 8, 16, 32, 64)
GPUS_PER_NODE = 4
# Assumptions, not measurements. GoogLeNet's thin layers keep a GPU less busy.
SUSTAINED_FLOPS = {"dcnn_vgg16": 120e12, "googlenet": 30e12}
BYTES_PER_SECOND_IN_NODE, BYTES_PER_SECOND_BETWEEN_NODES = 200e9, 12.5e9


def get_batch_size(gpu_count: int) -> int:
    return max(256, 32 * gpu_count)


def estimate_epoch_minutes(name: str) -> list[float]:
    model = timm.create_model(name, aux_logits=True, device="meta").eval()
    gradient_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
    # The expanded form, as no gain on a GPU has been measured. Backward costs twice the forward pass.
    flops_per_image = 2 * 3 * measure_complexity(Architecture(name), (3, 224, 224)).macs
    minutes = []
    for gpu_count in GPU_COUNTS:
        bandwidth = BYTES_PER_SECOND_IN_NODE if gpu_count <= GPUS_PER_NODE else BYTES_PER_SECOND_BETWEEN_NODES
        all_reduce_seconds = 2 * (gpu_count - 1) / gpu_count * gradient_bytes / bandwidth
        compute_seconds = get_batch_size(gpu_count) / gpu_count * flops_per_image / SUSTAINED_FLOPS[name]
        minutes.append(IMAGE_COUNT / get_batch_size(gpu_count) * (compute_seconds + all_reduce_seconds) / 60)
    return minutes


if __name__ == "__main__":
    rows = [["Global batch", *(f"{get_batch_size(gpu_count):,}" for gpu_count in GPU_COUNTS)]]
    rows += [
        [f"`{name}`", *(f"{minutes:.1f}" for minutes in estimate_epoch_minutes(name))]
        for name in SUSTAINED_FLOPS
    ]
    print(format_table(["GPUs", *map(str, GPU_COUNTS)], rows))
