"""`data.loader: ffcv`. The oracle is FFCV's stock loader on the same pack."""

import shutil
import threading
from dataclasses import replace

import pytest
import torch

from dcnn.data import ImageData
from dcnn.data.backends.base import LoaderContext
from dcnn.data.decoding.image import UnreadableImageError
from dcnn.data.packing import pack_dataset
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.sampler import ShardSpec
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings

pytestmark = [pytest.mark.ffcv, pytest.mark.slow]

# Leaves the pixels in 0..255.
IDENTITY_PREPROCESSING = Preprocessing(16, 3, (0.0,) * 3, (1 / 255,) * 3, 0.875, "bilinear")
DATA_OPTIONS = {
    "batch_size": 6,
    "train_sizes": [[2, 12]],
    "preprocessing": IDENTITY_PREPROCESSING,
    "workers": 2,
}


@pytest.fixture(scope="module")
def pack(image_directory, tmp_path_factory):
    destination = tmp_path_factory.mktemp("pack")
    pack_dataset(DataSettings(str(image_directory)), destination)
    return destination


@pytest.fixture(scope="module")
def data(pack):
    """Shared, because FFCV compiles its pipeline for seconds."""
    return ImageData(pack, loader="ffcv", **DATA_OPTIONS)


def load_steps(loader, steps, shard):
    return list(loader.iter_train_batches(steps, LoaderContext(shard, worker_count=2)))


def test_sample_order_and_sizes_equal_native_loader(pack, data):
    expected = ImageData(pack, **DATA_OPTIONS).train_batches(range(10))
    for (images, labels), (native_images, native_labels) in zip(
        data.train_batches(range(10)), expected, strict=True
    ):
        assert torch.equal(labels, native_labels)
        assert images.shape == native_images.shape
        # A class is a hue, so the dominant channel identifies it.
        assert torch.equal(images.mean((2, 3)).argmax(1), labels)


def test_crops_are_independent_of_resume_and_sharding(data):
    expected = [images for images, _ in data.train_batches(range(10))]
    batches_by_rank = [
        load_steps(data.loaders["train"], range(3, 10), ShardSpec(rank, 3)) for rank in range(3)
    ]
    for step, rank_batches in enumerate(zip(*batches_by_rank, strict=True), 3):
        assert torch.equal(torch.cat([images for images, _ in rank_batches]), expected[step])
    assert len(torch.cat(expected[:8]).unique(dim=0)) == 48


def test_mirror_flips_same_samples_as_native_loader(pack, data):
    def compute_flip_mask(loader):
        unmirrored_loader = replace(loader, settings=replace(loader.settings, mirror=False))
        [(actual, _)], [(unmirrored, _)] = (
            load_steps(batch_loader, range(1), ShardSpec()) for batch_loader in (loader, unmirrored_loader)
        )
        is_flipped = (actual != unmirrored).flatten(1).any(1)
        assert torch.equal(actual[is_flipped], unmirrored[is_flipped].flip(3))
        return is_flipped.tolist()

    expected = compute_flip_mask(ImageData(pack, **DATA_OPTIONS).loaders["train"])
    assert compute_flip_mask(data.loaders["train"]) == expected
    assert set(expected) == {False, True}


def test_validation_equals_stock_ffcv_center_crop(pack, data):
    images, labels = (torch.cat(parts) for parts in zip(*data.val_dataloader(), strict=True))

    from ffcv.fields.decoders import CenterCropRGBImageDecoder
    from ffcv.loader import Loader

    thread_count = torch.get_num_threads()
    pipelines = {"image": [CenterCropRGBImageDecoder((16, 16), 0.875)], "label": None}
    [(expected,)] = Loader(str(pack / "val.beton"), 9, num_workers=1, pipelines=pipelines)
    torch.set_num_threads(thread_count)
    assert torch.equal(images.round().byte().permute(0, 2, 3, 1), torch.from_numpy(expected))
    assert labels.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_iteration_leaves_no_thread_and_keeps_torch_thread_count(data):
    threads, thread_count = set(threading.enumerate()), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        next(data.train_batches(range(100)))
        assert len(list(data.train_dataloader())) == 4
        data.close()
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(thread_count)
    assert set(threading.enumerate()) <= threads


def test_corrupt_sample_raises_with_its_batch(pack, data, tmp_path):
    backup_path = shutil.copy(pack / "val.beton", tmp_path)
    with (pack / "val.beton").open("r+b") as file:
        file.seek(file.read().rindex(b"\xff\xda") + 20)
        file.write(b"corrupt")
    try:
        batches = iter(data.val_dataloader())
        assert len(next(batches)[1]) == 6
        with pytest.raises(UnreadableImageError, match=r"class2/2\.jpg"):
            next(batches)
    finally:
        shutil.copyfile(backup_path, pack / "val.beton")


def test_unsupported_data_is_rejected(pack, image_directory):
    for path, options, message in [
        (image_directory, {}, "data.path is not a pack"),
        (pack, {"in_memory": True}, "Unset data.dataset and data.in_memory"),
        (pack, {"image_size": [8, 12]}, "only square RGB center crops.*3×8×12"),
    ]:
        with pytest.raises(UserError, match=message):
            ImageData(path, loader="ffcv", batch_size=4, **options).setup()
