"""Lends a torch process group to the native code, which then makes no communicator."""

import contextlib
import ctypes
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gpumemd import _native
from gpumemd._collectives import abi, interleaving, torch_groups
from gpumemd._collectives.native import NativeCommunicator
from gpumemd._collectives.raw_memory import view_bytes
from gpumemd._native import library
from gpumemd.errors import Error, InvalidArgumentError

_CPU = torch.device("cpu")
_REDUCIBLE = "float16 bfloat16 float32 float64 int8 uint8 int32 uint32 int64 uint64"
_DTYPES = {_native.dtype_code(name): getattr(torch, name) for name in _REDUCIBLE.split()}
_OPS = ("SUM", "AVG", "MIN", "MAX", "PRODUCT")

_lent: dict[int, "_Lent"] = {}
_keys = itertools.count(1)
_wrapped: "weakref.WeakKeyDictionary[Any, NativeCommunicator]" = weakref.WeakKeyDictionary()


class _Life:
    """Learns when torch destroys or aborts a group, which it tells nobody."""

    class _Ranks(dict[int, int]):
        """Stands in for the group's entry in torch's table, which both of them delete."""

        life: "_Life"

    def __init__(self) -> None:
        self.over = ctypes.c_int32(0)
        self.users: weakref.WeakSet[NativeCommunicator] = weakref.WeakSet()

    @classmethod
    def of(cls, group: Any) -> "_Life":
        table = dist.distributed_c10d._world.pg_group_ranks
        if not isinstance(table[group], cls._Ranks):
            ranks = table[group] = cls._Ranks(table[group])
            ranks.life = cls()
            _native.release_with(ranks, ranks.life.end)
        life: _Life = table[group].life  # type: ignore[attr-defined, unused-ignore]
        return life

    def end(self) -> None:
        self.over.value = 1
        for user in list(self.users):
            library.gpumemd_communicator_abort(user)


class _Lent:
    """Holds the group weakly: torch keeps it until destroy_process_group, and no longer."""

    def __init__(self, group: Any) -> None:
        self._group = weakref.ref(group)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks = dist.get_process_group_ranks(group)
        self.backends = torch_groups.backend_names(group)
        self.name = f"torch.distributed ({dist.get_backend(group)})".encode()
        self.life = _Life.of(group)

    def describe(self) -> abi.ExternalGroup:
        key = next(_keys)
        _lent[key] = self
        *calls, release = _CALLBACKS
        gone = ctypes.addressof(self.life.over)
        return abi.ExternalGroup(self.rank, self.size, self.name, key, *calls, gone, release)

    def group(self) -> Any:
        group = self._group()
        if group is None or self.life.over:
            raise Error("the process group has been destroyed; form the group again")
        return group

    def carrier(self, device: torch.device) -> torch.device:
        """Where the group's library wants the data of a call on `device`."""
        if device.type == "cuda":
            return _CPU if self.backends.get("cuda", "gloo") == "gloo" else device
        if "cpu" in self.backends:
            return _CPU
        return torch_groups.gpu_of(self.group())

    def run(self, call: Any, device: torch.device) -> None:
        scope: Any = contextlib.nullcontext()
        if device.type == "cuda":
            torch_groups.expect_gpu(device)
            stream: Any = torch.cuda.default_stream(device)
            if call.stream:
                stream = torch.cuda.ExternalStream(call.stream, device)  # type: ignore[no-untyped-call, unused-ignore]
            scope = torch.cuda.stream(stream)
        carrier = self.carrier(device)
        with scope, torch.no_grad(), interleaving.own_calls():
            if call.kind == abi.BARRIER:
                token = torch.zeros(1, device=carrier)
                dist.all_reduce(token, group=self.group())
                token.item()
                return
            send, receive = self._views(call, device)
            if carrier == device:
                self._perform(call, send, receive)
                return
            staged = torch.empty_like(receive, device=carrier)
            self._perform(call, send.to(carrier), staged)
            receive.copy_(staged)

    def _views(self, call: Any, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        dtype = _DTYPES[call.dtype]

        def view(address: int, parts: int) -> torch.Tensor:
            if parts == 0:
                return torch.empty(0, dtype=dtype, device=device)
            return view_bytes(address, parts * call.count * dtype.itemsize, device).view(dtype)

        sent, received = {
            abi.REDUCE: (1, int(call.root == self.rank)),
            abi.ALL_GATHER: (1, self.size),
            abi.REDUCE_SCATTER: (self.size, 1),
            abi.ALL_TO_ALL: (self.size, self.size),
            abi.SEND_RECEIVE: (int(call.to >= 0), int(call.source >= 0)),
        }.get(call.kind, (1, 1))
        return view(call.send, sent), view(call.receive, received)

    def _perform(self, call: Any, send: torch.Tensor, receive: torch.Tensor) -> None:
        group = self.group()
        if call.kind in (abi.ALL_REDUCE, abi.REDUCE, abi.REDUCE_SCATTER):
            reduce = self._reduce_on_gpu if send.is_cuda else self._reduce_on_cpu
            reduce(call, send, receive, getattr(dist.ReduceOp, _OPS[call.op]))
        elif call.kind == abi.BROADCAST:
            dist.broadcast(_copy(receive, send), self.ranks[call.root], group)
        elif call.kind == abi.ALL_GATHER and send.is_cuda:
            dist.all_gather_into_tensor(receive, send, group)
        elif call.kind == abi.ALL_GATHER:
            dist.all_gather(list(receive.chunk(self.size)), send, group)
        elif call.kind == abi.ALL_TO_ALL:
            dist.all_to_all_single(receive, send, group=group)
        elif call.to == self.rank:
            receive.copy_(send)
        else:
            halves = ((dist.isend, send, call.to), (dist.irecv, receive, call.source))
            transfers = [(how, data, self.ranks[peer]) for how, data, peer in halves if peer >= 0]
            works: list[Any]
            if len(transfers) == 2:
                works = dist.batch_isend_irecv([dist.P2POp(*each, group) for each in transfers])
            else:
                works = [how(data, peer, group) for how, data, peer in transfers]
            for work in works:
                work.wait()

    def _reduce_on_gpu(self, call: Any, send: torch.Tensor, receive: torch.Tensor, op: Any) -> None:
        if call.kind == abi.REDUCE_SCATTER:
            dist.reduce_scatter_tensor(receive, send, op, self.group())
        elif call.kind == abi.ALL_REDUCE:
            dist.all_reduce(_copy(receive, send), op, self.group())
        else:
            data = _copy(receive, send) if call.root == self.rank else send
            dist.reduce(data, self.ranks[call.root], op, self.group())

    def _reduce_on_cpu(self, call: Any, send: torch.Tensor, receive: torch.Tensor, op: Any) -> None:
        """torch's Gloo has no mean, and not in every version a reduce-scatter."""
        if op == dist.ReduceOp.AVG:
            total = send.to(torch.float64 if send.is_floating_point() else torch.int64, copy=True)
            dist.all_reduce(total, group=self.group())
            total.div_(self.size, rounding_mode=None if send.is_floating_point() else "trunc")
        else:
            total = _copy(receive, send) if call.kind == abi.ALL_REDUCE else send.clone()
            dist.all_reduce(total, op, self.group())
        if receive.numel() > 0:
            _copy(
                receive, total.chunk(self.size)[self.rank] if len(total) > len(receive) else total
            )

    def split(self, colors: list[int], part: int) -> None:
        # Without local synchronisation, every rank of the world makes every group.
        local = self.size < dist.get_world_size()
        backend = dist.get_backend(self.group())
        for color in sorted({color for color in colors if color >= 0}):
            mine = color == colors[self.rank]
            if mine or not local:
                ranks = [rank for rank, its in zip(self.ranks, colors, strict=True) if its == color]
                group = dist.new_group(
                    ranks,
                    backend=None if backend == "undefined" else backend,
                    use_local_synchronization=local,
                )
            if mine:
                described = _Lent(group).describe()
                ctypes.memmove(part, ctypes.byref(described), ctypes.sizeof(described))

    def nccl_comm(self, device: torch.device) -> int | None:
        if not torch_groups.uses_nccl(self.group()):
            return None
        with torch.cuda.device(device):
            return self.group()._get_backend(device)._comm_ptr() or None


def _copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return target if target.data_ptr() == source.data_ptr() else target.copy_(source)


def _device(gpu: int) -> torch.device:
    return _CPU if gpu < 0 else torch.device("cuda", gpu)


def _run(key: int, call: Any, gpu: int, error: int) -> int:
    return abi.answer(error, lambda: _lent[key].run(call.contents, _device(gpu)))


def _split(key: int, colors: Any, part: int, error: int) -> int:
    return abi.answer(error, lambda: _lent[key].split(colors[: _lent[key].size], part))


def _nccl_comm(key: int, gpu: int) -> int | None:
    # It has none before its first collective or once destroyed, and an older torch hides it.
    with contextlib.suppress(RuntimeError, AttributeError):
        return _lent[key].nccl_comm(_device(gpu))
    return None


def _release(key: int, forget: Callable[..., Any] = _lent.pop) -> None:
    forget(key, None)


_CALLBACKS = (
    abi.ExternalGroupRun(_run),
    abi.ExternalGroupSplit(_split),
    abi.ExternalGroupNcclComm(_nccl_comm),
    abi.ExternalGroupRelease(_release),
)


def default_group() -> Any:
    """torch's default group, or None."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def wrap(group: Any) -> NativeCommunicator:
    """A new native group on the host, which makes its calls through `group`."""
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise InvalidArgumentError(
            f"the group is {group!r}; give a gpumemd communicator, a torch process group of "
            "which this rank is a member, or None"
        )
    if group not in dist.distributed_c10d._world.pg_group_ranks:
        raise Error("the process group has been destroyed; form the group again")
    lent = _Lent(group)
    described = ctypes.byref(lent.describe())
    wrapped = NativeCommunicator(library.gpumemd_communicator_wrap, b"host", described)
    lent.life.users.add(wrapped)
    return wrapped


def lender_of(native: NativeCommunicator) -> Any:
    """The live process group that `wrap` made `native` from, or None."""
    table = dist.distributed_c10d._world.pg_group_ranks if dist.is_available() else {}
    for group, ranks in list(table.items()):
        if isinstance(ranks, _Life._Ranks) and native in ranks.life.users:
            return group
    return None


def shared(group: Any) -> NativeCommunicator:
    """The one native group that all users of `group` share, unless it has been closed."""
    with contextlib.suppress(TypeError, KeyError, Error):
        library.gpumemd_communicator_status(_wrapped[group])
        return _wrapped[group]
    wrapped = _wrapped[group] = wrap(group)
    return wrapped
