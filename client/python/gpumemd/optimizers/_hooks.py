"""Spares a step torch.optim's wrapper, which costs as much as reading a thousand tensors."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

_module = sys.modules[torch.optim.Optimizer.__module__]


def hooked_when_observed(func: Callable[..., Any]) -> Callable[..., Any]:
    """The wrapper runs the step's hooks and names it in a profile. Only then is it called."""
    hooked = torch.optim.Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def choose(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (hooked if _is_observed(self) else func)(self, *args, **kwargs)

    return choose


def _is_observed(optimizer: Any) -> bool:
    try:
        return bool(
            torch.compiler.is_compiling()
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _module._global_optimizer_pre_hooks
            or _module._global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
    except AttributeError:  # Another PyTorch may keep them elsewhere.
        return True
