"""GPU memory as a service of the node: training state outlives its process."""

import importlib
from typing import TYPE_CHECKING, Any

from gpumemd._native import library
from gpumemd.errors import Error, InvalidArgumentError, RunFinishedError
from gpumemd.pool import Pool, open_pool, open_shared
from gpumemd.tensor import Tensor

if TYPE_CHECKING:
    from gpumemd import optimizers
    from gpumemd._resume.run import Run, resume

__all__ = [
    "Error",
    "InvalidArgumentError",
    "Pool",
    "Run",
    "RunFinishedError",
    "Tensor",
    "open_pool",
    "open_shared",
    "optimizers",
    "resume",
]
__version__: str = library.gpumemd_version().decode()


def __getattr__(name: str) -> Any:
    """Imports the parts that need PyTorch when they are first used."""
    if name == "optimizers":
        return importlib.import_module("gpumemd.optimizers")
    if name in ("Run", "resume"):
        return getattr(importlib.import_module("gpumemd._resume.run"), name)
    raise AttributeError(f"module 'gpumemd' has no attribute {name!r}")
