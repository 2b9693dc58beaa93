import subprocess
import sys

import lightning
import pytest
import torch
from torchvision.transforms import v2

from dcnn.data import ImageData
from dcnn.errors import UserError
from tests.support.images import write_class_directories

DATA_OPTIONS = {"batch_size": 4, "image_size": 8, "workers": 1}


@pytest.fixture
def root(tmp_path):
    return write_class_directories(tmp_path / "images")


class BatchRecorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.train_images, self.val_count = [], 0

    def training_step(self, batch):
        self.train_images.append(batch[0])
        return self.weight * batch[0].mean()

    def validation_step(self, batch):
        self.val_count += len(batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
@pytest.mark.parametrize("accumulation", [1, 2])
def test_stock_trainer_resumes_mid_epoch(root, tmp_path, accumulation):
    def run_trainer(max_steps, checkpoint_path=None):
        model = BatchRecorder()
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=max_steps, accumulate_grad_batches=accumulation, barebones=True
        )
        trainer.fit(model, ImageData(root, **DATA_OPTIONS), ckpt_path=checkpoint_path)
        trainer.save_checkpoint(tmp_path / "stopped.ckpt")
        return model

    first, second = run_trainer(8), run_trainer(18, tmp_path / "stopped.ckpt")
    expected = [images for images, _ in ImageData(root, **DATA_OPTIONS).train_batches(range(18))]
    assert torch.equal(torch.cat(first.train_images + second.train_images), torch.cat(expected))
    assert (first.val_count, second.val_count) == (6, 12)


def test_each_pass_without_trainer_is_next_epoch(root):
    data = ImageData(root, **DATA_OPTIONS)
    loader = data.train_dataloader()
    iter(loader)
    batches = [images for _ in range(2) for images, _ in loader]
    assert len(loader) == data.steps_per_epoch == 6
    assert torch.equal(torch.cat(batches), torch.cat([images for images, _ in data.train_batches(range(12))]))


def test_transform_is_built_from_class_path_or_callable(root):
    expected, _ = next(ImageData(root, **DATA_OPTIONS).train_batches(range(1)))
    spec = {"class_path": "torchvision.transforms.v2.RandomVerticalFlip", "init_args": {"p": 1.0}}
    for transform in (spec, v2.RandomVerticalFlip(p=1.0)):
        data = ImageData(root, transform=transform, **DATA_OPTIONS)
        assert torch.equal(next(data.train_batches(range(1)))[0], expected.flip(2))
        torch.testing.assert_close(
            list(data.val_dataloader()), list(ImageData(root, **DATA_OPTIONS).val_dataloader())
        )


def test_resident_images_are_decoded_once_and_only_a_cache(root, tmp_path, monkeypatch):
    data = ImageData(root, in_memory=True, **DATA_OPTIONS)
    data.setup()
    moved_root = root.rename(tmp_path / "moved")
    actual = list(data.train_dataloader())
    monkeypatch.setattr("dcnn.data.datamodule.MAX_RESIDENT_BYTES", 0)
    expected = list(ImageData(moved_root, in_memory=True, **DATA_OPTIONS).train_dataloader())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_train_class_counts_follow_classes(root):
    (root / "train/class1/0.jpg").unlink()
    assert ImageData(root, **DATA_OPTIONS).train_class_counts == [8, 7, 8]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"batchsize": 4}, "Did you mean batch_size"),
        ({"batch_size": 25}, "only 24 training images"),
        ({"batch_size": 0}, "data.batch_size is 0"),
        ({"dataset": "cifar-10"}, "Did you mean cifar10"),
        ({"mixup": float("nan")}, "data.mixup is nan"),
        ({"train_sizes": [[5, 8], [0, 16]]}, "increasing epochs"),
        ({"train_sizes": [[0]]}, "pairs"),
        ({"train_sizes": [[0, 0]]}, "pairs"),
        ({"val_labels": "missing.csv"}, "Cannot read missing.csv"),
    ],
)
def test_invalid_key_is_rejected(root, keys, message):
    with pytest.raises(UserError, match=message):
        ImageData(root, **keys).setup()


TWO_RANK_SCRIPT = """
import os, sys, torch, torch.distributed as dist
from dcnn.data import ImageData
from dcnn.errors import UserError

root, keys = sys.argv[1], dict(batch_size=4, image_size=8, normalize="mean_image", workers=0)
[(expected, _)] = ImageData(root, **keys).train_batches(range(1))
rank = int(os.fork() == 0)
dist.init_process_group("gloo", init_method=f"file://{root}/../rendezvous", rank=rank, world_size=2)
scans = []
sys.addaudithook(lambda event, args: scans.append(args) if event == "os.scandir" else None)
[(images, _)] = ImageData(root, **keys).train_batches(range(1))
assert torch.equal(images, expected[2 * rank : 2 * rank + 2])
try:
    ImageData(root + "/missing").setup()
except UserError:
    os.write(1, f"rank {rank} scanned: {bool(scans)}\\n".encode())
dist.barrier()
dist.destroy_process_group()
"""


def run_python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.mark.slow
def test_rank_zero_scans_and_all_ranks_raise(root):
    assert sorted(run_python(TWO_RANK_SCRIPT, root).splitlines()) == [
        "rank 0 scanned: True",
        "rank 1 scanned: False",
    ]


@pytest.mark.slow
def test_loading_needs_no_optional_dependency(root):
    code = """
import sys, dcnn.data.loader, dcnn.data.splits, dcnn.data.verify
print({"lightning", "numba", "ffcv"} & set(sys.modules))
sys.modules.update(ffcv=None, cv2=None, mlxtend=None)
print(len(list(dcnn.data.ImageData(sys.argv[1], batch_size=4, image_size=8).train_dataloader())))
"""
    assert run_python(code, root).split() == ["set()", "6"]
