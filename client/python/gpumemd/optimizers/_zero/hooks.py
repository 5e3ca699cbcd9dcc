"""Hooks that tell an optimizer of backward's progress, without keeping it alive."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_watchers: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]


def watch(parameter: torch.Tensor, method: Callable[[torch.Tensor], None] | None) -> None:
    """Replaces the parameter's watcher, since an earlier optimizer would take its gradients."""
    if parameter in _watchers:
        _watchers.pop(parameter).remove()
    if method is None:
        return
    reference = weakref.WeakMethod(method)

    def hook(tensor: torch.Tensor) -> None:
        if (alive := reference()) is not None:
            alive(tensor)

    # PyTorch hooks only a tensor that requires a gradient, and keeps the hook if it is frozen.
    required = parameter.requires_grad
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call, unused-ignore]
    parameter.requires_grad_(required)
    _watchers[parameter] = handle


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the outermost backward ends; reentrant checkpointing nests them."""

    def at_end() -> None:
        outer = torch._C._current_autograd_node()
        if outer is None:
            callback()
            return

        def in_outer_backward(*_: object) -> None:
            handle.remove()
            after_backward(callback)

        handle = outer.register_hook(in_outer_backward)

    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(at_end)
