"""How the native loader scales, without FFCV: python -m benchmarks.loading_workers PHOTOS"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.loading_fixtures import (
    consume_batches,
    create_eval_epoch,
    create_throughput_result,
    create_train_epoch,
    open_data,
    symlink_images,
)
from benchmarks.timing import (
    BenchmarkResult,
    benchmark_interleaved,
    describe_hardware,
    format_results,
    log_rows,
)
from dcnn.data import ImageData
from dcnn.data.backends.base import LoaderContext
from dcnn.data.packing import pack_dataset
from dcnn.recipe.data import DataSettings

READ_DELAY_SECONDS = 0.005
MAX_LOCK_SECONDS_PER_IMAGE = 0.02e-3
LARGE_BATCH_SIZE = 256


def benchmark_worker_counts(
    image_directory: Path, temp_directory: Path, device: str = "cpu", image_size: int = 224
) -> Iterator[BenchmarkResult]:
    """Compare 1, 2, 4, ... workers with one. On CUDA, the batches are normalized on the device."""
    pack_path = temp_directory / "worker-pack"
    pack_dataset(
        DataSettings(str(symlink_images(image_directory, temp_directory / "worker-directories"))), pack_path
    )
    core_count, single_worker_rate = len(os.sched_getaffinity(0)), 0.0
    for worker_count in (2**power for power in range(core_count.bit_length())):
        with closing(open_data(pack_path, image_size, worker_count, LARGE_BATCH_SIZE)) as data:
            context = replace(data.get_context(), device=torch.device(device))
            steps = range(4 * worker_count + 4)
            [seconds] = benchmark_interleaved({"": partial(_load_steps, data, steps, context)}).values()
        rate = len(steps) * LARGE_BATCH_SIZE / seconds
        single_worker_rate = single_worker_rate or rate
        yield BenchmarkResult(
            f"{image_size} px to {device}, {worker_count} worker(s) / one",
            f"{rate:,.0f} images/s",
            f"{single_worker_rate:,.0f} images/s",
            rate / single_worker_rate,
        )
    yield benchmark_lock_time(pack_path, min(core_count, 16))


def _load_steps(data: ImageData, steps: range, context: LoaderContext) -> None:
    loader = data.loaders["train"]
    consume_batches(
        (loader.iter_train_batches if context.device.type == "cuda" else loader.iter_train_crops)(
            steps, context
        )
    )


def benchmark_lock_time(pack_path: Path, worker_count: int) -> BenchmarkResult:
    """Bound the interpreter-lock time by the CPU time of all threads of the trainer's process.

    The images are tiny, because copying and normalizing them, which grow with their size, release the lock.
    """
    with closing(open_data(pack_path, 8, worker_count, LARGE_BATCH_SIZE)) as data:
        consume_batches(data.train_dataloader())
        start = time.process_time()
        image_count = sum(len(labels) for _ in range(3) for _, labels in data.train_dataloader())
        seconds = (time.process_time() - start) / image_count
    limit = MAX_LOCK_SECONDS_PER_IMAGE
    label = f"Interpreter-lock time per image, batches of {LARGE_BATCH_SIZE} / the limit"
    return BenchmarkResult(label, f"{1e3 * seconds:.4f} ms", f"{1e3 * limit:g} ms", seconds / limit, 1, True)


def benchmark_scaling(pack_path: Path, image_size: int, worker_count: int) -> Iterator[BenchmarkResult]:
    """Compare two workers with one, and delayed reads with undelayed ones, up to the uint8 batch."""
    one_worker, two_workers, undelayed, delayed = (
        open_data(pack_path, image_size, count) for count in (1, 2, worker_count, worker_count)
    )
    reader = delayed.splits["train"].reader
    original_read = reader.read
    reader.read = lambda row: time.sleep(READ_DELAY_SECONDS) or original_read(row)
    with closing(one_worker), closing(two_workers), closing(undelayed), closing(delayed):
        data_modules = {"one": one_worker, "two": two_workers, "undelayed": undelayed, "delayed": delayed}
        for name, create_epoch in (("training", create_train_epoch), ("evaluation", create_eval_epoch)):
            times = benchmark_interleaved({key: create_epoch(data) for key, data in data_modules.items()})
            prefix = f"{image_size} px, {name}"
            yield create_throughput_result(f"{prefix}, two workers / one", times["two"], times["one"], 1.8)
            yield create_throughput_result(
                f"{prefix}, 5 ms added to each read / none", times["delayed"], times["undelayed"], 0.8
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photos", type=Path, help="a directory with a few hundred images at their original size"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        rows = list(log_rows(benchmark_worker_counts(options.photos, Path(temp_directory), options.device)))
    print(f"{describe_hardware(options.device)}\n\n{format_results(rows)}")


if __name__ == "__main__":
    main()
