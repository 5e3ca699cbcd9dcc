"""Tells listeners of each call of Module.zero_grad, which has no hook of PyTorch's.

The method is wrapped in the class, and only while there is a listener. A wrapper on each module
would end up in its copies and pickles.
"""

import functools
from collections.abc import Callable

import torch

Listener = Callable[[torch.nn.Module, bool], None]

_listeners: list[Listener] = []
# Our wrapper while it is installed, and the method that it calls, which may be another library's.
_installed: list[tuple[Callable[..., None], Callable[..., None]]] = []


def _install() -> None:
    wrapped = torch.nn.Module.zero_grad

    @functools.wraps(wrapped)
    def zero_grad(self: torch.nn.Module, set_to_none: bool = True) -> None:
        if not torch.compiler.is_compiling():
            for listener in tuple(_listeners):
                listener(self, set_to_none)
        wrapped(self, set_to_none)

    _installed.append((zero_grad, wrapped))
    torch.nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]


def add(listener: Listener) -> None:
    """It is called with the module and `set_to_none`, before the gradients change."""
    _listeners.append(listener)
    if not _installed:
        _install()


def remove(listener: Listener) -> None:
    _listeners.remove(listener)
    # Under a later wrapper, ours must stay.
    if not _listeners and torch.nn.Module.zero_grad is _installed[0][0]:
        torch.nn.Module.zero_grad = _installed.pop()[1]  # type: ignore[method-assign]
