"""Gradient clipping for any optimizer. Ours clip faster by their own `max_grad_norm`."""

import functools
import math
from collections.abc import Iterable

import torch

from gpumemd import _abi, _log, _shards, _tensor_list, _torch
from gpumemd._native import library
from gpumemd.errors import InvalidArgumentError
from gpumemd.optimizers._zero.guards import require_true_gradients

__all__ = ["clip_grad_norm_"]

_MEASURES = {2.0: _abi.MEASURE_SUM_OF_SQUARES, math.inf: _abi.MEASURE_LARGEST_MAGNITUDE}


@_torch.not_compiled
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """As torch.nn.utils.clip_grad_norm_, but the norm is a float32 tensor.

    Gradients within `max_norm` are read once and not written. Norms other than 2 and infinity,
    and float64 or complex gradients, are left to PyTorch.
    """
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    require_true_gradients(listed)
    unique = dict(zip(map(id, listed), listed, strict=True)).values()
    gradients = [gradient for p in unique if (gradient := p.grad) is not None]
    if not float(max_norm) >= 0:
        raise InvalidArgumentError(f"max_norm is {max_norm}; it must be 0 or more")
    if not gradients:
        return torch.tensor(0.0)
    measure = _MEASURES.get(float(norm_type))
    if measure is None or not {gradient.dtype for gradient in gradients} <= _torch.FLOATS:
        _say_that_pytorch_clips()
        clip = torch.nn.utils.clip_grad_norm_
        return clip(unique, max_norm, float(norm_type), error_if_nonfinite, foreach)
    if _shards.is_sharded(gradients[0]) or _shards.is_sharded(gradients[-1]):
        for parameter in unique:
            parameter.grad = _shards.placed_like(parameter.grad, parameter)
        gradients = [p.grad for p in unique if p.grad is not None]

    held = []
    if len(gradients) < len(unique):
        held = [p for p in unique if p.grad is not None or _may_get_a_gradient(p, gradients[0])]
        gradients = [p if p.grad is None else p.grad for p in held]

    lists = _tensor_list.by_device(gradients)
    for places, part in lists if held else ():
        part.leave_out([held[place].grad is None for place in places])
    total, _ = _tensor_list.reduce(gradients, lists, measure)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"the gradients' norm of order {norm_type} is non-finite, so it cannot be clipped; "
            "set error_if_nonfinite=False to scale them all the same"
        )
    for _, part in lists:
        here = total.to(part.device)
        part.call(library.gpumemd_multi_tensor_clip, measure, here, float(max_norm), part)
        part.write_back()
    return (total.sqrt() if measure == _abi.MEASURE_SUM_OF_SQUARES else total).float()


def _may_get_a_gradient(parameter: torch.Tensor, beside: torch.Tensor) -> bool:
    plain = type(parameter) in (torch.Tensor, torch.nn.Parameter) and parameter.requires_grad
    return (
        plain
        and parameter.dtype in _torch.FLOATS
        and (parameter.device, parameter.layout) == (beside.device, torch.strided)
    )


@functools.cache
def _say_that_pytorch_clips() -> None:
    _log.info("clip_grad_norm_ leaves this norm or these dtypes to PyTorch's")
