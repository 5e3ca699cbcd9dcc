"""Handles of native communicators."""

import atexit
import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpumemd import _native
from gpumemd._collectives import abi
from gpumemd._native import library
from gpumemd.errors import InvalidArgumentError

# In the order of their making, which all ranks share: closing one may wait for its peers.
_open: "weakref.WeakKeyDictionary[NativeCommunicator, None]" = weakref.WeakKeyDictionary()


class NativeCommunicator(_native.Handle):
    """A group on one device. ctypes takes it as a gpumemd_communicator*."""

    def __init__(self, create: Callable[..., None], *arguments: Any) -> None:
        super().__init__("communicator", create, *arguments)
        info = abi.CommunicatorInfo()
        library.gpumemd_communicator_describe(self, ctypes.byref(info))
        self.rank: int = info.rank
        self.size: int = info.size
        self.backend: str = info.backend.decode(errors="replace")
        self._bound: dict[torch.device, NativeCommunicator] = {}
        self._process = os.getpid()
        _open[self] = None

    def on(self, device: torch.device) -> "NativeCommunicator":
        """The same group on `device`. The first call that names a GPU is collective."""
        if device not in self._bound:
            name = _native.device_name(device)
            self._bound[device] = NativeCommunicator(library.gpumemd_communicator_on, self, name)
        return self._bound[device]


def resolve_device(device: Any) -> torch.device:
    """The CPU, or a GPU with its number."""
    try:
        resolved = torch.device("cpu" if device == "host" else device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise InvalidArgumentError(f'cannot communicate on {device!r}; use "cpu" or "cuda:N"')
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.index is None:
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
    return resolved


@atexit.register
def _leave_groups() -> None:
    """Stops the watchdogs while CUDA still runs. After an exception, waits for no peer."""
    failed = hasattr(sys, "last_value")
    leave = library.gpumemd_communicator_abort if failed else library.gpumemd_communicator_close
    for communicator in list(_open):
        if communicator._process == os.getpid():
            leave(communicator)
