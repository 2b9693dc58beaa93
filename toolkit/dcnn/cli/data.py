"""The command `pack`."""

from pathlib import Path

from dcnn.cli.output import show_image_progress
from dcnn.console import escape_control_characters


def pack(
    source: str,
    dest: str,
    *,
    val_labels: str | None = None,
    labels: str | None = None,
    classes: str | None = None,
    class_depth: int | None = None,
    pixel_range: list[int] | None = None,
    quality: int | None = None,
    max_side: int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> None:
    """Pack a data set into FFCV files, which load faster. By default no pixel changes.

    Args:
        source: Anything that serves as a data.path, or a directory of WebDataset shards or parquet files.
        dest: The output directory. It then serves as a data.path.
        val_labels: A label file for a flat validation directory.
        labels: A table of image names and classes for the training split.
        classes: A file of class names. Only these are packed, in that order.
        class_depth: The directory level that holds the classes.
        pixel_range: The values [low, high] that become 0 and 255 in images of more than 8 bits.
            By default they are measured on the training split.
        quality: Re-encode the training images as JPEGs of this quality, such as 90: smaller and faster.
        max_side: Downscale the training images that have a longer side, and re-encode them.
        workers: The thread count. By default, one per core, up to 16.
        overwrite: Replace a pack that is already in DEST.
    """
    from dcnn.data.packing import Compression, pack_dataset
    from dcnn.recipe.data import DataSettings

    settings = DataSettings(
        path=source,
        val_labels=val_labels,
        labels=labels,
        classes=classes,
        class_depth=class_depth,
        pixel_range=pixel_range,
        workers=workers,
    )
    with show_image_progress() as progress:
        image_counts = pack_dataset(
            settings, Path(dest).expanduser(), Compression(quality, max_side), overwrite, progress
        )
    for file, image_count in image_counts.items():
        print(
            escape_control_characters(f"{file}: {image_count:,} images, {file.stat().st_size / 1e6:,.1f} MB")
        )
