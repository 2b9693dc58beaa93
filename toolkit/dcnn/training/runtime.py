"""Process-wide settings for the duration of a run, and hints for torch's errors."""

import ctypes
import logging
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning

from dcnn.data.decoding.image import ignore_pillow_warnings
from dcnn.errors import UserError
from dcnn.recipe.trainer import TrainerSettings

IGNORED_WARNINGS = (
    "`isinstance.treespec, LeafSpec.` is deprecated",  # Lightning's own use
    "`torch.distributed.all_gather_into_tensor` is deprecated",  # DeepSpeed's
    "`broadcast_buffers` is deprecated",  # its successor is missing from the older torch that we support
    "Grad strides do not match bucket view",  # they differ only along dimensions of size 1
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_MIB = 2**20


@contextmanager
def override_global_flags() -> Iterator[None]:
    """Set torch's flags, log levels and warning filters for a run, and restore the caller's afterwards."""
    with ExitStack() as stack:
        # The Trainer's constructor sets these three.
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(
            _restore_environment_variable,
            "CUBLAS_WORKSPACE_CONFIG",
            os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        )
        # Deterministic mode would otherwise fill every new tensor with NaN.
        flags = torch.utils.deterministic
        stack.callback(setattr, flags, "fill_uninitialized_memory", flags.fill_uninitialized_memory)  # type: ignore[attr-defined]
        flags.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        stack.enter_context(warnings.catch_warnings())
        # What Lightning takes for possible errors, such as modules in eval mode, is set by the recipe.
        warnings.simplefilter("ignore", PossibleUserWarning)
        for message in IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        ignore_pillow_warnings()
        yield


def _restore_environment_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep glibc from returning large blocks at once. Faulting them in again takes up to 20% of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 256 * _MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 2047 * _MIB)
    try:
        yield
    finally:
        # The values at which glibc's own adjustment ends.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        libc.malloc_trim(0)


@contextmanager
def translate_errors(settings: TrainerSettings, device: torch.device) -> Iterator[None]:
    """Add the recipe key that may fix an error of torch's, and keep torch's message."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{error}\nPass `trainer.accumulate_grad_batches={2 * settings.accumulate_grad_batches}`, which "
            "keeps data.batch_size and halves the images in each forward pass."
        ) from error
    except RuntimeError as error:
        if settings.deterministic and device.type == "cuda":
            error.add_note(
                "If this is about an operation with no deterministic implementation, set "
                "trainer.deterministic to false. A resumed run may then differ in its last bits."
            )
        raise
