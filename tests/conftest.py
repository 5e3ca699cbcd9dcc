"""Fixtures for all the Python tests. Run them with ./dev test, which sets up the paths."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import gpumemd._native


@functools.cache
def has_gpu():
    return gpumemd._native.library.gpumemd_gpu_count() > 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU: none was found, or the build has no CUDA")


@pytest.fixture(scope="session")
def bin_dir():
    return Path(os.environ["GPUMEMD_LIBRARY"]).parent.parent / "bin"


@pytest.fixture
def daemon(bin_dir, monkeypatch):
    """The directory of a running private daemon, which GPUMEMD_DIR names."""
    # pytest's own temporary paths can be too long for a socket.
    directory = Path(tempfile.mkdtemp(prefix="gpumemd-test-", dir="/tmp"))
    monkeypatch.setenv("GPUMEMD_DIR", str(directory))
    control = [bin_dir / "gpumemctl"]
    subprocess.run([*control, "up"], check=True, stdout=subprocess.DEVNULL)
    yield directory
    down = [*control, "down", "--force", "--dir", directory]
    subprocess.run(down, check=False, stdout=subprocess.DEVNULL)
    shutil.rmtree(directory)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
