"""The options of the commands that run a trained model. This module does not import torch."""

from dataclasses import dataclass
from typing import Literal

from dcnn.recipe.data import DatasetName, DataSettings

WeightsKind = Literal["averaged", "raw"]
CropCount = Literal[1, 2, 10, 144]
ExportFormat = Literal["timm", "onnx", "pt2"]


@dataclass(frozen=True)
class Batching:
    """How images are decoded and batched.

    Args:
        batch_size: Crops per forward pass on each rank.
        workers: Loader workers per rank. By default, one for each of the rank's cores.
        image_size: The input size in pixels, or [height, width]. By default, each model's own.
        pixel_range: The values [low, high] that become 0 and 255 in images of more than 8 bits.
            By default, each model's own.
    """

    batch_size: int = 64
    workers: int | None = None
    image_size: int | list[int] | None = None
    pixel_range: list[int] | None = None

    def __post_init__(self) -> None:
        self.to_settings()  # the recipe keys of the same names define the valid ranges

    def to_settings(self) -> DataSettings:
        return DataSettings(**vars(self))


@dataclass(frozen=True)
class LabeledData(Batching):
    """The images to evaluate on.

    Args:
        path: Class directories, or the output of `dcnn pack`. By default, the data of the model's run.
        val_labels: A label file for a flat validation directory.
        dataset: A built-in data set. `path` is then its download directory.
        labels: A table of image names and classes, for images that are not in class directories.
        classes: A file of class names. Images of other classes are left out.
        class_depth: The directory level that holds the classes.
    """

    path: str | None = None
    val_labels: str | None = None
    dataset: DatasetName | None = None
    labels: str | None = None
    classes: str | None = None
    class_depth: int | None = None


DEFAULT_BATCHING, DEFAULT_DATA = Batching(), LabeledData()
