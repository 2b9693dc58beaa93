"""Test the MNIST study's third claim, that its DCNN has a faster forward pass than its CNN."""

import timm
import torch

import dcnn.models  # noqa: F401 - Registers the models.
from benchmarks.timing import benchmark_interleaved, describe_hardware, format_duration, format_table
from benchmarks.workloads import create_expanded_copy, make_inference

TEST_IMAGE_COUNT, BATCH_SIZE = 10_000, 200


def main() -> None:
    dcnn_model = timm.create_model("dcnn_mnist")
    models = {
        "DCNN": dcnn_model,
        "DCNN, expanded form": create_expanded_copy(dcnn_model),
        "CNN": timm.create_model("cnn_mnist"),
        "CNN, pool 2": timm.create_model("cnn_mnist", pool=2),
    }
    images = torch.randn(BATCH_SIZE, 1, 28, 28)
    workloads = {
        name: make_inference(model.to(memory_format=torch.channels_last), images, torch.float32)
        for name, model in models.items()
    }
    latencies = benchmark_interleaved(workloads, seconds=5)
    row = [format_duration(seconds * TEST_IMAGE_COUNT / BATCH_SIZE) for seconds in latencies.values()]
    print(describe_hardware(), format_table(list(latencies), [row]), sep="\n\n")


if __name__ == "__main__":
    main()
