"""Find every unreadable image in one pass."""

import math
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from dcnn.data.dataset import ArrayReader
from dcnn.data.decoding.image import UnreadableImageError
from dcnn.data.prefetch import get_default_worker_count, map_range
from dcnn.data.readers.factory import find_layout
from dcnn.data.sampler import RngStream, create_generator
from dcnn.data.statistics import resolve_pixel_range
from dcnn.recipe.data import DataSettings

Result = TypeVar("Result")


class VerificationResult(list[UnreadableImageError]):
    """The errors, sorted by image name, among the `checked` of `total` images."""

    def __init__(self, errors: Iterable[UnreadableImageError], checked: int, total: int) -> None:
        super().__init__(sorted(errors, key=lambda error: error.name))
        self.checked, self.total = checked, total


def verify_images(settings: DataSettings, seconds: float | None = None) -> VerificationResult:
    """Decode every image and verify a pack's checksums. Given `seconds`, sample each split at random."""
    splits = {name: open_split() for name, open_split in find_layout(settings).items()}
    pixel_range = resolve_pixel_range(settings, splits["train"]) if "train" in splits else None
    worker_count = get_default_worker_count() if settings.workers is None else settings.workers
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    errors, checked_count = [], 0
    # Small splits go first, and leave their unused time to the large ones.
    for position, split in enumerate(sorted(splits.values(), key=len)):
        now = time.monotonic()
        split_deadline = now + (deadline - now) / (len(splits) - position)
        split = split.with_pixel_range(pixel_range)
        if seconds is not None:
            split = split.subset(create_generator(0, RngStream.ORDER).permutation(len(split)))
        thread_count = 0 if isinstance(split.reader, ArrayReader) else worker_count
        for result in map_range(capture_decode_error(split.load_array), len(split), thread_count):
            checked_count += 1
            if isinstance(result, UnreadableImageError):
                errors.append(result)
            if time.monotonic() > split_deadline:
                break
    return VerificationResult(errors, checked_count, sum(map(len, splits.values())))


def capture_decode_error(function: Callable[[int], Result]) -> Callable[[int], Result | UnreadableImageError]:
    """Wrap a function of an image index so that it returns an UnreadableImageError instead of raising it."""

    def call_function(index: int) -> Result | UnreadableImageError:
        try:
            return function(index)
        except UnreadableImageError as error:
            return type(error)(*error.args)  # without the traceback, which references the file's bytes

    return call_function
