"""Fixtures for all the Python tests. Run them with ./dev test, which sets up the paths."""

import functools
import os
from pathlib import Path

import pytest
from private_daemon import running_daemon

import gpumemd._native

# CI may itself run in a pod or a Slurm job, and these would make all its tests one launch.
for variable in "KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID", "GPUMEMD_LAUNCH":
    os.environ.pop(variable, None)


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
    """The directory of a running private daemon, which GPUMEMD_DIR names. Tests may kill it."""
    with running_daemon(bin_dir, check_stop=False) as directory:
        monkeypatch.setenv("GPUMEMD_DIR", str(directory))
        yield directory


@pytest.fixture
def other_node(bin_dir):
    """The directory of a second one."""
    with running_daemon(bin_dir, check_stop=False) as directory:
        yield directory


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
