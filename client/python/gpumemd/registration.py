"""Registers pools with NCCL, and reports how NCCL then moves their memory."""

import ctypes
import dataclasses
import weakref
from typing import Any

import torch
import torch.distributed as dist

from gpumemd import _abi
from gpumemd._collectives import process_group, torch_groups
from gpumemd._collectives.group import Group, native_communicator
from gpumemd._collectives.native import NativeCommunicator, resolve_device
from gpumemd._collectives.rendezvous import join_beside
from gpumemd._native import Handle, library
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.pool import Pool

__all__ = [
    "Buffer",
    "Report",
    "deregister_mem_pool",
    "register_mem_pool",
    "registration_report",
]

_KINDS = ("unregistered", "plain", "window")
_UNORDERED = (
    "this MemPool's blocks may lie in another order on each rank; create it with symmetric=True"
)
_PATHS = ("not used yet", "unknown", "staged", "network", "peer", "NVLS", "symmetric")

# By a torch group's native handle, the group on which its ranks compare their windows and sleeps.
_agreements: "weakref.WeakKeyDictionary[NativeCommunicator, NativeCommunicator]" = (
    weakref.WeakKeyDictionary()
)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One segment of a pool, under one group.

    `kind` is "plain", "window" or "unregistered". `path` is the best that a collective on it was
    seen to take, and `calls_on_path` of its `calls` took it: "symmetric", "NVLS", "peer",
    "network" or "staged"; else "not used yet", or "unknown" where NCCL's log does not say.
    `reason` says why not every call was symmetric.
    """

    pool: str
    address: int
    bytes: int
    kind: str
    path: str
    calls: int
    calls_on_path: int
    reason: str


class Report(list[Buffer]):
    """A list of buffers that prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "no registered memory"
        rows = [("POOL", "ADDRESS", "SIZE", "KIND", "PATH", "CALLS", "REASON")]
        for each in self:
            place = each.pool, hex(each.address), f"{each.bytes >> 20} MiB"
            calls = f"{each.calls_on_path}/{each.calls}"
            rows.append((*place, each.kind, each.path, calls, each.reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def register_mem_pool(pool: Any, group: Any = None, symmetric: bool | None = None) -> None:
    """Registers a pool's present and future memory with a group. Collective, and repeatable.

    Memory that this process did not allocate is first rehomed, so no thread may use the pool
    meanwhile. The registration lasts until it is undone, or the pool or the group is gone.

    Args:
        pool: A `gpumemd.Pool`, or a MemPool from `nccl_allocator.create_nccl_mem_pool`.
        group: A `gpumemd.Communicator` or a torch process group; by default torch's own.
        symmetric: Whether to register windows, for NCCL's symmetric kernels. Every rank must then
            allocate, free, sleep and wake alike. By default, as the MemPool was created.
    """
    source = _source_of(pool)
    is_ordered = isinstance(pool, Pool) or pool.symmetric
    symmetric = bool(getattr(pool, "symmetric", False) if symmetric is None else symmetric)
    unfit = symmetric and not is_ordered
    if unfit and group is None and process_group.default_group() is None:
        raise InvalidArgumentError(_UNORDERED)
    group = _resolve(group, pool)
    device = resolve_device(source.device)
    native = native_communicator(group, device)
    ballot = [symmetric, unfit, _lacks_agreement(native), _may_use_nvls(native)]
    symmetric_ranks, unfit_ranks, lacking_ranks, nvls_ranks = _vote(group, device, ballot)
    if unfit_ranks:
        raise InvalidArgumentError(f"on {unfit_ranks} of {native.size} ranks, {_UNORDERED}")
    # The next steps differ by it, and would wait for each other.
    if 0 < symmetric_ranks < native.size:
        raise Error(
            f"the ranks disagree: {symmetric_ranks} of {native.size} register the pool as "
            "symmetric; register alike on every rank"
        )
    agreement = None
    if (symmetric or (nvls_ranks and native.size > 1)) and not isinstance(group, Group):
        if lacking_ranks:
            _form_agreement(group, native)
        agreement = _agreements[native]
    create = library.gpumemd_registration_create
    handle = Handle("registration", create, source._handle, native, symmetric, agreement)
    source._registrations[native] = handle


def deregister_mem_pool(pool: Any, group: Any = None) -> None:
    """Waits for the device, and undoes `register_mem_pool`, if that is in force.

    Every rank must call it before the group's next collective on the pool.
    """
    source = _source_of(pool)
    if not source._registrations:
        return
    native = native_communicator(_resolve(group, pool), source.device)
    if (handle := source._registrations.pop(native, None)) is not None:
        library.gpumemd_registration_end(handle)


def registration_report(of: Any = None) -> Report:
    """How NCCL has moved each registered buffer: of all pools, of one, or under one tensor.

    It is not collective. Only rank 0 can see symmetric kernels.
    """
    report = Report()

    def add(pointer: Any, _context: int | None) -> None:
        row = pointer.contents
        pool, reason = (text.decode(errors="replace") for text in (row.pool, row.reason))
        kind, path = _KINDS[row.kind], _PATHS[row.path]
        report.append(
            Buffer(pool, row.data, row.bytes, kind, path, row.calls, row.calls_on_path, reason)
        )

    library.gpumemd_registration_report(None, _abi.ReportCallback(add), None)
    if isinstance(of, torch.Tensor):
        return Report(each for each in report if 0 <= of.data_ptr() - each.address < each.bytes)
    if of is not None:
        name = _source_of(of).name
        return Report(each for each in report if each.pool == name)
    return report


def is_registered(pool: Any, group: Any) -> bool:
    """For the package's other modules."""
    source = _source_of(pool)
    if not source._registrations:
        return False
    return native_communicator(_resolve(group, pool), source.device) in source._registrations


def _source_of(pool: Any) -> Pool:
    source = pool if isinstance(pool, Pool) else getattr(pool, "source", None)
    if not isinstance(source, Pool):
        raise InvalidArgumentError(
            f"{pool!r} is not on the daemon's memory; give a pool from gpumemd.open_pool or "
            "gpumemd.nccl_allocator.create_nccl_mem_pool"
        )
    return source


def _resolve(group: Any, pool: Any) -> Any:
    if isinstance(group, Group) and not isinstance(pool, Pool):
        # One that calls through a torch group cannot be used inside PyTorch's allocator.
        lender = process_group.lender_of(group._host)
        return group if lender is None else lender
    group = process_group.default_group() if group is None else group
    if group is None:
        raise Error(
            "there is no group to register with; call torch.distributed.init_process_group, or "
            "give one from gpumemd.create_communicator"
        )
    return group


def _vote(group: Any, device: torch.device, ballot: list[bool]) -> list[int]:
    """How many ranks say yes to each. At a first collective PyTorch makes its NCCL communicator."""
    if isinstance(group, Group):
        if (lender := process_group.lender_of(group._host)) is None:
            return group.all_reduce(torch.tensor(ballot, dtype=torch.int64, device="cpu")).tolist()
        group = lender
    backends = dist.get_backend_config(group)
    if f"{device.type}:" not in backends:
        device = torch_groups.gpu_of(group) if device.type == "cpu" else torch.device("cpu")
    elif f"{device.type}:nccl" in backends and not hasattr(group._get_backend(device), "_comm_ptr"):
        raise Error(
            "this PyTorch hides its NCCL communicator; upgrade it, or register with a group from "
            "gpumemd.create_communicator",
            "UNIMPLEMENTED",
        )
    dist.all_reduce(votes := torch.tensor(ballot, dtype=torch.int64, device=device), group=group)
    return votes.tolist()


def _may_use_nvls(native: NativeCommunicator) -> bool:
    may_use = ctypes.c_int32()
    library.gpumemd_registration_may_use_nvls(native, ctypes.byref(may_use))
    return bool(may_use.value)


def _lacks_agreement(native: NativeCommunicator) -> bool:
    try:
        library.gpumemd_communicator_status(_agreements[native])
    except (KeyError, Error):
        return True
    return False


def _form_agreement(group: Any, native: NativeCommunicator) -> None:
    """Windows are made inside PyTorch's allocator, where its own collectives cannot run.

    Nor can they during a sleep, when they might allocate in the pool that sleeps.
    """
    if (failed := _agreements.pop(native, None)) is not None:
        library.gpumemd_communicator_abort(failed)
    backend = group._get_backend(group._device_types[0])
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    seconds = timeout.total_seconds() if timeout else 600.0
    _agreements[native] = join_beside(group, "registration", seconds)
