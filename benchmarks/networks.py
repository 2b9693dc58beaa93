"""The sections of `benchmarks.double_conv` that time whole networks."""

from collections.abc import Iterator
from functools import partial

import timm
import torch
import torchvision
from torch import Tensor, nn

import dcnn.models  # noqa: F401 - Registers the models.
from benchmarks.timing import BenchmarkResult, benchmark_interleaved
from benchmarks.workloads import (
    DTYPES,
    compare_with_expanded,
    count_saved_bytes,
    make_inference,
    make_training_step,
)

WORKLOADS = {"training step": make_training_step, "inference": make_inference}


def measure_vgg() -> Iterator[BenchmarkResult]:
    model = _create_model("dcnn_vgg16")
    # Two cores would take a minute for the expanded form's batch of 32 at 224 pixels.
    for workload, batch_size, image_size in [
        ("training step", 4, 224),
        ("inference", 1, 224),
        ("inference", 32, 96),
    ]:
        make_call = partial(
            WORKLOADS[workload], images=_create_images(batch_size, image_size), dtype=torch.float32
        )
        yield compare_with_expanded(
            f"`dcnn_vgg16` {workload}, batch {batch_size} at {image_size} px", model, make_call
        )

    images = _create_images(2)
    saved_bytes = [
        count_saved_bytes(network, images) / len(images) for network in (model, _create_model("cnn_vgg16"))
    ]
    label = "`dcnn_vgg16` against `cnn_vgg16`, saved for backward per image"
    yield BenchmarkResult(
        label,
        *(f"{image_size / 2**20:.0f} MiB" for image_size in saved_bytes),
        saved_bytes[1] / saved_bytes[0],
    )


def measure_onnx() -> Iterator[BenchmarkResult]:
    """Compare the exported `dcnn_vgg16` with the exported `cnn_vgg16`, which has a quarter of the filters."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # Idle threads would slow the other model.
    sessions = {}
    for name in ("dcnn_vgg16", "cnn_vgg16"):
        arguments = {"input_names": ["images"], "dynamic_shapes": ({0: "batch"},), "verbose": False}
        program = torch.onnx.export(
            timm.create_model(name).eval(), (_create_images(2).contiguous(),), **arguments
        )
        sessions[name] = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    for batch_size in (1, 8):
        inputs = {"images": _create_images(batch_size).contiguous().numpy()}
        times = benchmark_interleaved(
            {name: partial(session.run, None, inputs) for name, session in sessions.items()}, 5
        )
        yield BenchmarkResult.from_times(
            f"`dcnn_vgg16` against `cnn_vgg16` in onnxruntime, batch {batch_size}", *times.values()
        )


def measure_googlenet() -> Iterator[BenchmarkResult]:
    """Compare with torchvision's model, both run eagerly."""
    baseline = torchvision.models.googlenet(aux_logits=False, init_weights=False)
    models = {
        "dcnn": _create_model("googlenet_tv"),
        "torchvision": baseline.to(memory_format=torch.channels_last),
    }
    for dtype_name, dtype in DTYPES.items():
        for workload, batch_size in [("training step", 16), ("inference", 1), ("inference", 16)]:
            images = _create_images(batch_size)
            calls = {name: WORKLOADS[workload](model, images, dtype) for name, model in models.items()}
            times = benchmark_interleaved(calls, seconds=2, rounds=5)
            yield BenchmarkResult.from_times(
                f"`googlenet_tv` {workload}, batch {batch_size}, {dtype_name}", *times.values()
            )


def _create_model(name: str) -> nn.Module:
    return timm.create_model(name).to(memory_format=torch.channels_last)


def _create_images(batch_size: int, image_size: int = 224) -> Tensor:
    return torch.randn(batch_size, 3, image_size, image_size).contiguous(memory_format=torch.channels_last)
