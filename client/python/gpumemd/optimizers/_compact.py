"""Compact moments as tensors: a byte for each element, and a scale for each group of them.

Groups follow the codes' order in memory. docs/optimizers.md describes the format.
"""

import ctypes
import math
from typing import Any

import torch

from gpumemd import _abi, _native, _shards, _torch
from gpumemd._native import library
from gpumemd.errors import InvalidArgumentError

GROUP = 64
# The state's keys for a moment's two tensors are its own key and these.
CODES, SCALES = "_codes", "_scales"


def has_whole_rows(tensor: torch.Tensor) -> bool:
    """Whether no group spans two rows, so that the groups stay when the rows are shared out."""
    return tensor.dim() > 1 and tensor.is_contiguous() and math.prod(tensor.shape[1:]) % GROUP == 0


def fits(parameter: Any) -> bool:
    """Whether its moments can be compact. A DTensor's groups must not depend on its sharding."""
    if not _shards.is_sharded(parameter):
        return True
    pairs = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    parts = math.prod(size for size, placement in pairs if getattr(placement, "dim", 0) != 0)
    splits_evenly = parameter.dim() == 2 and parameter.shape[1] % (GROUP * parts) == 0
    return has_whole_rows(parameter) and (parts == 1 or splits_evenly)


def _scale_shape(codes: torch.Tensor) -> tuple[int, ...]:
    if has_whole_rows(codes):
        return len(codes), math.prod(codes.shape[1:]) // GROUP
    count = -(-codes.numel() // GROUP)
    # This shape shows if codes of another order in memory have since been made contiguous.
    return (count,) if codes.is_contiguous() else (1, 1, count)


def zeros(parameter: Any, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales of a moment of zeros: int8 for a first moment, uint8 for a second."""
    codes = torch.zeros_like(parameter, dtype=dtype)
    shard = _shards.local(codes)
    scales = shard.new_zeros(_scale_shape(shard), dtype=torch.float32)
    if _shards.is_sharded(codes):
        shape = _scale_shape(codes)
        scales = type(codes).from_local(  # type: ignore[attr-defined]
            scales, parameter.device_mesh, parameter.placements, shape=shape, stride=(shape[1], 1)
        )
    return codes, scales


def check(codes: Any, scales: Any, key: str) -> None:
    is_whole = (
        torch.is_tensor(scales)
        and codes.dtype in (torch.int8, torch.uint8)
        and (scales.dtype, scales.shape) == (torch.float32, _scale_shape(codes))
        and (not _shards.is_sharded(scales) or (_shards.is_sharded(codes) and fits(codes)))
    )
    if not is_whole:
        raise InvalidArgumentError(
            f"{key}{CODES} and {key}{SCALES} are not as an optimizer stored them; keep their "
            "dtypes and shapes, or save state_dict(float32=True)"
        )


def _native_array(codes: torch.Tensor, scales: torch.Tensor) -> Any:
    array = _abi.StateArray(codes.data_ptr(), _native.dtype_code(codes.dtype), scales.data_ptr())
    return ctypes.byref(array)


def decoded(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """In float32, and otherwise like `codes`. Collective, if only the codes are sharded."""
    if _shards.is_sharded(codes) and not _shards.is_sharded(scales):
        return _shards.split_like(decoded(_shards.whole(codes), scales), codes)
    own = _shards.local(codes).cpu()
    own = own if _torch.is_dense(own) else own.contiguous()
    own_scales = _shards.local(_shards.placed_like(scales, codes)).cpu().contiguous()
    values = torch.empty_like(own, dtype=torch.float32)
    library.gpumemd_state_array_decode(
        _native_array(own, own_scales), own.numel(), values.data_ptr()
    )
    result = torch.empty_like(codes, dtype=torch.float32)
    _shards.local(result).copy_(values)
    return result


def encode(values: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
    """Fills `codes` and `scales` with the nearest numbers to `values`."""
    own, own_scales = (torch.empty_like(_shards.local(t), device="cpu") for t in (codes, scales))
    floats = torch.empty_like(own, dtype=torch.float32).copy_(_shards.local(values))
    library.gpumemd_state_array_encode(
        _native_array(own, own_scales), own.numel(), floats.data_ptr()
    )
    _shards.local(codes).copy_(own)
    _shards.local(scales).copy_(own_scales)
