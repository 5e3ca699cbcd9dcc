"""A communicator, as the modules that Communicator itself depends on see it."""

import abc
import functools
from typing import Any

import torch

from gpumemd import _native
from gpumemd._collectives import interleaving, process_group
from gpumemd._collectives.native import NativeCommunicator, resolve_device
from gpumemd._native import library


class Group(abc.ABC):
    """The base of gpumemd.Communicator."""

    _host: NativeCommunicator

    @abc.abstractmethod
    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor: ...

    @abc.abstractmethod
    def _on(self, device: torch.device) -> NativeCommunicator: ...


def native_communicator(group: Any, device: Any) -> NativeCommunicator:
    """The native handle of a Communicator or process group.

    None is torch's default group, or a group of one where there is none.
    """
    device = resolve_device(device)
    if isinstance(group, Group):
        return group._on(device)
    if group is None:
        group = process_group.default_group()
    return _alone(device) if group is None else process_group.shared(group).on(device)


def members_of(group: Any) -> interleaving.Members:
    """Of what `native_communicator` takes."""
    if isinstance(group, Group):
        lender = process_group.lender_of(group._host)
        return group._host if lender is None else interleaving.ranks_of(lender)
    return interleaving.ranks_of(process_group.default_group() if group is None else group)


@functools.cache
def _alone(device: torch.device) -> NativeCommunicator:
    return NativeCommunicator(library.gpumemd_communicator_wrap, _native.device_name(device), None)
