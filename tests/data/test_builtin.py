"""torchvision's real downloaders, pointed at generated files on a loopback server."""

import gzip
import hashlib
import multiprocessing
import pickle
import shutil
import struct
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from torchvision import datasets

from dcnn.data import ImageData
from dcnn.data.readers.factory import find_layout
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from tests.support.images import write_class_directories, write_file

PIXELS = np.random.default_rng(0).integers(256, size=(20, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10


def compute_md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture(autouse=True)
def server_directory(tmp_path, monkeypatch):
    directory = tmp_path / "served"
    directory.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    base_url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.MNIST, "mirrors", [base_url])
    for dataset_class in (datasets.CIFAR10, datasets.CIFAR100):
        monkeypatch.setattr(dataset_class, "url", base_url + "cifar.tar.gz")
    yield directory
    server.shutdown()
    server.server_close()
    thread.join()


@pytest.fixture
def mnist_files(server_directory, monkeypatch):
    for prefix, image_count in (("train", 20), ("t10k", 10)):
        images = struct.pack(">4I", 0x803, image_count, 28, 28) + PIXELS[:image_count, 0, :28, :28].tobytes()
        labels = struct.pack(">2I", 0x801, image_count) + LABELS[:image_count].tobytes()
        write_file(server_directory / f"{prefix}-images-idx3-ubyte.gz", gzip.compress(images))
        write_file(server_directory / f"{prefix}-labels-idx1-ubyte.gz", gzip.compress(labels))
    monkeypatch.setattr(
        datasets.MNIST, "resources", [(file.name, compute_md5(file)) for file in server_directory.iterdir()]
    )


def read_mnist_sum(_):
    return int(find_layout(DataSettings(dataset="mnist"))["train"]().reader.pixels.sum())


@pytest.mark.usefixtures("mnist_files")
def test_concurrent_jobs_download_once_and_all_succeed(tmp_path, monkeypatch):
    original_download = datasets.mnist.download_and_extract_archive

    def record_download(url, *arguments, **options):
        with (tmp_path / "downloads").open("a") as log:
            print(url, file=log)
        original_download(url, *arguments, **options)

    monkeypatch.setattr(datasets.mnist, "download_and_extract_archive", record_download)
    with ProcessPoolExecutor(6, multiprocessing.get_context("fork"), torch.set_num_threads, [1]) as executor:
        assert list(executor.map(read_mnist_sum, range(6))) == [PIXELS[:, 0, :28, :28].sum()] * 6
    assert len((tmp_path / "downloads").read_text().split()) == len(datasets.MNIST.resources)


@pytest.mark.usefixtures("mnist_files")
def test_killed_download_is_repeated(tmp_path):
    expected, root = read_mnist_sum(0), tmp_path / "cache/dcnn"
    (root / ".MNIST.partial").touch()
    (root / "MNIST/raw/train-images-idx3-ubyte").write_bytes(b"")
    assert read_mnist_sum(0) == expected
    assert [path.name for path in root.iterdir()] == ["MNIST"]


def test_failed_download_keeps_files_of_user(tmp_path):
    path = write_file(tmp_path / "cache/dcnn/MNIST/raw/notes.txt", b"mine")
    with pytest.raises(UserError, match="Cannot read or download mnist"):
        read_mnist_sum(0)
    assert path.read_bytes() == b"mine"


@pytest.mark.usefixtures("mnist_files")
def test_mnist_is_downloaded_once(server_directory, tmp_path, capsys):
    data = ImageData(dataset="mnist", batch_size=10, normalize="none")
    data.prepare_data()
    shutil.rmtree(server_directory)
    assert (tmp_path / "cache/dcnn/MNIST").is_dir()
    assert (data.split_sizes, data.classes) == ({"train": 20, "test": 10}, list("0123456789"))
    [(images, labels)] = data.test_dataloader()
    torch.testing.assert_close(images, torch.from_numpy(PIXELS[:10, :1, :28, :28]) / 255)
    assert (labels.tolist(), data.val_dataloader(), capsys.readouterr().out) == (list(range(10)), [], "")
    assert ImageData(dataset="mnist", batch_size=10, holdout=0.5).split_sizes["val"] == 10


@pytest.mark.parametrize(("name", "key"), [("CIFAR10", "labels"), ("CIFAR100", "fine_labels")])
def test_cifar_is_downloaded(server_directory, tmp_path, monkeypatch, name, key):
    dataset_class, classes = getattr(datasets, name), list("jihgfedcba")
    directory = tmp_path / "content" / dataset_class.base_folder
    batch_path = write_file(
        directory / "batch", pickle.dumps({"data": PIXELS.reshape(20, -1), key: LABELS.tolist()})
    )
    meta_path = write_file(directory / "meta", pickle.dumps({"names": classes}))
    shutil.make_archive(server_directory / "cifar", "gztar", directory.parent)
    monkeypatch.setattr(dataset_class, "tgz_md5", compute_md5(server_directory / "cifar.tar.gz"))
    monkeypatch.setattr(
        dataset_class, "meta", {"filename": "meta", "key": "names", "md5": compute_md5(meta_path)}
    )
    for attribute_name in ("train_list", "test_list"):
        monkeypatch.setattr(dataset_class, attribute_name, [["batch", compute_md5(batch_path)]])
    split = find_layout(DataSettings(str(tmp_path / "root"), dataset=name.lower()))["test"]()
    assert (split.classes, split.labels.tolist()) == (classes, LABELS.tolist())
    np.testing.assert_array_equal(split.load_tensor(3), PIXELS[3])


@pytest.mark.parametrize("dataset", ["mnist", "cifar10"])
def test_failed_download_error_names_data_set(dataset):
    with pytest.raises(UserError, match=f"Cannot read or download {dataset}"):
        ImageData(dataset=dataset).prepare_data()


def test_split_directories_replace_named_data_set(tmp_path):
    data = ImageData(write_class_directories(tmp_path / "directories"), dataset="cifar10", batch_size=4)
    data.prepare_data()
    assert data.split_sizes == {"train": 24, "val": 6}
    assert (data.preprocessing.image_size, data.preprocessing.crop_pct) == (40, 1)


def test_digits_hold_out_one_fifth():
    data = ImageData(dataset="digits", batch_size=1000)
    [(images, labels)] = data.val_dataloader()
    assert (data.split_sizes["train"], images.shape) == (4000, (1000, 1, 28, 28))
    assert labels.bincount().tolist() == [100] * 10
    assert images[labels == 1].mean() < images[labels == 0].mean()  # a 1 has fewer bright pixels than a 0
