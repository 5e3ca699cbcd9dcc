"""Keeps the results of aborted collectives out of checkpoints.

A collective on a GPU is only queued. If a peer then dies, the watchdog aborts it, and the step
behind it runs on undefined gradients. A save that was waiting for the GPU would write those weights
over the last good checkpoint, before any call could raise. PyTorch has no hook for a save, so its
functions are wrapped once a communicator of ours has several ranks on GPUs.
"""

import functools
import os
import weakref
from typing import Any

import torch

from gpumemd import _torch
from gpumemd._collectives.native import NativeCommunicator
from gpumemd._native import library
from gpumemd.errors import Error

# Each group, with its device and the process that made it.
_watched: "weakref.WeakKeyDictionary[NativeCommunicator, tuple[torch.device, int]]" = (
    weakref.WeakKeyDictionary()
)


def watch(group: NativeCommunicator, device: torch.device) -> None:
    """From now on, a save first waits for the device's stream, and fails if the group is broken."""
    _wrap_pytorch()
    _watched[group] = device, os.getpid()


def forget(group: NativeCommunicator) -> None:
    _watched.pop(group, None)


def forget_broken() -> None:
    """For a script that forms a new group, and so knows of the failure."""
    for group in list(_watched):
        if _failure_of(group) is not None:
            forget(group)


def _failure_of(group: NativeCommunicator) -> Error | None:
    try:
        library.gpumemd_communicator_status(group)
    except Error as error:
        return error
    return None


def _require_sound_results() -> None:
    if torch.compiler.is_compiling():
        return
    for group, (device, process) in list(_watched.items()):
        if process != os.getpid() or _torch.is_capturing(device):
            continue
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        if (failure := _failure_of(group)) is not None:
            raise Error(
                f"a communicator has broken ({failure}), so the weights may hold the results of "
                "an aborted collective; go back to the last checkpoint, or call the "
                "communicator's abort() to save them all the same",
                failure.code,
            )


@functools.cache
def _wrap_pytorch() -> None:
    save, state_dict = torch.save, torch.nn.Module.state_dict

    @functools.wraps(save)
    def checked_save(*args: Any, **kwargs: Any) -> None:
        _require_sound_results()
        save(*args, **kwargs)

    @functools.wraps(state_dict)
    def checked_state_dict(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("destination") is None:  # A module passes one to its children.
            _require_sound_results()
        return state_dict(self, *args, **kwargs)

    # Pickle looks the function up under its second name, as when a process pool is given it.
    torch.save = torch.serialization.save = checked_save
    torch.nn.Module.state_dict = checked_state_dict  # type: ignore[method-assign]
