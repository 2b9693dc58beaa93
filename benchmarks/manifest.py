"""What the manifest adds to a start and to a checkpoint: python -m benchmarks.manifest [--samples N]"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
from PIL import Image

import dcnn  # noqa: F401 (registers the models)
from benchmarks.timing import describe_hardware
from dcnn.data.dataset import FileReader, Split
from dcnn.data.manifest import Manifest
from dcnn.data.manifest.listing import SampleListing
from dcnn.data.manifest.record import Role
from dcnn.data.manifest.restore import restore_splits

FILE_COUNT = 61
IMAGES_PER_CLASS = 1281


@dataclass
class RepeatingReader(FileReader):
    """Has ImageNet-like names, but reads a few JPEG files of ImageNet's mean size from the page cache."""

    def get_name(self, row: int) -> str:
        return f"{self.root}/{row % FILE_COUNT}.jpg"


def create_split(directory: Path, sample_count: int) -> Split:
    rng = np.random.default_rng(0)
    for index in range(FILE_COUNT):
        Image.fromarray(rng.integers(256, size=(375, 500, 3), dtype=np.uint8)).save(
            directory / f"{index}.jpg"
        )
    classes = [f"n{label:08d}" for label in range(sample_count // IMAGES_PER_CLASS)]
    names = [
        name
        for synset in classes
        for name in sorted(f"{synset}/{synset}_{n}.JPEG" for n in rng.choice(40_000, IMAGES_PER_CLASS, False))
    ]
    rows = np.arange(len(names))
    return Split(RepeatingReader(str(directory), names), rows, rows // IMAGES_PER_CLASS, classes)


def measure_seconds(function: Callable[[], object]) -> str:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    function()
    return f"{time.perf_counter() - wall_start:.2f} s ({time.process_time() - cpu_start:.2f} s of CPU)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_281_000, help="ImageNet-21k has about 14,200,000")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        split = create_split(Path(directory), parser.parse_args().samples)
        # A random holdout, which compresses worse than separate splits do.
        is_held_out = np.random.default_rng(0).random(len(split)) < 0.1
        roles = np.where(is_held_out, Role.VAL, Role.TRAIN).astype(np.uint8)
        manifest_state = {}

        def start_run() -> None:
            manifest_state.update(
                Manifest.from_listings({"train": SampleListing(split)}, {"train": roles}).to_dict()
            )

        def resume_run(train_split: Split) -> None:
            restore_splits(Manifest.from_dict(manifest_state), {"train": train_split}, directory)[1].to_dict()

        repaired_split = split.subset(split.rows != len(split) // 3)
        print(f"{describe_hardware()}\n{len(split):,} samples")
        print(f"New run: {measure_seconds(start_run)}")
        print(f"Resume: {measure_seconds(lambda: resume_run(split))}")
        print(f"Resume after one image was removed: {measure_seconds(lambda: resume_run(repaired_split))}")
    model = timm.create_model("dcnn_vgg16", device="meta")
    checkpoint_bytes = 2 * 4 * sum(parameter.numel() for parameter in model.parameters())
    manifest_bytes = len(manifest_state["content"])
    print(
        f"Size: {manifest_bytes / 1e6:.1f} MB, {manifest_bytes / checkpoint_bytes:.1%} of "
        "dcnn_vgg16's weights and momentum"
    )


if __name__ == "__main__":
    main()
