"""The `data` section of a recipe."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from dcnn.errors import UserError
from dcnn.recipe.validation import check_choices, check_ranges

DatasetName = Literal["mnist", "cifar10", "cifar100", "digits"]
Crop = Literal["random", "center"]
Normalization = Literal["imagenet", "mean_std", "mean_rgb", "mean_image", "none"]
Interpolation = Literal["bilinear", "bicubic"]
LoaderName = Literal["native", "ffcv"]

MAX_IMAGE_SIZE = 4096

_RANGES: dict[str, tuple[float, float]] = {
    "holdout": (0, 0.9),
    "batch_size": (1, 2**20),
    "class_depth": (1, 16),
    "workers": (0, 1024),
    "std": (1e-6, 1e6),
    "crop_pct": (0.1, 1),
    "min_area": (0.001, 1),
    "max_aspect": (1, 10),
    "shift": (0, 4096),
    "rotate": (0, 180),
    "zoom": (0, 0.9),
    "color_jitter": (0, 1),
    "randaugment": (0, 10),
    "randaugment_magnitude": (0, 30),
    "random_erasing": (0, 1),
    "mixup": (0, 100),
    "cutmix": (0, 100),
    "label_smoothing": (0, 0.99),
}


@dataclass
class DataSettings:
    """The data set, and how its images are batched and augmented.

    Args:
        path: Class directories, or the output of `dcnn pack`. With `dataset`, the download directory.
        dataset: A small data set by name. Split directories or a pack at `path` are read instead of it.
        labels: A table of image names and classes for the training split.
        val_labels: A table of image names and classes for the validation split.
        classes: A file with one class name per line. Only these classes are used, in this order.
        class_depth: The directory level that holds the classes; 1 is directly inside `path` or a split.
        pixel_range: The [low, high] values that become black and white in images of more than 8 bits.
            By default it is measured on the training images.
        holdout: The fraction of each training class that becomes the validation split, if there is none.
            By default 0.2 for digits, 0.1 for data with no other split, and otherwise 0.
        in_memory: Keep directories or a pack of small images on the device, as a `dataset` always is.
        batch_size: Images per optimizer step, over all GPUs.
        image_size: The network's input size in pixels: one number, or [height, width]. By default a
            pretrained model's own, the images' own if they are in memory, and otherwise 224.
        train_sizes: Progressive resizing, as pairs of first epoch and size: [[0, 160], [60, 192]].
        loader: This package's loader, or FFCV's own, which needs a pack and the ffcv extra.
        workers: Loader processes per rank; 0 loads in the trainer's process. By default, the rank's cores.
        stage_to: A node-local directory that a pack is copied to before training, such as $TMPDIR.
        normalize: ImageNet's mean and standard deviation; those of the training split; its mean RGB or mean
            image alone; or none. By default a pretrained model's own, mean_std in memory, else imagenet.
        std: The divisor of pixels in 0..1, instead of the standard deviation that `normalize` implies.
        crop_pct: The fraction of the short side that the center crop keeps. By default a pretrained model's
            own, 1 in memory, and otherwise 0.875.
        interpolation: The resize filter of the center crop. By default a pretrained model's own, or bilinear.
        crop: The training crop: GoogLeNet's random one (the default), or the center (the default in memory).
        min_area: The minimum fraction of the image that a random crop covers.
        max_aspect: The maximum ratio of a random crop's long side to its short side.
        mirror: Flip half of the training images horizontally. By default on, but off in memory.
        vertical_flip: Flip half of the training images vertically.
        shift: Shift by up to this many pixels in each direction, filling with black.
        rotate: Rotate by up to this many degrees in each direction.
        zoom: Scale by a factor between 1 - zoom and 1 + zoom.
        color_jitter: Scale brightness, contrast and saturation by factors within this distance of 1.
        randaugment: The number of RandAugment operations per image; 2 is usual.
        randaugment_magnitude: Their magnitude, from 0 to 30.
        random_erasing: The probability that a rectangle of a training image is replaced by noise.
        mixup: The alpha of mixup's Beta distribution; 0 is off.
        cutmix: The same for CutMix. With both on, each step takes one of the two.
        label_smoothing: The fraction of each training target that is distributed over all classes.
        transform: The class_path and init_args of a callable that is applied to each training batch.
    """

    # A run may resume with other values of these, because its manifest verifies the samples that they select.
    RUNTIME_KEYS: ClassVar[tuple[str, ...]] = (
        *("path", "labels", "val_labels", "classes", "class_depth"),
        *("workers", "stage_to"),
    )

    path: str | None = None
    dataset: DatasetName | None = None
    labels: str | None = None
    val_labels: str | None = None
    classes: str | None = None
    class_depth: int | None = None
    pixel_range: list[int] | None = None
    holdout: float | None = None
    in_memory: bool = False

    batch_size: int = 256
    image_size: int | list[int] | None = None
    train_sizes: list[list[int]] = field(default_factory=list)
    loader: LoaderName = "native"
    workers: int | None = None
    stage_to: str | None = None

    normalize: Normalization | None = None
    std: float | None = None
    crop_pct: float | None = None
    interpolation: Interpolation | None = None

    crop: Crop | None = None
    min_area: float = 0.08
    max_aspect: float = 4 / 3
    mirror: bool | None = None
    vertical_flip: bool = False
    shift: int = 0
    rotate: float = 0.0
    zoom: float = 0.0
    color_jitter: float = 0.0
    randaugment: int = 0
    randaugment_magnitude: int = 9
    random_erasing: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    label_smoothing: float = 0.0
    transform: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choices("data", self)
        check_ranges("data", self, **_RANGES)
        self._check_sizes()
        if self.pixel_range is not None and not (
            len(self.pixel_range) == 2 and -(2**31) <= self.pixel_range[0] < self.pixel_range[1] < 2**32
        ):
            raise UserError(
                f"data.pixel_range is {self.pixel_range}, but must be [low, high] with low < high, "
                "such as [0, 4095] for 12-bit images."
            )

    def _check_sizes(self) -> None:
        if self.image_size is not None:
            sizes = [self.image_size] * 2 if isinstance(self.image_size, int) else self.image_size
            if len(sizes) != 2 or not all(1 <= size <= MAX_IMAGE_SIZE for size in sizes):
                raise UserError(
                    f"data.image_size is {self.image_size}, but must be between 1 and {MAX_IMAGE_SIZE}: "
                    "one number, or [height, width]."
                )
        pairs_are_valid = all(
            len(pair) == 2 and pair[0] >= 0 and 1 <= pair[1] <= MAX_IMAGE_SIZE for pair in self.train_sizes
        )
        epochs = [pair[0] for pair in self.train_sizes if pair]
        if not pairs_are_valid or epochs != sorted(set(epochs)):
            raise UserError(
                f"data.train_sizes is {self.train_sizes}, but must be pairs of first epoch and size, "
                "with increasing epochs: [[0, 160], [60, 192]]."
            )

    @property
    def is_in_memory(self) -> bool:
        return self.in_memory or self.dataset is not None

    @property
    def uses_random_crop(self) -> bool:
        return self.crop == "random" if self.crop else not self.is_in_memory

    @property
    def uses_horizontal_flip(self) -> bool:
        return not self.is_in_memory if self.mirror is None else self.mirror
