"""FFCV's own loader, with its decoders and crops, driven by our sample order.

This is the only module that imports FFCV. Each entry of the order that FFCV iterates over is a key that packs
a sample's row in the pack, its mirror flag and its crop seed. So a crop does not depend on FFCV's threads.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import groupby, takewhile

import numba
import numpy as np
import torch

from dcnn.data.backends.base import Crop, CropRequest, LoaderContext
from dcnn.data.dataset import Split
from dcnn.data.device import allocate_host_images
from dcnn.data.prefetch import map_in_threads
from dcnn.data.readers.pack import PackReader
from dcnn.data.transforms.random_crop import RandomCrop
from dcnn.data.transforms.resize import CenterCrop
from dcnn.distributed import get_global_rank
from dcnn.errors import UserError, import_extra

logger = logging.getLogger(__name__)

_ROW_BITS, _SEED_BITS = 32, 30
_CHECKSUM_THREAD_COUNT = 2  # threads that check the checksums of the next batches


@contextmanager
def _restore_process_state() -> Iterator[None]:
    """Undo FFCV's change of torch's thread count, which would alter CPU results, and OpenCV's variables."""
    thread_count, environment = torch.get_num_threads(), dict(os.environ)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())


with _restore_process_state():
    import_extra("ffcv", "ffcv")
    from ffcv.fields import RGBImageField
    from ffcv.fields.decoders import CenterCropRGBImageDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader
    from ffcv.loader.epoch_iterator import EpochIterator
    from ffcv.pipeline.compiler import Compiler
    from ffcv.reader import Reader

# Numba's default thread pool aborts the process if two threads enter it at once.
_PIPELINE_LOCK = threading.Lock()
# FFCV compiles a decoder for seconds and has no cache, and numba prints a traceback when one is collected.
_SAMPLE_DECODERS: dict[object, Callable[..., None]] = {}


def _compile_sample_decoder(decode_batch: Callable[..., np.ndarray]) -> Callable[..., None]:
    """Wrap the code of an FFCV decoder so that it decodes the sample of one key into `out[0]`."""
    decode_batch.is_parallel = False  # type: ignore[attr-defined]
    decode_batch = Compiler.compile(decode_batch)

    def decode_sample(key: int, out: np.ndarray, metadata: np.ndarray, storage: object) -> None:
        row = key & (1 << _ROW_BITS) - 1
        np.random.seed(key >> _ROW_BITS + 1)  # in compiled code, this seeds the thread's own generator
        byte_count = 3 * np.int64(metadata[row]["height"]) * np.int64(metadata[row]["width"])
        decode_batch(np.full(1, row), (out, np.empty((1, byte_count), np.uint8)), metadata, storage)
        if key >> _ROW_BITS & 1:
            for scanline in out[0]:
                for x in range(len(scanline) // 2):
                    for channel in range(3):
                        scanline[x, channel], scanline[-1 - x, channel] = (
                            scanline[-1 - x, channel],
                            scanline[x, channel],
                        )

    return Compiler.compile(decode_sample)


class _KeyedDecoder:
    """A mixin that runs one of FFCV's cropping decoders sample by sample, each under the seed in its key."""

    output_size: tuple[int, int]
    scale: tuple[float, float] | None
    ratio: tuple[float, float] | float

    def declare_state_and_memory(self, previous_state: object) -> tuple[object, object]:
        state, (output, _) = super().declare_state_and_memory(previous_state)  # type: ignore[misc]
        # The second buffer would hold the pack's largest image for every sample of five batches.
        return state, output

    def generate_code(self) -> Callable[..., np.ndarray]:
        crop_parameters = self.scale, self.ratio
        if crop_parameters not in _SAMPLE_DECODERS:
            _SAMPLE_DECODERS[crop_parameters] = _compile_sample_decoder(super().generate_code())  # type: ignore[misc]
        decode_sample, parallel_range = _SAMPLE_DECODERS[crop_parameters], Compiler.get_iterator()

        def decode(keys: np.ndarray, out: np.ndarray, metadata: np.ndarray, storage: object) -> np.ndarray:
            for index in parallel_range(len(keys)):
                decode_sample(keys[index], out[index : index + 1], metadata, storage)
            return out[: len(keys)]

        decode.is_parallel = True  # type: ignore[attr-defined]
        return decode


class _RandomCropDecoder(_KeyedDecoder, RandomResizedCropRGBImageDecoder):
    pass


class _CenterCropDecoder(_KeyedDecoder, CenterCropRGBImageDecoder):
    pass


class _KeyIterator(EpochIterator):
    """FFCV's prefetching thread, for a lazy sequence of batches. Unlike its base, it ends on an error."""

    def __init__(self, loader: Loader, key_batches: Iterator[np.ndarray], device: torch.device) -> None:
        self.error: Exception | None = None
        self._device, self._should_stop = device, False
        self._key_batches = takewhile(lambda _: not self._should_stop, key_batches)
        super().__init__(loader, [])

    def run(self) -> None:
        self.iter_ixes = self._key_batches
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self.current_stream.device)
            super().run()
        except Exception as error:
            self.error = error
            self.output_queue.put(None)

    def run_pipeline(self, *args: object) -> torch.Tensor:
        with _PIPELINE_LOCK:
            [crops] = super().run_pipeline(*args)
        images = allocate_host_images(crops.shape, self._device)  # FFCV overwrites its buffers in rotation
        images.numpy()[:] = crops
        return images

    def stop(self) -> None:
        """End the thread. FFCV's own `close` leaves it blocked on the queue."""
        self._should_stop = True
        while self.is_alive() and not sys.is_finalizing():
            while not self.output_queue.empty():
                self.output_queue.get()
            self.join(0.001)


class FfcvBackend:
    """Crops the images of packs through `ffcv.loader.Loader`, in batches of up to `max_batch_size`."""

    def __init__(self, splits: Iterable[Split], max_batch_size: int, center_crop: CenterCrop) -> None:
        if not all(isinstance(split.reader, PackReader) for split in splits):
            raise UserError("data.loader is ffcv, but data.path is not a pack. Run `dcnn pack` first.")
        height, width, channels = center_crop.shape
        if height != width or channels != 3 or center_crop.crop_mode != "center" or center_crop.crop_pct > 1:
            raise UserError(
                "data.loader is ffcv, which makes only square RGB center crops, but the model takes "
                f"{channels}×{height}×{width} inputs with crop_mode={center_crop.crop_mode} and "
                f"crop_pct={center_crop.crop_pct}. Set data.loader to native."
            )
        if get_global_rank() == 0:
            logger.info(
                "Validation uses FFCV's center crop. `dcnn evaluate` uses timm's, so its metrics differ."
            )
        self._max_batch_size = max_batch_size
        self._loaders: dict[tuple[str, type], tuple[Loader, _KeyedDecoder]] = {}

    def iter_crops(
        self, split: Split, requests: Iterable[CropRequest], context: LoaderContext
    ) -> Generator[torch.Tensor, None, None]:
        # An iterator has one output size, so progressive resizing starts a new one.
        for crop, group in groupby(requests, lambda request: request.crop):
            key_batches = map_in_threads(
                partial(_make_keys, split), group, _CHECKSUM_THREAD_COUNT, _CHECKSUM_THREAD_COUNT
            )
            with closing(key_batches), ExitStack() as stack:
                with _restore_process_state():
                    loader = self._get_loader(split, crop, context.worker_count)
                    iterator = _KeyIterator(loader, key_batches, context.device)
                    stack.callback(iterator.stop)
                    first_batch = next(iterator, None)  # FFCV's thread has set the thread count by now
                if first_batch is not None:
                    yield first_batch
                    yield from iterator
            if iterator.error:
                raise iterator.error

    def close(self) -> None:
        """Keep the loaders, which hold no thread and take seconds to compile."""

    def _get_loader(self, split: Split, crop: Crop, worker_count: int) -> Loader:
        assert isinstance(split.reader, PackReader)
        key = path, _ = str(split.reader.file.path), type(crop)
        if key not in self._loaders:
            decoder = _create_decoder(crop)
            fields = Reader(path).handlers
            image_field = next(name for name, field in fields.items() if isinstance(field, RGBImageField))
            loader = Loader(
                path,
                self._max_batch_size,
                num_workers=min(max(worker_count, 1), numba.config.NUMBA_NUM_THREADS),
                os_cache=True,
                seed=0,
                pipelines=dict.fromkeys(fields) | {image_field: [decoder]},
            )
            self._loaders[key] = loader, decoder
        loader, decoder = self._loaders[key]
        decoder.output_size = crop.shape[:2]  # read when an iterator allocates its buffers
        return loader


def _create_decoder(crop: Crop) -> _KeyedDecoder:
    if isinstance(crop, RandomCrop):
        scale, ratio = (float(crop.min_area), 1.0), (1 / crop.max_aspect, float(crop.max_aspect))
        return _RandomCropDecoder(crop.shape[:2], scale, ratio)
    assert isinstance(crop, CenterCrop)
    return _CenterCropDecoder(crop.shape[:2], crop.crop_pct)


def _make_keys(split: Split, request: CropRequest) -> np.ndarray:
    """Verify the samples' checksums, because FFCV ignores decoding errors, and return their int64 keys."""
    for index in request.indices.tolist():
        split.read(index)
    seeds = (request.random_numbers[:, :1].sum(1) * 2**_SEED_BITS).astype(np.int64)
    return (2 * seeds + request.mirror_flags) << _ROW_BITS | split.rows[request.indices]
