"""Turns create_communicator's arguments into a native group."""

import ctypes
import datetime
import functools
import os
import socket
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from gpumemd import _native
from gpumemd._collectives import abi, process_group
from gpumemd._collectives.native import NativeCommunicator
from gpumemd._native import library
from gpumemd.errors import InvalidArgumentError


def whole_number(value: Any, what: str) -> int:
    """One that fits the C ABI, where ctypes would cut it short."""
    if not hasattr(value, "__index__") or not -(2**31) <= value.__index__() < 2**31:
        raise InvalidArgumentError(f"{what} is {value!r}; give a whole number of at most 32 bits")
    return int(value.__index__())


def seconds(timeout: Any) -> float:
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidArgumentError(f"the timeout is {timeout!r}; give seconds, above zero")
    return float(timeout)


def join(
    rank: int | None,
    size: int | None,
    rendezvous: str | os.PathLike[str] | None,
    name: str | None,
    address: str | None,
    timeout: Any,
) -> NativeCommunicator:
    options = abi.CommunicatorOptions(timeout_seconds=seconds(timeout))
    if (rank is None) != (size is None) and size != 1:
        raise InvalidArgumentError("give both rank and size, or neither to take the launcher's")
    if size is not None:
        options.rank, options.size = whole_number(rank or 0, "rank"), whole_number(size, "size")
        if size < 1:
            raise InvalidArgumentError(f"size is {size}; a group has at least one rank")
    if name is not None:
        options.name = _native.encode(name, "the group's name")
    if isinstance(rendezvous, str) and rendezvous.startswith("tcp://"):
        options.rendezvous_address = _native.encode(rendezvous[6:], "the rendezvous")
    elif rendezvous == "daemon":
        options.rendezvous_daemon = 1
    elif isinstance(rendezvous, str | os.PathLike):
        options.rendezvous_directory = os.fsencode(rendezvous).removeprefix(b"file://")
    elif rendezvous is not None:
        raise InvalidArgumentError(
            f'the rendezvous is {rendezvous!r}; give "tcp://HOST:PORT", "daemon" or a directory'
        )
    elif size is None and _has_store_across_nodes():
        options.rendezvous_board = _torchrun_board(name, options.timeout_seconds)
        if address is None and os.environ.get("RANK") == "0":
            address = os.environ["MASTER_ADDR"]
    if address is not None:
        options.address = _native.encode(address, "the address")
    return _create(options)


def _create(options: abi.CommunicatorOptions) -> NativeCommunicator:
    def create(on_wait: Any) -> NativeCommunicator:
        options.on_wait = on_wait
        arguments = b"host", ctypes.byref(options)
        return NativeCommunicator(library.gpumemd_communicator_create, *arguments)

    return _native.waiting(create)


def join_beside(group: Any, name: str, timeout: float = 600.0) -> NativeCommunicator:
    """A Gloo group of our own, of the ranks of a torch process group. Collective."""
    lent = process_group.shared(group)
    placement = (ctypes.c_int32 * 4)()
    library.gpumemd_communicator_placement(lent, placement)
    store = dist.distributed_c10d._get_process_group_store(group)
    options = abi.CommunicatorOptions(
        lent.rank, lent.size, name=name.encode(), timeout_seconds=timeout
    )
    options.rendezvous_board = _store_board(lambda: store, f"gpumemd/{name}")
    if lent.rank == 0 and placement[3] > 1:
        is_master = dist.get_rank() == 0 and "MASTER_ADDR" in os.environ
        options.address = (os.environ["MASTER_ADDR"] if is_master else socket.getfqdn()).encode()
    return _create(options)


def _has_store_across_nodes() -> bool:
    """Whether torchrun has a store at MASTER_PORT, and the ranks need it to find each other."""
    return (
        os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        and os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")
        and "MASTER_ADDR" in os.environ
    )


def _torchrun_board(name: str | None, timeout: float) -> Any:
    # torchrun's restart count differs among nodes, and a stale notice is harmless without it.
    key = f"gpumemd/{name or 'default'}"

    @functools.cache
    def store() -> Any:
        place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.TCPStore(*place, timeout=datetime.timedelta(seconds=min(timeout, 86400)))  # type: ignore[attr-defined, unused-ignore]

    return _store_board(store, key)


def _store_board(store: Callable[[], Any], key: str) -> Any:
    def post_or_read(line: bytes | None) -> bytes | None:
        if line is None:
            return bytes(store().get(key)) if store().check([key]) else None
        store().set(key, line.decode())
        return None

    return abi.BoardCallback(lambda line, text, _: abi.answer(text, lambda: post_or_read(line)))
