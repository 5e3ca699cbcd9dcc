"""GPU memory as a service of the node: training state outlives its process."""

import importlib
from typing import TYPE_CHECKING, Any

from gpumemd._load import load
from gpumemd._native import library
from gpumemd.errors import Error, InvalidArgumentError, RunFinishedError
from gpumemd.pool import Pool, open_pool, open_shared, safe_point
from gpumemd.tensor import Tensor

if TYPE_CHECKING:
    from gpumemd import clip_grad as clip_grad
    from gpumemd import huggingface as huggingface
    from gpumemd import lightning as lightning
    from gpumemd import multi_tensor as multi_tensor
    from gpumemd import nccl_allocator as nccl_allocator
    from gpumemd import optimizers as optimizers
    from gpumemd import parallel as parallel
    from gpumemd import run as run
    from gpumemd import sparsity as sparsity
    from gpumemd._resume.run import Run
    from gpumemd._resume.start import resume
    from gpumemd._shared import unshare
    from gpumemd.communicator import Communicator, create_communicator, create_multi_node_optimizer
    from gpumemd.registration import deregister_mem_pool, register_mem_pool, registration_report
    from gpumemd.snapshots import Snapshot, copy_weights
    from gpumemd.trainer import Trainer

# Without the modules, two of which need transformers or Lightning.
__all__ = [
    "Communicator",
    "Error",
    "InvalidArgumentError",
    "Pool",
    "Run",
    "RunFinishedError",
    "Snapshot",
    "Tensor",
    "Trainer",
    "copy_weights",
    "create_communicator",
    "create_multi_node_optimizer",
    "deregister_mem_pool",
    "load",
    "open_pool",
    "open_shared",
    "register_mem_pool",
    "registration_report",
    "resume",
    "safe_point",
    "unshare",
]
__version__: str = library.gpumemd_version().decode()


_MODULES = (
    "clip_grad",
    "huggingface",
    "lightning",
    "multi_tensor",
    "nccl_allocator",
    "optimizers",
    "parallel",
    "run",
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
    "resume": "_resume.start",
    "unshare": "_shared",
}


def __getattr__(name: str) -> Any:
    """Imports the parts that need PyTorch when they are first used."""
    if name in _MODULES:
        return importlib.import_module(f"gpumemd.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"gpumemd.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gpumemd' has no attribute {name!r}")
