"""Generate images and directory trees for tests."""

import colorsys
import io
from pathlib import Path

import numpy as np
from PIL import Image

from dcnn.data.dataset import ImageReader, Split
from dcnn.data.decoding.image import EncodedImage
from dcnn.data.splits import open_run_splits
from dcnn.recipe.data import DataSettings


def write_class_directories(root, classes=3, train=8, val=2, size=40, seed=0):
    """Write root/{train,val}/classK/N.jpg, with `train` and `val` images in each class, and return root.

    A class is a hue. The short side is `size`; some images are wider and some taller.
    """
    root, rng = Path(root), np.random.default_rng(seed)
    for split, image_count in (("train", train), ("val", val)):
        for label in range(classes if image_count else 0):
            directory = root / split / f"class{label:0{len(str(classes - 1))}d}"
            directory.mkdir(parents=True, exist_ok=True)
            color = 255 * np.array(colorsys.hsv_to_rgb(label / classes, 0.7, 0.8))
            for index in range(image_count):
                shape = rng.permutation([size, size + rng.integers(size // 4 + 1)])
                pixels = 0.7 * color + 0.3 * make_smooth_noise(*shape, rng)
                Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.jpg", quality=90)
    return root


def make_smooth_noise(height, width, rng):
    """Return uint8 HWC low-frequency noise, which JPEG compresses much like a photograph."""
    coarse = rng.integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((int(width), int(height)), Image.Resampling.BICUBIC))


def make_image(height=48, width=64, seed=0, grain=0):
    rng = np.random.default_rng(seed)
    noise = rng.integers(-grain, grain + 1, (height, width, 3))
    return (make_smooth_noise(height, width, rng) + noise).clip(0, 255).astype(np.uint8)


def encode_image(image, format="JPEG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, format, **options)
    return buffer.getvalue()


def create_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_tree(root, *names):
    """Write a different small JPEG under each name, and return root."""
    for seed, name in enumerate(names):
        write_file(root / name, encode_image(make_image(16, 16, seed)))
    return root


def open_splits(path, seed=0, **data_settings):
    """Return the splits of a new run on `path`, given the other keys of the `data` section."""
    return open_run_splits(DataSettings(str(path), **data_settings), seed).splits


def get_class_names(split):
    return [split.classes[label] for label in split.labels]


def compute_abs_error(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float))


class BytesReader(ImageReader):
    def __init__(self, contents):
        self.contents = contents

    def get_name(self, row):
        return f"image {row}"

    def read(self, row):
        return EncodedImage(self.contents[row])


def create_bytes_split(*contents):
    return Split.from_class_names(BytesReader(contents), ["any"] * len(contents))
