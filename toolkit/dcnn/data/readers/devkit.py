"""ImageNet's development kit, which defines the class numbers of the official validation labels."""

import io
import tarfile
import zlib
from pathlib import Path

from dcnn.errors import UserError

GROUND_TRUTH_FILE_NAME = "ILSVRC2012_validation_ground_truth.txt"
_SYNSETS_FILE_NAME = "meta.mat"


def is_devkit(path: Path) -> bool:
    """Recognize the archive, its extracted directory, or the ground truth file beside the synset table."""
    is_extracted = path.name == GROUND_TRUTH_FILE_NAME and path.with_name(_SYNSETS_FILE_NAME).is_file()
    return (
        is_extracted
        or path.name.endswith((".tar.gz", ".tar"))
        or (path / "data" / _SYNSETS_FILE_NAME).is_file()
    )


def read_validation_synsets(path: Path) -> dict[str, str]:
    """Return the synset of each validation image, by the image's name without its suffix."""
    from scipy.io import loadmat, matlab  # slow to import

    try:
        contents = _read_files(path)
        synset_rows = loadmat(io.BytesIO(contents[_SYNSETS_FILE_NAME]), squeeze_me=True)["synsets"]
        synsets = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synset_rows}
        class_ids = contents[GROUND_TRUTH_FILE_NAME].split()
        return {
            f"ILSVRC2012_val_{line:08d}": synsets[int(class_id)] for line, class_id in enumerate(class_ids, 1)
        }
    except (
        OSError,
        EOFError,
        KeyError,
        ValueError,
        zlib.error,
        tarfile.TarError,
        matlab.MatReadError,
    ) as error:
        raise UserError(f"{path} is corrupt or is not the ILSVRC2012 devkit. Download it again.") from error


def _read_files(path: Path) -> dict[str, bytes]:
    names = (GROUND_TRUTH_FILE_NAME, _SYNSETS_FILE_NAME)
    if path.is_dir() or path.name == GROUND_TRUTH_FILE_NAME:
        directory = path / "data" if path.is_dir() else path.parent
        return {name: (directory / name).read_bytes() for name in names}
    with tarfile.open(path) as archive:
        members = ((Path(entry.name).name, entry) for entry in archive if Path(entry.name).name in names)
        return {name: file.read() for name, entry in members if (file := archive.extractfile(entry))}
