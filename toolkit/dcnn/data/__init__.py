"""Image reading, decoding and batching. `ImageData` is imported lazily, because it imports Lightning."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dcnn.data.datamodule import ImageData

__all__ = ["ImageData"]


def __getattr__(name: str) -> Any:
    if name != "ImageData":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dcnn.data.datamodule import ImageData

    return ImageData
