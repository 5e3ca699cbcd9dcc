"""Hooks that tell an optimizer of backward's progress, without keeping it alive."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gpumemd import _tensor_hooks

_watchers: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]


def watch(
    parameter: torch.Tensor,
    before: Callable[[], None],
    after: Callable[[torch.Tensor], None] | None,
) -> None:
    """Calls two methods around each addition to `grad`; with no `after`, neither.

    It replaces the parameter's watcher, since an earlier optimizer would take its gradients.
    """
    for handle in _watchers.pop(parameter, ()):
        handle.remove()
    if after is None:
        return
    first, second = weakref.WeakMethod(before), weakref.WeakMethod(after)

    def before_sum(_gradient: torch.Tensor) -> None:
        if (alive := first()) is not None:
            alive()

    def after_sum(tensor: torch.Tensor) -> None:
        if (alive := second()) is not None:
            alive(tensor)

    with _tensor_hooks.hookable(parameter) as hooked:
        _watchers[parameter] = (
            hooked.register_hook(_tensor_hooks.left_out_of_pickles(before_sum)),
            hooked.register_post_accumulate_grad_hook(after_sum),
        )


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
