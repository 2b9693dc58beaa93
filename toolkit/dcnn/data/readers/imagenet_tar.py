"""ImageNet's official tar files, read in place."""

import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dcnn.data.dataset import ImageReader, Layout, RandomAccessFile, Split, StoredImage
from dcnn.data.decoding.image import EncodedImage, UnreadableImageError
from dcnn.data.readers.image_folder import is_image
from dcnn.data.readers.label_files import read_labels
from dcnn.errors import UserError

TRAIN_TAR = "ILSVRC2012_img_train.tar"
VAL_TAR = "ILSVRC2012_img_val.tar"
DEVKIT = "ILSVRC2012_devkit_t12"

# A name, and the offset and size of its bytes in the outermost file.
Member = tuple[str, int, int]


@dataclass
class TarReader(ImageReader):
    file: RandomAccessFile
    members: list[Member]

    def get_name(self, row: int) -> str:
        return f"{self.file.path}/{self.members[row][0]}"

    def get_relative_names(self) -> list[str]:
        return [name for name, _, _ in self.members]

    def read(self, row: int) -> StoredImage:
        try:
            return EncodedImage(self.file.read(*self.members[row][1:]))
        except OSError as error:
            raise UnreadableImageError(self.get_name(row), str(error.strerror)) from error


def find_tar_layout(root: Path, val_labels_path: Path | None) -> Layout:
    """Return the splits whose official tar files are in `root`; none if there are no such files."""
    layout: Layout = {}
    if (root / TRAIN_TAR).is_file():
        layout["train"] = partial(_open_train_tar, root / TRAIN_TAR)
    if (root / VAL_TAR).is_file():
        layout["val"] = partial(_open_val_tar, root / VAL_TAR, val_labels_path or _find_devkit(root))
    return layout


def _open_train_tar(path: Path) -> Split:
    """Open a tar that holds one tar per class, in the order of the extracted directories."""
    members: list[Member] = []
    with _open_archive(path) as archive:
        for entry in sorted(_list_files(archive), key=lambda entry: Path(entry.name).stem):
            if entry.name.endswith(".tar") and not Path(entry.name).name.startswith("."):
                with tarfile.open(fileobj=archive.extractfile(entry), mode="r:") as class_archive:
                    members += _list_images(class_archive, f"{Path(entry.name).stem}/", entry.offset_data)
    return Split.from_class_names(
        _create_reader(path, members), [name.split("/")[0] for name, _, _ in members]
    )


def _open_val_tar(path: Path, labels_path: Path | None) -> Split:
    if labels_path is None:
        raise UserError(f"{path} has no labels. Put {DEVKIT}.tar.gz beside it, or name a label file.")
    with _open_archive(path) as archive:
        members = _list_images(archive, "", 0)
    return Split.from_class_names(
        _create_reader(path, members), read_labels(labels_path, [name for name, _, _ in members], set())
    )


def _find_devkit(directory: Path) -> Path | None:
    return next(
        filter(Path.exists, (directory / f"{DEVKIT}{suffix}" for suffix in (".tar.gz", ".tar", ""))), None
    )


def _create_reader(path: Path, members: list[Member]) -> TarReader:
    if not members:
        raise UserError(
            f"{path} does not hold what the official file does. Extract it into class directories."
        )
    return TarReader(RandomAccessFile(path), members)


def _list_images(archive: tarfile.TarFile, prefix: str, base_offset: int) -> list[Member]:
    named_entries = ((Path(entry.name).name, entry) for entry in _list_files(archive))
    return sorted(
        (prefix + name, base_offset + entry.offset_data, entry.size)
        for name, entry in named_entries
        if is_image(name)
    )


def _list_files(archive: tarfile.TarFile) -> list[tarfile.TarInfo]:
    entries = archive.getmembers()
    # tarfile takes a missing or corrupt header for the end, which would silently drop the classes after it.
    assert archive.fileobj is not None
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(2 * tarfile.BLOCKSIZE) != bytes(2 * tarfile.BLOCKSIZE):
        raise tarfile.ReadError("no end-of-archive marker")
    return [entry for entry in entries if entry.isfile()]


@contextmanager
def _open_archive(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path, "r:") as archive:
            yield archive
    except tarfile.TarError as error:
        raise UserError(f"{path} is truncated or corrupt ({error}). Download it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
