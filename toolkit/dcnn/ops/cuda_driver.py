"""Detection of GPUs that the installed torch cannot use."""

import os
import re
import shutil
import subprocess
import warnings

import torch

from dcnn.errors import UserError

# The oldest driver of each major CUDA version, and the oldest compute capability in torch's CUDA 13 builds.
_MIN_DRIVER_CUDA_12, _MIN_DRIVER_CUDA_13 = 525, 580
_MIN_CAPABILITY_CUDA_13 = (7, 5)


def check_cuda_driver() -> None:
    """Raise a UserError if this process was given an NVIDIA GPU that torch cannot use.

    Without this check, a job would fail with an obscure error or silently run on the CPU. It creates no
    CUDA context.
    """
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return
    with warnings.catch_warnings(action="ignore"):  # torch warns of the same conditions
        # device_count() asks NVML, so it is positive even if the driver is too old for the CUDA runtime.
        gpu_count = torch.cuda.device_count()
        capabilities = []
        if gpu_count and torch.cuda.is_available():
            capabilities = [torch.cuda.get_device_capability(index) for index in range(gpu_count)]
            capabilities = [capability for capability in capabilities if not _has_kernels_for(capability)]
            if not capabilities:
                return
    if not gpu_count and torch.version.cuda:
        return
    driver_version = _query_driver_version()
    if not gpu_count and not driver_version:  # a CPU build of torch, on a machine without a GPU
        return
    build_description = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    gpu_description = (
        "a GPU of compute capability {}.{}".format(*capabilities[0]) if capabilities else "a GPU"
    )
    raise UserError(
        f"This machine has {gpu_description} with NVIDIA driver "
        f"{driver_version or '(unknown version)'}, which torch "
        f"{torch.__version__} ({build_description}) cannot "
        f"use.\n{_format_install_hint(driver_version, capabilities)}\n"
        'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'
    )


def _has_kernels_for(capability: tuple[int, int]) -> bool:
    """Apply CUDA's rule: sm_XY code runs on later GPUs of major version X, and compute_XY on all later."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    )


def _query_driver_version() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return match[0] if (match := re.match(r"\d+(\.\d+)+", output)) else None


def _format_install_hint(driver_version: str | None, capabilities: list[tuple[int, int]]) -> str:
    driver_major = int(driver_version.split(".")[0]) if driver_version else _MIN_DRIVER_CUDA_12
    supports_cuda_13 = driver_major >= _MIN_DRIVER_CUDA_13 and all(
        capability >= _MIN_CAPABILITY_CUDA_13 for capability in capabilities
    )
    build_tag = "cu130" if supports_cuda_13 else "cu126"
    if driver_major < _MIN_DRIVER_CUDA_12:
        action = f"Have the driver updated to {_MIN_DRIVER_CUDA_12} or later, then run"
    elif build_tag == f"cu{torch.version.cuda}".replace(".", ""):
        action = "These versions should match, so check the node with nvidia-smi. To reinstall torch"
    else:
        action = "Install a matching build"
    index_url = f"https://download.pytorch.org/whl/{build_tag}"
    return f"{action}: pip install --force-reinstall torch torchvision --index-url {index_url}"
