"""A step's global batch depends on the keys, the seed and the step, and on nothing else."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import v2

from dcnn.data.backends.base import LoaderContext
from dcnn.data.backends.native import NativeBackend
from dcnn.data.backends.resident import ResidentImages
from dcnn.data.dataset import ArrayReader, Split
from dcnn.data.loader import BatchLoader, iter_center_crops
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.readers.factory import find_layout
from dcnn.data.sampler import ShardSpec
from dcnn.data.transforms.custom import CustomTransform
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from tests.support.images import write_class_directories

ALL_AUGMENTATIONS = {
    "shift": 2,
    "rotate": 10,
    "zoom": 0.1,
    "color_jitter": 0.4,
    "randaugment": 2,
    "mirror": True,
    "vertical_flip": True,
    "random_erasing": 0.5,
    "mixup": 0.8,
    "cutmix": 1.0,
    "label_smoothing": 0.1,
}
# Leaves the pixels in 0..255.
IDENTITY_PREPROCESSING = Preprocessing(16, 3, (0.0,) * 3, (1 / 255,) * 3, 1.0, "bilinear")
NON_SQUARE = replace(IDENTITY_PREPROCESSING, image_size=(12, 18))


@pytest.fixture(scope="module")
def jpeg_split(tmp_path_factory):
    root = write_class_directories(tmp_path_factory.mktemp("images"), train=11)
    return find_layout(DataSettings(str(root)))["train"]()


def make_indexed_split(image_count):
    """Make a split in which each image's pixels and label equal its index."""
    pixels = np.arange(image_count, dtype=np.uint8).repeat(16 * 16 * 3).reshape(image_count, 16, 16, 3)
    classes = [str(index) for index in range(image_count)]
    return Split(ArrayReader("indexed", pixels), np.arange(image_count), np.arange(image_count), classes)


def create_loader(
    split, seed=0, preprocessing=IDENTITY_PREPROCESSING, transform=None, is_resident=None, **options
):
    settings, resident_images = DataSettings(**options), None
    if settings.in_memory if is_resident is None else is_resident:
        [crops] = iter_center_crops(split, preprocessing, range(len(split)), len(split), 0)
        resident_images = ResidentImages(lambda: crops)
    backend, transform = NativeBackend([split], True), transform and CustomTransform(transform)
    return BatchLoader(split, settings, preprocessing, seed, backend, True, resident_images, transform)


def load_global_batches(split, steps, world_size=1, accumulation=1, worker_count=0, **options):
    """Return the images and the targets of all ranks and steps, in the order of the global batches."""
    loader = create_loader(split, **options)
    shards = [ShardSpec(rank, world_size, accumulation) for rank in range(world_size)]
    batches_by_rank = [
        list(loader.iter_train_batches(steps, LoaderContext(shard, worker_count=worker_count)))
        for shard in shards
    ]
    batches = [batch for rank_batches in zip(*batches_by_rank, strict=True) for batch in rank_batches]
    return [torch.cat(tensors) for tensors in zip(*batches, strict=True)]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("in_memory", "preprocessing"), [(False, NON_SQUARE), (True, IDENTITY_PREPROCESSING)]
)
@pytest.mark.parametrize(
    ("batch_size", "world_size", "accumulation", "worker_count"),
    [(12, 2, 2, 3), (15, 3, 1, 1), (15, 5, 3, 2), (1, 1, 1, 2)],
)
def test_global_batch_is_independent_of_sharding_and_workers(
    jpeg_split, in_memory, preprocessing, batch_size, world_size, accumulation, worker_count
):
    options = {
        "batch_size": batch_size,
        "in_memory": in_memory,
        "preprocessing": preprocessing,
        **ALL_AUGMENTATIONS,
    }
    expected = load_global_batches(jpeg_split, range(4), **options)
    actual = load_global_batches(jpeg_split, range(4), world_size, accumulation, worker_count, **options)
    assert_identical(actual, expected)
    last_batch = load_global_batches(jpeg_split, range(3, 4), **options)
    assert_identical(last_batch, [tensor[3 * batch_size :] for tensor in expected])
    assert not torch.equal(load_global_batches(jpeg_split, range(4), seed=1, **options)[0], expected[0])


def add_global_noise(images):
    return images + torch.rand(()) + np.random.random() + random.random()


def test_global_generators_are_unchanged(jpeg_split):
    def get_rng_states():
        return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()

    expected = get_rng_states()
    load_global_batches(jpeg_split, range(2), batch_size=8, transform=add_global_noise, **ALL_AUGMENTATIONS)
    np.testing.assert_equal(get_rng_states(), expected)


@pytest.mark.parametrize("in_memory", [False, True])
def test_epoch_has_each_image_once_and_drops_a_new_remainder(in_memory):
    images, labels = load_global_batches(make_indexed_split(23), range(8), batch_size=5, in_memory=in_memory)
    assert_identical(images.mean((1, 2, 3)).round().long(), labels)
    first_epoch, second_epoch = map(set, labels.view(2, 20).tolist())
    assert len(first_epoch) == len(second_epoch) == 20
    assert first_epoch != second_epoch


@pytest.mark.parametrize(
    "keys", [{}, ALL_AUGMENTATIONS, {"shift": 3, "mirror": True, "vertical_flip": True}, {"shift": 20}]
)
def test_resident_images_equal_streamed_images(jpeg_split, keys):
    keys = {"batch_size": 8, "in_memory": True, "preprocessing": NON_SQUARE, **keys}
    expected = load_global_batches(jpeg_split, range(3), is_resident=False, **keys)
    assert_identical(load_global_batches(jpeg_split, range(3), **keys), expected)


def test_resident_cifar_batch_takes_four_kernels():
    class KernelRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if not operator.is_view:
                kernels.append(operator)
            return operator(*args, **kwargs or {})

    loader, kernels = (
        create_loader(make_indexed_split(8), batch_size=4, in_memory=True, shift=4, mirror=True),
        [],
    )
    batches = loader.iter_train_batches(range(2), LoaderContext())
    next(batches)
    with KernelRecorder():
        next(batches)
    assert 0 < len(kernels) <= 4, kernels


@pytest.mark.parametrize("keys", [{"in_memory": True}, {"crop": "center"}, {}])
def test_mirror_flips_about_half(jpeg_split, keys):
    unmirrored, _ = load_global_batches(jpeg_split, range(4), batch_size=32, mirror=False, **keys)
    actual, _ = load_global_batches(jpeg_split, range(4), batch_size=32, mirror=True, **keys)
    is_flipped = (actual != unmirrored).flatten(1).any(1)
    assert_identical(actual[is_flipped], unmirrored[is_flipped].flip(3))
    assert 45 < is_flipped.sum() < 83


@pytest.mark.parametrize("in_memory", [False, True])
def test_train_sizes_set_short_side_by_epoch(jpeg_split, in_memory):
    options = {"batch_size": 16, "train_sizes": [[1, 8], [3, 10]], "in_memory": in_memory}
    loader, context = (
        create_loader(jpeg_split, preprocessing=NON_SQUARE, **options),
        LoaderContext(worker_count=1),
    )
    shapes = [images.shape[2:] for images, _ in loader.iter_train_batches(range(8), context)]
    assert shapes == [(12, 18)] * 2 + [(8, 12)] * 4 + [(10, 15)] * 2
    assert next(loader.iter_eval_batches(context))[0].shape[2:] == (12, 18)


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(("count", "world_size"), [(7, 1), (7, 2), (7, 3), (2, 3), (13, 6)])
def test_evaluation_has_each_image_once_and_equal_batch_counts(in_memory, count, world_size):
    loader = create_loader(make_indexed_split(count), batch_size=6, in_memory=in_memory)
    contexts = [LoaderContext(ShardSpec(rank, world_size), worker_count=1) for rank in range(world_size)]
    batches_by_rank = [list(loader.iter_eval_batches(context)) for context in contexts]
    assert {len(batches) for batches in batches_by_rank} == {loader.count_eval_batches(contexts[0].shard)}
    batches = [batch for batches in batches_by_rank for batch in batches]
    assert all(len(labels) <= 6 // world_size for _, labels in batches)
    images, labels = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
    assert sorted(labels.tolist()) == list(range(count))
    assert_identical(images[:, 0, 0, 0].round().long(), labels)


def test_indivisible_batch_size_is_rejected():
    with pytest.raises(UserError, match=r"10 does not divide among 2 ranks × 2.*Try 12"):
        ShardSpec(0, 2, 2).get_micro_batches(10)


@pytest.mark.parametrize("keys", [{"mixup": 1.0}, {"cutmix": 1.0}, {"mixup": 1.0, "cutmix": 1.0}])
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_mixed_targets_equal_pixel_fractions(keys, batch_size):
    keys = {"batch_size": batch_size, "in_memory": True, "preprocessing": NON_SQUARE, **keys}
    images, targets = load_global_batches(make_indexed_split(10), range(20), **keys)
    torch.testing.assert_close(images.mean((1, 2, 3)), targets @ torch.arange(10.0))
    torch.testing.assert_close(targets.sum(1), torch.ones(len(targets)))
    mixed_fraction = ((targets > 0).sum(1) == 2).float().mean()
    assert mixed_fraction >= 0.7 if batch_size > 1 else mixed_fraction == 0
    is_blended = (images - images.round()).abs().flatten(1).amax(1) > 1e-3
    assert is_blended.any() == ("mixup" in keys and batch_size > 1)


def test_smoothed_targets_give_torch_smoothed_loss():
    _, labels = load_global_batches(make_indexed_split(10), range(1), batch_size=10)
    _, targets = load_global_batches(make_indexed_split(10), range(1), batch_size=10, label_smoothing=0.2)
    logits, loss_fn = torch.randn(10, 10), torch.nn.functional.cross_entropy
    torch.testing.assert_close(loss_fn(logits, targets), loss_fn(logits, labels, label_smoothing=0.2))


@pytest.mark.parametrize(
    "transform", [lambda images: images, lambda images, labels: (images, labels), v2.Identity()]
)
def test_identity_transform_changes_no_bit(transform):
    split, options = make_indexed_split(256), {"batch_size": 256, "in_memory": True}
    expected = load_global_batches(split, range(1), **options)
    assert_identical(load_global_batches(split, range(1), transform=transform, **options), expected)


def test_transform_is_seeded_by_step_and_micro_batch():
    split, options = make_indexed_split(4), {"batch_size": 4, "world_size": 2, "transform": add_global_noise}
    images, labels = load_global_batches(split, range(3), **options)
    assert len((images[:, 0, 0, 0] - labels).round(decimals=1).unique()) == 6
    assert_identical(load_global_batches(split, range(2, 3), **options)[0], images[8:])


def test_transform_may_return_probabilities():
    options = {"batch_size": 5, "transform": v2.MixUp(num_classes=10), "cutmix": 1.0}
    images, targets = load_global_batches(make_indexed_split(10), range(4), **options)
    torch.testing.assert_close(images.mean((1, 2, 3)), targets @ torch.arange(10.0))


@pytest.mark.parametrize(
    ("transform", "description"),
    [
        (lambda images: images[1:], r"torch.float32 of shape \(3, 3, 16, 16\)"),
        (lambda images: images.byte(), "torch.uint8"),
        (lambda images, labels: None, "NoneType"),
    ],
)
def test_invalid_transform_result_is_rejected(transform, description):
    with pytest.raises(UserError, match=rf"data.transform must return .* but it returned {description}"):
        load_global_batches(make_indexed_split(4), range(1), batch_size=4, transform=transform)


@pytest.mark.gpu
@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("keys", [{"shift": 2, "mirror": True}, ALL_AUGMENTATIONS | {"random_erasing": 0.0}])
def test_gpu_batches_match_cpu_while_device_is_busy(jpeg_split, in_memory, keys):
    loader, steps = create_loader(jpeg_split, batch_size=8, in_memory=in_memory, **keys), range(12)
    expected = list(loader.iter_train_batches(steps, LoaderContext()))
    actual, matrix = [], torch.ones(4096, 4096, device="cuda")
    for batch in loader.iter_train_batches(steps, LoaderContext(device=matrix.device, worker_count=2)):
        matrix @ matrix  # delays the clones until later batches have been built
        actual.append([tensor.clone() for tensor in batch])
    for (images, targets), (expected_images, expected_targets) in zip(actual, expected, strict=True):
        assert images.is_cuda
        assert (images.cpu() - expected_images).abs().mean() < 1
        torch.testing.assert_close(targets.cpu(), expected_targets)


@pytest.mark.gpu
@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("keys", [{"shift": 2, "mirror": True}, ALL_AUGMENTATIONS | {"randaugment": 0}])
def test_gpu_batches_need_no_synchronization(jpeg_split, in_memory, keys):
    loader = create_loader(jpeg_split, batch_size=8, in_memory=in_memory, transform=add_global_noise, **keys)
    batches = loader.iter_train_batches(
        range(9), LoaderContext(device=torch.device("cuda", 0), worker_count=2)
    )
    next(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(batches)) == 8
    finally:
        torch.cuda.set_sync_debug_mode("default")
