"""What it takes to hook a parameter's gradient without the script noticing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import hooks


@contextlib.contextmanager
def hookable(parameter: torch.Tensor) -> Iterator[Any]:
    """PyTorch hooks only a tensor that requires a gradient, and keeps the hook if it is frozen."""
    required = parameter.requires_grad
    try:
        yield parameter.requires_grad_()
    finally:
        parameter.requires_grad_(required)


def reconnect(tensor: torch.Tensor) -> None:
    """torch.utils.swap_tensors keeps the dict of a tensor's hooks, but autograd then ignores it."""
    if tensor._backward_hooks:
        tensor._backward_hooks = tensor._backward_hooks


def left_out_of_pickles(hook: Any) -> Any:
    """Saving a tensor drops its hooks, with a warning unless they are marked so."""
    return hooks.unserializable_hook(hook)  # type: ignore[no-untyped-call, unused-ignore]
