import pathlib
import tempfile

import pytest
from pods import Machine, need_namespaces


def _machine(bin_dir, gpus):
    need_namespaces()
    with tempfile.TemporaryDirectory(prefix="gpumemd-pods-") as root:
        pathlib.Path(root).chmod(0o755)
        machine = Machine(pathlib.Path(root), bin_dir, gpus)
        try:
            yield machine
        finally:
            machine.close()


@pytest.fixture
def machine(bin_dir):
    """A Kubernetes node with the fake driver's GPUs, if the build has those."""
    yield from _machine(bin_dir, gpus=(bin_dir / "fake_driver").exists())


@pytest.fixture
def cpu_machine(bin_dir):
    yield from _machine(bin_dir, gpus=False)
