"""GPU memory as a service of the node: training state outlives its process."""

import importlib
from typing import TYPE_CHECKING, Any

from gpumemd._native import library
from gpumemd.errors import Error, InvalidArgumentError, RunFinishedError
from gpumemd.pool import Pool, open_pool, open_shared, safe_point
from gpumemd.tensor import Tensor

if TYPE_CHECKING:
    from gpumemd import optimizers
    from gpumemd._resume.run import Run, resume
    from gpumemd.snapshots import Snapshot, copy_weights

__all__ = [
    "Error",
    "InvalidArgumentError",
    "Pool",
    "Run",
    "RunFinishedError",
    "Snapshot",
    "Tensor",
    "copy_weights",
    "open_pool",
    "open_shared",
    "optimizers",
    "resume",
    "safe_point",
]
__version__: str = library.gpumemd_version().decode()


_MODULES = (
    "clip_grad",
    "huggingface",
    "multi_tensor",
    "nccl_allocator",
    "optimizers",
    "parallel",
    "sparsity",
)
_HOMES = {
    "Communicator": "communicator",
    "Run": "_resume.run",
    "Snapshot": "snapshots",
    "Trainer": "trainer",
    "copy_weights": "snapshots",
    "create_communicator": "communicator",
    "create_multi_node_optimizer": "communicator",
    "deregister_mem_pool": "registration",
    "register_mem_pool": "registration",
    "registration_report": "registration",
    "resume": "_resume.run",
}


def __getattr__(name: str) -> Any:
    """Imports the parts that need PyTorch when they are first used."""
    if name in _MODULES:
        return importlib.import_module(f"gpumemd.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"gpumemd.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gpumemd' has no attribute {name!r}")
