"""gpumemd/c/sparsity.h, in ctypes, and the way to call it with tensors."""

from ctypes import CFUNCTYPE, Structure, c_char_p, c_double, c_int, c_int32, c_uint64, c_void_p
from typing import Any

import torch

from gpumemd import _native, _torch
from gpumemd.errors import InvalidArgumentError

WEIGHT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

ProgressCallback = CFUNCTYPE(c_int, c_double, c_void_p)


class Weight(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("size", c_uint64),
        ("channel_stride", c_uint64),
        ("row_stride", c_uint64),
    )


class SearchOptions(Structure):
    _fields_ = (
        ("seed", c_uint64),
        ("effort", c_double),
        ("seconds", c_double),
        ("progress", ProgressCallback),
        ("progress_context", c_void_p),
    )


_D, _P, _I, _N = c_char_p, c_void_p, c_int32, c_uint64
_native.declare(
    {
        "sparse_compute_mask": [_D, _P, _I, _P, _P, _P],
        "sparse_pack_mask": [_D, _P, _N, _P, _P],
        "sparse_unpack_mask": [_D, _P, _N, _P, _P],
        "sparse_apply_masks": [_D, _P, _N, _P],
        "sparse_search": [_D, _P, _N, _N, _P, _P, _P, _P],
        "sparse_compress": [_D, _P, _I, _N, _P, _P, _P, _P],
        "sparse_decompress": [_D, _P, _P, _I, _N, _P, _P, _P],
        "sparse_quantize": [_D, _P, _I, _N, _N, _P, _P, _P, _P],
        "sparse_dequantize": [_D, _P, _P, _N, _N, _I, _P, _P],
        "sparse_linear_create": [_D, _P, _P, _I, _N, _N, _P, _P],
        "sparse_linear_tune": [_P, _P, _P, _N, _P, _P, _P],
        "sparse_linear_forward": [_P, _P, _P, _N, _I, _P],
    },
    {"sparse_linear_release": (None, [_P])},
)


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
