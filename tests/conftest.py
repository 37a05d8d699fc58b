"""Fixtures shared by all tests."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import create_strict_device, write_voc_dataset

from voc_fv.backend import create_cpu_device, select_device
from voc_fv.errors import DeviceError

ACCELERATOR_NAMES = ["strict", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *ACCELERATOR_NAMES])
def device(request):
    """Each backend: the CPU kernels, the accelerator's array code on `array_api_strict`, and a real GPU."""
    return _create_device(request.param)


@pytest.fixture(params=ACCELERATOR_NAMES)
def accelerator(request):
    """Each backend other than the CPU kernels."""
    return _create_device(request.param)


def _create_device(name):
    """Return the device `name`: "cpu", "strict" or "cuda". Skips the test if "cuda" is unavailable."""
    if name == "cpu":
        return create_cpu_device(2)
    if name == "strict":
        return create_strict_device()
    try:
        return select_device("cuda")
    except DeviceError:
        pytest.skip("no usable GPU")


@pytest.fixture
def rng():
    """A random generator with a fixed seed."""
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def photograph():
    """A (151, 203) uint8 grayscale crop of scikit-image's camera image."""
    from skimage import data

    return data.camera()[60:211, 150:353]


@pytest.fixture(scope="session")
def real_photographs():
    """The sorted JPEG paths of the data set at $VOCFV_PHOTOS. Skips the test if that variable is not set."""
    if not os.environ.get("VOCFV_PHOTOS"):
        pytest.skip("set VOCFV_PHOTOS to a data set in VOC layout")
    return sorted(Path(os.environ["VOCFV_PHOTOS"], "JPEGImages").glob("*.jpg"))


@pytest.fixture(scope="session")
def clean_voc(tmp_path_factory):
    """The root of a synthetic data set in VOC layout. It is shared by all tests, which must not modify it."""
    return write_voc_dataset(tmp_path_factory.mktemp("clean") / "VOC2007")


@pytest.fixture
def voc(clean_voc, tmp_path):
    """The root of a copy of `clean_voc` that the test may modify."""
    return shutil.copytree(clean_voc, tmp_path / "VOCdevkit" / "VOC2007")


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    """Run each test in its own temporary directory, because the default work directory is a relative path."""
    if photos_directory := os.environ.get("VOCFV_PHOTOS"):
        monkeypatch.setenv("VOCFV_PHOTOS", str(Path(photos_directory).resolve()))
    monkeypatch.chdir(tmp_path)
