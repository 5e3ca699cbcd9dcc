"""The way to call the functions of c/sparsity.h with tensors."""

from typing import Any

import torch

from gpumemd import _native, _torch
from gpumemd.errors import InvalidArgumentError

WEIGHT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_native.declare(sparsity=True)


def call(name: str, device: torch.device, *arguments: Any) -> None:
    """Calls a function that takes the device first and the stream last."""
    getattr(_native.library, f"gpumemd_sparse_{name}")(
        _native.device_name(device),
        *(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments),
        _torch.current_stream(device),
    )


def faults(name: str, device: torch.device, *arguments: Any) -> bool:
    """Calls a function whose last argument is a fault word, and waits for its verdict."""
    fault = torch.zeros((), dtype=torch.int32, device=device)
    call(name, device, *arguments, fault)
    return bool(fault)


def require_weight(weight: torch.Tensor, what: str) -> None:
    if not isinstance(weight, torch.Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(weight).__name__}")
    _torch.require_plain(weight, what)
    if weight.device.type not in ("cpu", "cuda"):
        raise InvalidArgumentError(f"{what} is on {weight.device}; move it to the CPU or a GPU")
    if weight.dtype not in WEIGHT_DTYPES:
        raise InvalidArgumentError(
            f"{what} is {weight.dtype}; convert it to float32, float16 or bfloat16"
        )


def channel_dim(weight: torch.Tensor, dim: int | None) -> int:
    """`dim` counted from 0, once it is known to hold groups of four."""
    dim = min(1, weight.dim() - 1) if dim is None else dim
    if not -weight.dim() <= dim < weight.dim() or weight.shape[dim] % 4 != 0:
        raise InvalidArgumentError(
            f"shape {list(weight.shape)} has no groups of 4 along dimension {dim}; choose another "
            "`dim`, or leave it dense"
        )
    return dim % weight.dim()
