"""Keeps gradient buckets in one order with the collectives that a script makes during backward.

Ranks that use different parameters fill their buckets at different points of backward, so buckets
that were sent at once would fall between the script's collectives in different orders. After the
first such collective, buckets therefore wait until backward ends. By then some ranks may have sent
buckets that others have not, so all complete that round before the collective goes ahead.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from gpumemd import _log, _torch
from gpumemd._collectives.native import NativeCommunicator
from gpumemd._native import library
from gpumemd.errors import Error

# A torch group's global ranks. Any other group's are unknown, and it stands for itself.
Members = frozenset[int] | NativeCommunicator

_PAIRWISE = ("send", "recv_", "recv_any_source_")

# In the order of their making, which all ranks share.
_watches: list["weakref.ref[Watch]"] = []
_thread = threading.local()
_intercepting = threading.Lock()  # PyTorch refuses a second registration.


class Watch:
    """For one sender of buckets. `complete_round` is a method that sends all that remain."""

    def __init__(
        self,
        group: NativeCommunicator,
        members: Members,
        complete_round: Callable[[], None],
    ) -> None:
        self._group, self._members = group, members
        self._complete_round = weakref.WeakMethod(complete_round)
        self.buckets_wait = False
        self._wait_on_all_ranks = False
        if group.size > 1:
            with _intercepting:
                _intercept_pytorch()
            _watches.append(weakref.ref(self, _watches.remove))

    def _is_concerned(self, other: Members) -> bool:
        """Whether one of the other ranks may take part too."""
        if self._wait_on_all_ranks:
            return False
        if isinstance(other, frozenset) and isinstance(self._members, frozenset):
            return len(other & self._members) > 1
        return True

    def _is_within(self, other: Members) -> bool:
        if isinstance(other, frozenset) and isinstance(self._members, frozenset):
            return self._members <= other
        return self._members is other

    def _make_way(self, on_all_ranks: bool) -> None:
        try:
            library.gpumemd_communicator_status(self._group)
        except Error:
            self._wait_on_all_ranks = True  # It will send nothing more.
            return
        if on_all_ranks and (complete_round := self._complete_round()):
            self._wait_on_all_ranks = True
            complete_round()
        if not self.buckets_wait:
            _log.info("backward makes collectives, so gradients are sent only when it has ended")
        self.buckets_wait = True


@contextlib.contextmanager
def fenced() -> Iterator[None]:
    """For a round in the middle of backward, where the script may have made any stream current.

    It waits for all streams, even one whose receive is still open, so use it only for such a round.
    """
    _wait_for_gpu()
    yield
    _wait_for_gpu()


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized() and not _torch.is_capturing(torch.device("cuda")):  # type: ignore[no-untyped-call, unused-ignore]
        torch.cuda.synchronize()


@contextlib.contextmanager
def own_calls() -> Iterator[None]:
    """The collectives that this thread makes inside are not the script's."""
    before, _thread.is_own = getattr(_thread, "is_own", False), True
    try:
        yield
    finally:
        _thread.is_own = before


def is_watching() -> bool:
    """Whether a collective that this thread made now would be the script's, during backward."""
    return torch._C._current_graph_task_id() != -1 and not getattr(_thread, "is_own", False)


def before_collective(members: Members, pairwise: bool = False) -> None:
    """Call it if `is_watching`. Only two of the members make a `pairwise` call."""

    def concerned() -> list[Watch]:
        living = filter(None, (reference() for reference in list(_watches)))
        return [watch for watch in living if watch._is_concerned(members)]

    if not pairwise and any(watch._is_within(members) for watch in concerned()):
        gc.collect()  # Or a sender that only a cycle holds might run a round on some ranks alone.
    with own_calls():
        for watch in concerned():
            watch._make_way(not pairwise and watch._is_within(members))


def ranks_of(group: Any) -> frozenset[int]:
    """Of a torch group. For one that torch.distributed did not make, none are known."""
    table = {} if group is None else dist.distributed_c10d._world.pg_group_ranks
    return frozenset(table.get(group, ()))


@functools.cache
def _intercept_pytorch() -> object:
    """Every collective of torch.distributed is a c10d operator, even from C++ or compiled code.

    The result must be kept, since it owns the registrations.
    """
    kernels: Any = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call, unused-ignore]
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == "c10d" and "." not in name:
            operator = getattr(torch.ops.c10d, name).default
            names = [argument.name for argument in operator._schema.arguments]
            if "process_group" in names:
                kernel = _kernel(operator, names.index("process_group"), name in _PAIRWISE)
                kernels.impl(name, kernel, "BackendSelect", with_keyset=True)
    return kernels


def _kernel(operator: Any, place: int, pairwise: bool) -> Callable[..., Any]:
    keys = torch._C.DispatchKey

    @_torch.not_compiled
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if is_watching() and not keyset.has(keys.Meta):
            before_collective(ranks_of(dist.ProcessGroup.unbox(args[place])), pairwise)
        return operator.redispatch(keyset.remove(keys.BackendSelect), *args, **kwargs)

    return kernel
