"""Masks of single tensors, as bools and packed."""

import ctypes
from array import array
from collections import defaultdict
from collections.abc import Iterable

import torch

from gpumemd import _abi, _native, _shared, _torch
from gpumemd.errors import InvalidArgumentError
from gpumemd.sparsity import _calls

PATTERNS = ("m4n2_1d", "m4n2_2d_best", "m4n2_2d_greedy")


def pattern_code(pattern: str) -> int:
    if pattern not in PATTERNS:
        raise InvalidArgumentError(
            f"there is no pattern {pattern!r}; choose from {', '.join(PATTERNS)}"
        )
    return PATTERNS.index(pattern)


def packed_mask(
    weight: torch.Tensor, pattern: str = "m4n2_1d", *, dim: int | None = None
) -> torch.Tensor:
    """The mask as the optimizers' `set_masks` takes it: a bit for each element, in memory order.

    `dim` holds the input channels: 1, unless the tensor has only one dimension. For the 2-D
    patterns, the output channels are the other of dimensions 0 and 1.
    """
    code = pattern_code(pattern)
    _calls.require_weight(weight, "the weight")
    dim = _calls.channel_dim(weight, dim)
    if not _torch.is_dense(weight):
        raise InvalidArgumentError("the weight has gaps in memory; pass weight.contiguous()")
    rows = 1 if dim == 0 else 0
    if code != 0 and (weight.dim() < 2 or weight.shape[rows] % 4 != 0):
        raise InvalidArgumentError(
            f"shape {list(weight.shape)} has no 4x4 blocks for {pattern}; use m4n2_1d"
        )
    size = weight.numel()
    described = _abi.SparseWeight(
        weight.data_ptr(),
        _native.dtype_code(weight.dtype),
        size,
        weight.stride(dim),
        weight.stride(rows) if code != 0 else 0,
    )
    mask = torch.empty((size + 31) // 32 * 4, dtype=torch.uint8, device=weight.device)
    if _calls.faults("compute_mask", weight.device, ctypes.byref(described), code, mask):
        raise InvalidArgumentError("the weight holds an infinity or a NaN; repair it first")
    return mask[: (size + 7) // 8]


def create_mask(
    tensor: torch.Tensor, pattern: str = "m4n2_1d", *, dim: int | None = None
) -> torch.Tensor:
    """A bool tensor of the same shape that is True where `pattern` keeps a weight.

    `dim` is as in `packed_mask`. Ties go to the lower index.
    """
    _calls.require_weight(tensor, "the weight")
    tensor = tensor if _torch.is_dense(tensor) else tensor.contiguous()
    packed = packed_mask(tensor, pattern, dim=dim)
    kept = torch.empty_like(tensor, dtype=torch.bool)
    _calls.call("unpack_mask", tensor.device, packed, tensor.numel(), kept)
    return kept


def pack(kept: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Packs a mask in the memory order of `weight`, on its device."""
    if (kept.dtype, kept.device) != (torch.bool, weight.device) or kept.stride() != weight.stride():
        kept = torch.empty_like(weight, dtype=torch.bool).copy_(kept)
    packed = torch.empty((kept.numel() + 7) // 8, dtype=torch.uint8, device=weight.device)
    _calls.call("pack_mask", weight.device, kept, kept.numel(), packed)
    return packed


def apply_masks(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Zeroes what each packed mask drops from its tensor, in one launch for each device."""
    tables: dict[torch.device, list[int]] = defaultdict(list)
    for tensor, packed in pairs:
        _shared.refuse_write(tensor, "pruning")
        code = _native.dtype_code(tensor.dtype)
        tables[tensor.device] += (tensor.data_ptr(), code, tensor.numel(), packed.data_ptr())
    for device, numbers in tables.items():
        table = array("Q", numbers)
        _calls.call("apply_masks", device, table.buffer_info()[0], len(table) // 4)
