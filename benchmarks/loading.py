"""The data pipeline, compared with FFCV and torchvision: python -m benchmarks.loading PHOTOS"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from timeit import timeit

from torchvision.datasets import ImageFolder

from benchmarks.loading_baselines import (
    DEFAULT_PACK,
    benchmark_evaluation,
    benchmark_packing,
    benchmark_training,
)
from benchmarks.loading_fixtures import symlink_images
from benchmarks.loading_mnist import benchmark_mnist_epoch
from benchmarks.loading_workers import benchmark_lock_time, benchmark_scaling
from benchmarks.timing import BenchmarkResult, describe_hardware, format_results, log_rows
from dcnn.data.prefetch import get_default_worker_count
from dcnn.data.readers.factory import find_layout
from dcnn.recipe.data import DataSettings

CLASS_COUNT, FILES_PER_CLASS = 1000, 1281
SECTIONS = ["photos", "mnist", "tree"]


def benchmark_photos(
    photo_directory: Path, temp_directory: Path, image_sizes: list[int], worker_count: int
) -> Iterator[BenchmarkResult]:
    dataset_root = symlink_images(photo_directory, temp_directory / "directories")
    yield from benchmark_packing(dataset_root, temp_directory, worker_count)
    yield benchmark_lock_time(temp_directory / DEFAULT_PACK, worker_count)
    yield from benchmark_scaling(temp_directory / DEFAULT_PACK, image_sizes[0], worker_count)
    for image_size in image_sizes:
        yield from benchmark_training(dataset_root, temp_directory, image_size, worker_count)
        yield from benchmark_evaluation(temp_directory, image_size, worker_count)


def benchmark_tree_listing(root: Path) -> BenchmarkResult:
    """List a tree of ImageNet's size once each, with its directories in the page cache."""
    create_tree(root)
    seconds = timeit(lambda: find_layout(DataSettings(path=str(root)))["train"](), "gc.enable()", number=1)
    baseline_seconds = timeit(lambda: ImageFolder(root), "gc.enable()", number=1)
    return BenchmarkResult.from_times(
        "Listing a tree of 1.28 million files / `ImageFolder`", seconds, baseline_seconds, 1
    )


def create_tree(root: Path) -> None:
    """Create hard links to empty files, and keep those that exist."""
    for label in range(CLASS_COUNT):
        directory = root / f"n{label:08d}"
        directory.mkdir(parents=True, exist_ok=True)
        existing_names = {file.name for file in directory.iterdir()}
        target_name, *link_names = (f"{directory.name}_{index}.JPEG" for index in range(FILES_PER_CLASS))
        (directory / target_name).touch()
        for name in set(link_names) - existing_names:
            (directory / name).hardlink_to(directory / target_name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photos", type=Path, help="a directory with a few hundred images at their original size"
    )
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[224, 192, 160, 112], help="output sizes")
    parser.add_argument("--mnist", help="MNIST's download root")
    parser.add_argument("--tree", type=Path, help="where to keep the large tree of files for the next run")
    parser.add_argument(
        "--workers", type=int, default=get_default_worker_count(), help="for every loader and writer"
    )
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as directory:
        temp_directory = Path(directory)
        if "photos" in options.sections:
            rows += log_rows(benchmark_photos(options.photos, temp_directory, options.sizes, options.workers))
        if "mnist" in options.sections:
            rows.append(benchmark_mnist_epoch(options.mnist, temp_directory, options.workers))
        if "tree" in options.sections:
            rows.append(benchmark_tree_listing(options.tree or temp_directory / "tree"))
    print(f"{describe_hardware()}, {options.workers} loader worker(s)\n\n{format_results(rows)}")


if __name__ == "__main__":
    main()
