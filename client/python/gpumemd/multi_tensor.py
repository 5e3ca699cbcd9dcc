"""Arithmetic on whole lists of float32, float16 and bfloat16 tensors, with no wait for the GPU.

Results have the same bits on every run.
"""

from collections.abc import Iterable

import torch

from gpumemd import _abi, _shared, _tensor_list, _torch
from gpumemd._native import library
from gpumemd._tensor_list import TensorList
from gpumemd.errors import InvalidArgumentError

__all__ = ["axpby", "l2norm", "scale"]


def scale(
    xs: Iterable[torch.Tensor], factor: float, out: Iterable[torch.Tensor] | None = None
) -> torch.Tensor:
    """out = factor * x, by default in place. Returns whether any result is not finite."""
    return _axpby(factor, list(xs), 0, None, out)


def axpby(
    a: float,
    xs: Iterable[torch.Tensor],
    b: float,
    ys: Iterable[torch.Tensor],
    out: Iterable[torch.Tensor] | None = None,
) -> torch.Tensor:
    """out = a * x + b * y, by default into `ys`. Returns whether any result is not finite."""
    return _axpby(a, list(xs), b, list(ys), out)


@_torch.not_compiled
def l2norm(
    xs: Iterable[torch.Tensor], per_tensor: bool = False
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """The float32 norm of all the tensors; with `per_tensor`, that and the norm of each."""
    tensors = list(xs)
    total, each = torch.zeros(()), torch.zeros(0)
    if tensors:
        lists = _tensor_list.by_device(tensors)
        total, each = _tensor_list.reduce(tensors, lists, _abi.MEASURE_SUM_OF_SQUARES, per_tensor)
    return (total.sqrt().float(), each.sqrt().float()) if per_tensor else total.sqrt().float()


@_torch.not_compiled
def _axpby(
    a: float,
    xs: list[torch.Tensor],
    b: float,
    ys: list[torch.Tensor] | None,
    out: Iterable[torch.Tensor] | None,
) -> torch.Tensor:
    outs = list(out) if out is not None else xs if ys is None else ys
    if len(outs) != len(xs) or (ys is not None and len(ys) != len(xs)):
        raise InvalidArgumentError(f"the lists differ in length; give {len(xs)} tensors in each")
    if not xs:
        return torch.tensor(False)
    for each in outs if _shared.in_use() else ():
        _shared.refuse_write(each, "multi_tensor")
    target = TensorList(outs)
    x, y = (t if t is None else target if t is outs else TensorList(t, target) for t in (xs, ys))
    overflow = torch.zeros((), dtype=torch.float32, device=target.device)
    target.call(library.gpumemd_multi_tensor_axpby, a, x, b, y, target, None, overflow)
    target.write_back()
    return overflow != 0
