"""Shared fixtures, and skips for missing requirements. With DCNN_NO_SKIP=1, as in CI, only GPU tests skip."""

import importlib.util
import os
import shutil

import pytest
import torch

from tests.support.images import write_class_directories

APT_INSTALL = "sudo apt-get install --no-install-recommends"
REQUIREMENTS = {
    "ffcv": (
        lambda: importlib.util.find_spec("ffcv") is not None,
        f"needs FFCV: {APT_INSTALL} libopencv-dev libturbojpeg0-dev libgl1 pkg-config g++ && make setup",
    ),
    "slurm": (
        lambda: os.geteuid() == 0 and shutil.which("slurmctld", path="/usr/sbin") is not None,
        f"needs root and Slurm: {APT_INSTALL} slurmctld slurmd slurm-client iproute2",
    ),
    "browser": (
        lambda: shutil.which("chromedriver") is not None,
        f"needs Chromium: {APT_INSTALL} chromium chromium-driver",
    ),
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for marker, (is_met, reason) in REQUIREMENTS.items():
        if item.get_closest_marker(marker) and not is_met():
            (pytest.fail if os.environ.get("DCNN_NO_SKIP") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Class directories with 3 classes, 24 training and 9 validation images. Tests must not modify them."""
    return write_class_directories(tmp_path_factory.mktemp("images"), classes=3, train=8, val=3)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, image_directory):
    """The run directory of a tiny DCNN trained on `image_directory`. Tests must not modify it."""
    from tests.support.trained_models import train_tiny_model  # imports Lightning

    return train_tiny_model(tmp_path_factory.mktemp("finished") / "run", image_directory)
