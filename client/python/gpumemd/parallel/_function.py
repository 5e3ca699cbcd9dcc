"""The autograd function over the native batch norm. Most layers are bound by its host time."""

import weakref
from typing import Any

import torch
from torch import empty_like

from gpumemd._collectives import batch_norms
from gpumemd._collectives.group import native_communicator
from gpumemd._launched import require_group
from gpumemd._native import library
from gpumemd._torch import require_plain
from gpumemd.errors import Error
from gpumemd.parallel._plan import Plan, pack_backward, pack_forward, pack_input

_plans: weakref.WeakKeyDictionary[torch.nn.Module, Plan] = weakref.WeakKeyDictionary()
_forward = library.gpumemd_batch_norm_forward
_backward = library.gpumemd_batch_norm_backward


def batch_norm(layer: Any, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    """Takes channels in dimension 1, and keeps a channels-last layout."""
    if type(x) is not torch.Tensor or x.layout is not torch.strided:
        require_plain(x, "the batch norm's input")
    if residual is not None:
        require_plain(residual, "z")
    parameters, buffers, training = layer._parameters, layer._buffers, layer.training
    try:
        weight, bias = parameters["weight"], parameters["bias"]
        mean, variance = buffers["running_mean"], buffers["running_var"]
        batches = buffers["num_batches_tracked"]
    except KeyError:  # One is parametrized, or a plain attribute.
        weight, bias = layer.weight, layer.bias
        mean, variance, batches = layer.running_mean, layer.running_var, layer.num_batches_tracked
    if training and not layer.track_running_stats:
        mean = variance = batches = None
    addresses = (
        0 if weight is None else weight.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if mean is None else mean.data_ptr(),
        0 if variance is None else variance.data_ptr(),
        0 if batches is None else batches.data_ptr(),
    )
    communicator = native_communicator(layer.process_group, x.device)
    key = (addresses, x.shape, x.stride(), x.dtype, communicator, training)
    plan = _plans.get(layer)
    if plan is None or plan.key != key:
        if training:
            require_group(layer.process_group, "a SyncBatchNorm in training")
            batch_norms.note(communicator, weight)
        tensors = (weight, bias, mean, variance, batches)
        plan = _plans[layer] = Plan(key, communicator, x, tensors, training)
    if plan.copies_input:
        x = x.contiguous()
    apply = _BatchNorm.apply if torch._C._are_functorch_transforms_active() else _apply
    output: torch.Tensor = apply(x, weight, bias, residual, (layer, plan, addresses))
    return output


def _laid_out(tensor: torch.Tensor, strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if tensor.stride() == strides and tensor.dtype is dtype:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        call: tuple[Any, Plan, tuple[int, int, int, int, int]],
    ) -> torch.Tensor:
        layer, plan, (weight_at, bias_at, mean_at, variance_at, batches_at) = call
        momentum, relu, strides = layer.momentum, layer.fuse_relu, x.stride()
        if residual is not None:
            residual = _laid_out(residual, strides, x.dtype)
        y, saved = empty_like(x), empty_like(plan.saved_like)
        stream, workspace, _owner = plan.stream_and_workspace()
        _forward(
            plan.handle,
            pack_input(
                plan.shape,
                x.data_ptr(),
                weight_at,
                saved.data_ptr(),
                workspace,
                plan.statistics,
                plan.parameter_dtype,
            ),
            pack_forward(
                y.data_ptr(),
                bias_at,
                0 if residual is None else residual.data_ptr(),
                mean_at,
                variance_at,
                batches_at,
                layer.eps,
                -1 if momentum is None else momentum,
                plan.running_dtype,
                relu,
            ),
            stream,
        )
        ctx.save_for_backward(x, weight, y if relu else None)
        ctx.call = (plan, saved, strides, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override, unused-ignore]
        if torch.is_grad_enabled():
            raise Error(
                "SyncBatchNorm has no second derivative; call backward without create_graph",
                "UNIMPLEMENTED",
            )
        x, weight, y = ctx.saved_tensors
        plan, saved, strides, bias = ctx.call
        # A hook that offloads saved tensors may bring them back in another layout.
        dtype = dy.dtype
        x, dy = _laid_out(x, strides, dtype), _laid_out(dy, strides, dtype)
        y = None if y is None else _laid_out(y, strides, dtype)
        needs_x, needs_weight, needs_bias, needs_residual, _ = ctx.needs_input_grad
        dx = empty_like(x) if needs_x else None
        d_weight = empty_like(weight) if needs_weight else None
        d_bias = empty_like(bias) if needs_bias else None
        masked = empty_like(x) if needs_residual and y is not None else None
        stream, workspace, _owner = plan.stream_and_workspace()
        _backward(
            plan.handle,
            pack_input(
                plan.shape,
                x.data_ptr(),
                0 if weight is None else weight.data_ptr(),
                saved.data_ptr(),
                workspace,
                plan.statistics,
                plan.parameter_dtype,
            ),
            pack_backward(
                dy.data_ptr(),
                0 if y is None else y.data_ptr(),
                0 if dx is None else dx.data_ptr(),
                0 if masked is None else masked.data_ptr(),
                0 if d_weight is None else d_weight.data_ptr(),
                0 if d_bias is None else d_bias.data_ptr(),
            ),
            stream,
        )
        return dx, d_weight, d_bias, dy if needs_residual and y is None else masked, None


# Function.apply adds only what torch.func needs, at a tenth of a layer's host time.
_apply: Any = super(torch.autograd.Function, _BatchNorm).apply  # type: ignore[misc, unused-ignore]
