"""The data and the epochs that the loading benchmarks share."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.timing import BenchmarkResult
from dcnn.data import ImageData
from dcnn.data.readers.image_folder import find_images

IMAGE_COUNT, BATCH_SIZE = 1280, 64

Epoch = Callable[[], object]


def symlink_images(source_directory: Path, output_directory: Path, image_count: int = IMAGE_COUNT) -> Path:
    """Create ten class directories of links to the images in `source_directory`, repeated as needed."""
    for index, image_path in zip(range(image_count), itertools.cycle(find_images([source_directory]))):
        link_path = output_directory / f"class{index % 10}" / f"{index}{image_path.suffix}"
        link_path.parent.mkdir(parents=True, exist_ok=True)
        link_path.symlink_to(image_path.resolve())
    return output_directory


def open_data(
    path: Path, image_size: int, worker_count: int, batch_size: int = BATCH_SIZE, **options: object
) -> ImageData:
    """Open all images of `path` as the training split."""
    return ImageData(
        path, image_size=image_size, batch_size=batch_size, workers=worker_count, holdout=0, **options
    )


def consume_batches(batches: Iterable[object]) -> None:
    deque(batches, maxlen=0)


def create_train_epoch(data: ImageData, is_normalized: bool = False) -> Epoch:
    """Return a function that loads the next epoch, as uint8 unless `is_normalized`.

    It prefetches nothing beyond the epoch, which would take time from the alternative that is timed next.
    """
    start_steps = itertools.count(0, data.steps_per_epoch)

    def run_epoch() -> None:
        steps = range(start := next(start_steps), start + data.steps_per_epoch)
        if is_normalized:
            consume_batches(data.train_batches(steps))
        else:
            consume_batches(data.loaders["train"].iter_train_crops(steps, data.get_context()))

    return run_epoch


def create_eval_epoch(data: ImageData, is_normalized: bool = False) -> Epoch:
    """Return a function that loads the training images as evaluation batches."""
    loader = data.loaders["train"]
    iter_batches = loader.iter_eval_batches if is_normalized else loader.iter_eval_crops
    return lambda: consume_batches(iter_batches(data.get_context()))


def create_throughput_result(
    label: str, seconds: float, baseline_seconds: float, target: float | None = None
) -> BenchmarkResult:
    """Create the row of two epochs of IMAGE_COUNT images."""
    rates = (f"{IMAGE_COUNT / duration:,.0f} images/s" for duration in (seconds, baseline_seconds))
    return BenchmarkResult(label, *rates, baseline_seconds / seconds, target)
