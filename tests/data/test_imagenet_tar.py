import io
import tarfile

import numpy as np
import pytest

from dcnn.cli.main import main
from dcnn.errors import UserError
from tests.support.images import encode_image, get_class_names, make_image, open_splits, write_file

# As in the real devkit, the numbers do not follow the synsets' order.
SYNSET_BY_CLASS_ID = {1: "n02119789", 2: "n01440764", 3: "n02100735"}
GROUND_TRUTH = [3, 1, 1, 2]
TRAIN_FILES = {
    f"{name}/{name}_{n}.JPEG": encode_image(make_image(seed=9 * i + n))
    for i, name in SYNSET_BY_CLASS_ID.items()
    for n in (7, 10)
}
VAL_FILES = {
    f"ILSVRC2012_val_{number:08d}.JPEG": encode_image(make_image(seed=99 + number)) for number in (3, 1, 4, 2)
}


def create_tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def create_devkit_files():
    from scipy.io import savemat

    synsets, buffer = (
        np.array([*SYNSET_BY_CLASS_ID.items()], [("ILSVRC2012_ID", "O"), ("WNID", "O")]),
        io.BytesIO(),
    )
    savemat(buffer, {"synsets": synsets[:, None]})
    ground_truth = "".join(f"{class_id}\n" for class_id in GROUND_TRUTH).encode()
    files = {"meta.mat": buffer.getvalue(), "ILSVRC2012_validation_ground_truth.txt": ground_truth}
    return {f"ILSVRC2012_devkit_t12/data/{name}": content for name, content in files.items()}


@pytest.fixture
def download(tmp_path):
    class_archives = {
        f"{synset}.tar": create_tar(
            {name.split("/")[1]: image for name, image in TRAIN_FILES.items() if synset in name}
        )
        for synset in SYNSET_BY_CLASS_ID.values()
    }
    write_file(tmp_path / "download/ILSVRC2012_img_train.tar", create_tar(class_archives))
    write_file(tmp_path / "download/ILSVRC2012_img_val.tar", create_tar(VAL_FILES))
    return write_file(
        tmp_path / "download/ILSVRC2012_devkit_t12.tar.gz", create_tar(create_devkit_files(), "w:gz")
    ).parent


def assert_is_imagenet(path, **options):
    splits = open_splits(path, **options)
    assert get_class_names(splits["train"]) == [name.split("/")[0] for name in sorted(TRAIN_FILES)]
    assert get_class_names(splits["val"]) == [SYNSET_BY_CLASS_ID[class_id] for class_id in GROUND_TRUTH]
    for split, files in ((splits["train"], TRAIN_FILES), (splits["val"], VAL_FILES)):
        assert [split.read(index).content for index in range(len(split))] == [files[n] for n in sorted(files)]


def test_official_files_are_read_and_packed_without_extraction(download, tmp_path):
    assert_is_imagenet(download)
    assert main(["pack", str(download), str(tmp_path / "pack")]) == 0
    assert_is_imagenet(tmp_path / "pack")


def test_official_class_numbers_require_devkit(tmp_path):
    for directory, files in (("train", TRAIN_FILES), ("val", VAL_FILES), ("", create_devkit_files())):
        for name, content in files.items():
            write_file(tmp_path / directory / name, content)
    labels_path = tmp_path / "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt"
    assert_is_imagenet(tmp_path, val_labels=str(labels_path))
    assert_is_imagenet(tmp_path, val_labels=str(labels_path.parents[1]))
    labels_path.with_name("meta.mat").unlink()
    with pytest.raises(UserError, match="as numbers"):
        assert_is_imagenet(tmp_path, val_labels=str(labels_path))


@pytest.mark.parametrize("name", ["img_train.tar", "img_val.tar", "devkit_t12.tar.gz"])
def test_truncated_download_is_refused(download, name):
    path = download / f"ILSVRC2012_{name}"
    with tarfile.open(path) as archive:
        last_member_offset = archive.getmembers()[-1].offset
    content = path.read_bytes()
    for size in (0, 200) if name.endswith(".gz") else (0, 700, last_member_offset):
        path.write_bytes(content[:size])
        with pytest.raises(UserError, match=f"{name} is .*corrupt"):
            assert_is_imagenet(download)


def test_missing_devkit_error_names_file(download):
    (download / "ILSVRC2012_devkit_t12.tar.gz").unlink()
    with pytest.raises(UserError, match="Put ILSVRC2012_devkit_t12"):
        assert_is_imagenet(download)
