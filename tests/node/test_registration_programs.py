"""Runs the worker's registration tests with the libraries that a machine without a GPU lacks."""

import importlib.util
import os
import pathlib
import subprocess

import pytest
from node_harness import FakeGpus


def run_without_skips(bin_dir, pattern, environment):
    command = [bin_dir / "worker_test", f"--gtest_filter={pattern}"]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[       OK ]" in done.stdout
    assert "SKIPPED" not in done.stdout


def test_registration_on_the_fake_driver(bin_dir, tmp_path):
    if not (bin_dir / "fake_driver").exists():
        pytest.skip("the fake driver needs a build with CUDA's headers")
    gpus = FakeGpus(tmp_path / "dev", bin_dir)
    run_without_skips(bin_dir, "*RegistrationTest*Gpu", gpus.environment)
    assert not gpus.held_memory()


def test_log_of_pytorchs_nccl(bin_dir):
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    if not spec:
        pytest.skip("needs the NCCL that PyTorch installs")
    library = pathlib.Path(next(iter(spec.submodule_search_locations)), "lib/libnccl.so.2")
    run_without_skips(bin_dir, "LogTap*", {"GPUMEMD_NCCL_LIBRARY": str(library)})
