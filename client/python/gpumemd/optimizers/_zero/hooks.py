"""Hooks that tell an optimizer of each gradient, without keeping it alive."""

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

    _watchers[parameter] = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call, unused-ignore]
