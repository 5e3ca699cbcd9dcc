import functools
import os
import pathlib
import subprocess
import tempfile

import pytest
from node_harness import Node


@functools.cache
def _sees_gpu(bin_dir):
    answer = subprocess.check_output([bin_dir / "node_actor"], input=b"gpus\n")
    return answer != b"ok 0\n"


def _started_node(bin_dir, kind):
    # sanitize.sh has builds of its own.
    bin_dir = pathlib.Path(os.environ.get("GPUMEMD_NODE_BIN", bin_dir))
    if kind in ("fake", "eight") and not (bin_dir / "fake_driver").exists():
        pytest.skip("the fake driver needs a build with CUDA's headers")
    if kind == "gpu" and not _sees_gpu(bin_dir):
        pytest.skip("needs a GPU")
    # Not tmp_path, which other users cannot enter.
    with tempfile.TemporaryDirectory(prefix="gpumemd-") as root:
        pathlib.Path(root).chmod(0o755)
        node = Node(bin_dir, pathlib.Path(root), kind)
        node.start()
        try:
            yield node
        finally:
            node.close()


_REAL_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["host", "eight", _REAL_GPU])
def node(bin_dir, request):
    yield from _started_node(bin_dir, request.param)


@pytest.fixture(params=["eight", _REAL_GPU])
def gpu_node(bin_dir, request):
    yield from _started_node(bin_dir, request.param)


@pytest.fixture
def host_node(bin_dir):
    yield from _started_node(bin_dir, "host")


@pytest.fixture
def eight_gpu_node(bin_dir):
    yield from _started_node(bin_dir, "eight")


@pytest.fixture
def fake_node(bin_dir):
    yield from _started_node(bin_dir, "fake")
