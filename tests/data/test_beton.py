"""The real FFCV is the oracle for the file format, in both directions."""

import numpy as np
import pytest

from dcnn.data import ImageData
from dcnn.data.packing import pack_dataset
from dcnn.data.readers import beton
from dcnn.data.readers.pack import open_pack
from dcnn.data.splits import open_source_splits
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from tests.support.images import compute_abs_error, encode_image, make_image, write_file

pytestmark = [pytest.mark.ffcv, pytest.mark.slow]


@pytest.mark.parametrize("os_cache", [True, False])
def test_ffcv_loader_reads_pack_with_image_larger_than_page(tmp_path, os_cache):
    from ffcv import Loader
    from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder

    colors = np.random.default_rng(0).integers(256, size=(8, 3), dtype=np.uint8)
    colors[1] = 90
    sizes_and_formats = [
        (40, "JPEG"),
        (50, "JPEG"),
        (1200, "BMP"),
        (1300, "BMP"),
        (30, "PNG"),
        (1700, "BMP"),
        (1300, "BMP"),
        (8, "JPEG"),
    ]
    for index, (color, (size, image_format)) in enumerate(zip(colors, sizes_and_formats, strict=True)):
        pixels = np.full((size, size + 8, 3), color)
        content = encode_image(pixels[..., 0] if index == 1 else pixels, image_format)
        write_file(tmp_path / f"source/class{index // 2}/{index}.jpg", content)
    pack_dataset(DataSettings(str(tmp_path / "source")), tmp_path / "pack")

    pipelines = {"image": [CenterCropRGBImageDecoder((4, 4), 1)], "label": [IntDecoder()]}
    loader = Loader(str(tmp_path / "pack/train.beton"), 8, 1, os_cache=os_cache, pipelines=pipelines)
    [(images, labels)] = [(images.copy(), labels.copy()) for images, labels in loader]
    assert labels.ravel().tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert compute_abs_error(images, colors[:, None, None]).max() <= 4


def test_reader_opens_ffcv_imagenet_files(tmp_path):
    from ffcv import DatasetWriter
    from ffcv.fields import IntField, RGBImageField

    np.random.seed(0)
    samples = [(make_image(40 + index, 48, index), index % 12) for index in range(24)]
    for split, subset in (("train", samples), ("val", samples[9:11])):
        image_field = RGBImageField(
            "proportion", max_resolution=500, compress_probability=0.5, jpeg_quality=90
        )
        writer = DatasetWriter(
            str(tmp_path / f"{split}_500_0.50_90.ffcv"),
            {"image": image_field, "label": IntField()},
            num_workers=2,
        )
        writer.from_indexed_dataset(subset, chunksize=5)

    splits = open_source_splits(DataSettings(str(tmp_path)))
    errors = [
        compute_abs_error(splits["train"].load_array(index), pixels).mean()
        for index, (pixels, _) in enumerate(samples)
    ]
    assert min(errors) == 0 < max(errors) < 6  # both raw and JPEG samples
    assert splits["train"].labels.tolist() == [label for _, label in samples]
    assert (splits["val"].labels.tolist(), splits["val"].classes) == ([9, 10], list(map(str, range(12))))
    assert len(list(ImageData(tmp_path, batch_size=8, image_size=16).train_dataloader())) == 3

    train_path = tmp_path / "train_500_0.50_90.ffcv"
    train_path.write_bytes(train_path.read_bytes()[:-48])
    with pytest.raises(UserError, match="truncated"):
        open_pack(train_path)


def test_dtypes_equal_those_of_ffcv():
    from ffcv import types

    assert (types.HeaderType, types.FieldDescType) == (beton.HEADER_DTYPE, beton.FIELD_DTYPE)
    assert (beton.ALLOCATION_DTYPE, beton.FFCV_VERSION) == (types.ALLOC_TABLE_TYPE, types.CURRENT_VERSION)


def test_reader_skips_other_ffcv_fields(tmp_path):
    import torch
    from ffcv import DatasetWriter, fields

    field_by_name = {
        "weight": fields.FloatField(),
        "mask": fields.BytesField(),
        "image": fields.RGBImageField(),
        "caption": fields.JSONField(),
        "label": fields.IntField(),
        "box": fields.NDArrayField(np.dtype("float32"), (4,)),
        "embedding": fields.TorchTensorField(torch.float32, (2,)),
    }
    samples = [
        (
            0.5,
            np.zeros(index, np.uint8),
            make_image(9, 7, index),
            {"a": index},
            2 - index,
            np.ones(4, np.float32),
            torch.ones(2),
        )
        for index in range(3)
    ]
    DatasetWriter(str(tmp_path / "train.beton"), field_by_name, num_workers=1).from_indexed_dataset(samples)
    split = open_pack(tmp_path / "train.beton")
    assert split.labels.tolist() == [2, 1, 0]
    np.testing.assert_array_equal(
        [split.load_array(index) for index in range(3)], [sample[2] for sample in samples]
    )
