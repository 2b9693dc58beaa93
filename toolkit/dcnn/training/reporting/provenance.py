"""The command, software and hardware of an attempt. Of the environment, only the Slurm job id is recorded."""

import platform
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from dcnn.distributed import DistributedContext, get_slurm_job_id

# The distributions whose versions can change a result.
LIBRARIES = (
    "dcnn",
    "deepspeed",
    "ffcv",
    "lightning",
    "numba",
    "numpy",
    "pillow",
    "simplejpeg",
    "timm",
    "torch",
    "torchvision",
    "triton",
)
GIT_TIMEOUT_SECONDS = 10


def collect_provenance(context: DistributedContext, device: torch.device) -> dict[str, Any]:
    """Return JSON values that describe this process."""
    return {
        "command": shlex.join(sys.argv),
        "working_directory": str(Path.cwd()),
        "slurm_job_id": get_slurm_job_id(),
        "git_commit": get_git_commit(Path.cwd()),
        "dcnn_git_commit": get_git_commit(Path(__file__).parent),
        "versions": _get_versions(device),
        "hardware": {
            "host": socket.gethostname(),
            "platform": platform.platform(),
            "cpu": _get_cpu_name(),
            "threads": torch.get_num_threads(),
            "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            "world_size": context.world_size,
            "node_count": context.node_count,
        },
    }


def get_git_commit(directory: Path) -> str | None:
    """Return the commit that `directory` is checked out at, with "-dirty" if a tracked file has changed.

    Return None if git tracks no file in it, as in a virtual environment inside another project's checkout.
    """
    with suppress(OSError, subprocess.SubprocessError):
        _run_git(directory, "ls-files", "--error-unmatch", ".")
        is_dirty = _run_git(directory, "status", "--porcelain", "--untracked-files=no")
        return _run_git(directory, "rev-parse", "HEAD") + ("-dirty" if is_dirty else "")
    return None


def _run_git(directory: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    result = subprocess.run(
        command, cwd=directory, capture_output=True, check=True, timeout=GIT_TIMEOUT_SECONDS
    )
    return result.stdout.decode(errors="replace").strip()


@cache  # a later upgrade does not change what this process has imported
def _get_versions(device: torch.device) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    if device.type == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return versions


def _get_cpu_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        for line in file:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
