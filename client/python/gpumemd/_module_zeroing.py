"""Tells listeners of each call of Module.zero_grad, which has no hook of PyTorch's.

The method is wrapped in the class, and only while there is a listener. A wrapper on each module
would end up in its copies and pickles.
"""

import functools
from collections.abc import Callable

import torch

Listener = Callable[[torch.nn.Module, bool], None]

_listeners: list[Listener] = []
_wrapped = torch.nn.Module.zero_grad


@functools.wraps(_wrapped)
def _zero_grad(self: torch.nn.Module, set_to_none: bool = True) -> None:
    if not torch.compiler.is_compiling():
        for listener in tuple(_listeners):
            listener(self, set_to_none)
    _wrapped(self, set_to_none)


def add(listener: Listener) -> None:
    """It is called with the module and `set_to_none`, before the gradients change."""
    _listeners.append(listener)
    if torch.nn.Module.zero_grad is _wrapped:
        torch.nn.Module.zero_grad = _zero_grad  # type: ignore[method-assign]


def remove(listener: Listener) -> None:
    _listeners.remove(listener)
    if not _listeners and torch.nn.Module.zero_grad is _zero_grad:
        torch.nn.Module.zero_grad = _wrapped  # type: ignore[method-assign]
