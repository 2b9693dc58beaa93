"""Runs the GPU algorithms on CPU tensors. Triton reads TRITON_INTERPRET on import, hence a new process."""

import math
import sys
import warnings
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest import mock

import torch

from dcnn.checkpoint import read_checkpoint
from dcnn.ops.double_conv import functional
from dcnn.ops.double_conv.cuda import problem, selection, tuning
from dcnn.training import fit, resume
from tests.support.double_conv import ConvTestCase
from tests.support.gpu_algorithms import (
    ALL_ALGORITHMS,
    assert_candidates_equal_algorithm_1,
    assert_candidates_propagate_nan_and_infinity,
    sample_case,
    use_gpu_backend_on_cpu,
)
from tests.support.images import write_class_directories
from tests.support.runs import SendSignalCallback


def check_random_cases():
    for seed in range(5):
        assert_candidates_equal_algorithm_1(
            sample_case(seed), [torch.float16, torch.float32][seed == 4], "cpu"
        )


def check_all_algorithms_on_main_geometry():
    assert assert_candidates_equal_algorithm_1(ConvTestCase(), torch.float16, "cpu") == ALL_ALGORITHMS
    assert_candidates_equal_algorithm_1(ConvTestCase((2, 3, 9, 9), 5), torch.float16, "cpu")
    assert_candidates_propagate_nan_and_infinity(torch.float16, "cpu")


def check_several_tiles_per_program():
    assert_candidates_equal_algorithm_1(
        ConvTestCase((3, 72, 3, 9), 144, (2, 3), (2, 2), (1, 2)), torch.float16, "cpu"
    )


def check_chunked_batch():
    with mock.patch.object(problem, "MAX_CHUNK_ELEMENTS", 5000):
        assert_candidates_equal_algorithm_1(
            replace(ConvTestCase(), shape=(3, 16, 3, 3)), torch.float16, "cpu"
        )


def check_pointer_loads():
    with use_gpu_backend_on_cpu(has_tma=False):
        assert_candidates_equal_algorithm_1(sample_case(0), torch.float16, "cpu")


def check_training(directory):
    """Tune, train, stop and resume a small network, and compare losses with the expanded form."""
    image_directory = write_class_directories(directory / "images", classes=2, train=2, val=1, size=8)
    overrides = {
        "model": {"name": "dcnn_mnist", "args": {"blocks": ["DC-32-4-3-2", "DC-32-4-3-2"], "hidden": 8}},
        "data": {"path": image_directory, "image_size": 8, "batch_size": 4, "workers": 0},
        "optim": {"warmup_epochs": 0},
        "averaging": {"kind": "none"},
        "trainer": {"max_epochs": 2, "check_val_every_n_epoch": 2, "accelerator": "cpu", "logger": []},
    }
    with mock.patch.object(functional, "should_use_kernels", return_value=False):
        fit("photos", directory / "expanded", overrides=overrides)
    # Each candidate seems faster than the one before, so the Triton kernels win.
    latencies = (0.5**index for index in count())
    with (
        mock.patch.object(tuning, "measure_latency", side_effect=latencies),
        mock.patch.multiple(selection, MAX_SECONDS_PER_PASS=math.inf, MAX_TOTAL_SECONDS=math.inf),
    ):
        assert not fit(
            "photos", directory / "tuned", overrides=overrides, callbacks=[SendSignalCallback(1)]
        ).finished
        resume(directory / "tuned")
    expected, actual = (read_checkpoint(directory / name) for name in ("expanded", "tuned"))
    algorithms = {
        name.partition("-")[0] for names in actual.training["kernels"].values() for name in names.split()
    }
    assert {"fused", "shared"} <= algorithms, algorithms
    losses = (
        [row["train_loss"] for row in run.history] + [run.history[-1]["val_loss"]]
        for run in (actual, expected)
    )
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)


if __name__ == "__main__":
    warnings.filterwarnings("error", "The (recorded )?GPU algorithm")
    with use_gpu_backend_on_cpu():
        check_all_algorithms_on_main_geometry()
        check_random_cases()
        check_several_tiles_per_program()
        check_chunked_batch()
        check_pointer_loads()
        check_training(Path(sys.argv[1]))
