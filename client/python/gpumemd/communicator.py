"""Collectives and gradient averaging: NCCL on a GPU, Gloo on the CPU, or a torch process group."""

import ctypes
import datetime
import os
import pickle
import weakref
from typing import Any, TypeVar

import torch

from gpumemd import _native, _shared, _torch
from gpumemd._collectives import abi, averaging, interleaving, process_group, saving, torch_groups
from gpumemd._collectives.buckets import Settings
from gpumemd._collectives.group import Group, members_of
from gpumemd._collectives.native import NativeCommunicator, resolve_device
from gpumemd._collectives.rendezvous import join, whole_number
from gpumemd._native import library
from gpumemd.errors import InvalidArgumentError

__all__ = ["Communicator", "create_communicator", "create_multi_node_optimizer"]

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)
_CPU = torch.device("cpu")


class Communicator(Group):
    """A group of processes. Make one with `create_communicator`.

    All ranks make the same calls in the same order. A call on a GPU tensor is queued on the current
    stream, and the first binds the group to that GPU, so every rank must take part in it. Autograd
    does not see these calls. `op` is "sum", "mean", "min", "max" or "product".
    """

    def __init__(self, host: NativeCommunicator, settings: Settings) -> None:
        self._host = host
        self._settings = settings
        # A module's buckets last as long as it does. Lists of tensors share one set.
        self._averagers: weakref.WeakKeyDictionary[object, averaging.Averager]
        self._averagers = weakref.WeakKeyDictionary()
        self._rounds = averaging.Rounds()
        self._gpu: torch.device | None = None
        self.rank: int = host.rank
        self.size: int = host.size
        placement = (ctypes.c_int32 * 4)()
        library.gpumemd_communicator_placement(host, placement)
        self.intra_rank: int = placement[0]
        self.intra_size: int = placement[1]
        self.inter_rank: int = placement[2]
        self.inter_size: int = placement[3]

    def __repr__(self) -> str:
        return f"Communicator(rank={self.rank}, size={self.size}, backend={self.backend()!r})"

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        (self.close if failure is None else self.abort)()

    def __reduce__(self) -> Any:
        raise TypeError("a communicator belongs to its process; create another there")

    def __deepcopy__(self, _memo: object) -> "Communicator":
        return self

    def backend(self, device: Any = None) -> str:
        """The library that serves `device`; by default the GPU once bound, and else the CPU."""
        return self._on(resolve_device(device or self._gpu or _CPU)).backend

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
        """In place."""
        return self._in_place(abi.ALL_REDUCE, tensor, op=_op_code(op, tensor))

    def reduce(self, tensor: torch.Tensor, root: int = 0, op: str = "sum") -> torch.Tensor:
        """In place on the root; the other ranks' tensors stay as they are."""
        root = whole_number(root, "the root")
        return self._in_place(abi.REDUCE, tensor, op=_op_code(op, tensor), root=root)

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> torch.Tensor:
        """In place."""
        return self._in_place(abi.BROADCAST, tensor, root=whole_number(root, "the root"))

    def all_gather(self, tensor: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Every rank's tensor, stacked."""
        send = _input(tensor)
        out = _output(out, send, (self.size, *send.shape))
        self._run(abi.ALL_GATHER, send, out, send.numel())
        return _changed(out)

    def reduce_scatter(
        self, tensor: torch.Tensor, op: str = "sum", out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """This rank's part of the reduction, which is divided along the first dimension."""
        send = self._divisible(tensor)
        out = _output(out, send, (len(send) // self.size, *send.shape[1:]))
        self._run(abi.REDUCE_SCATTER, send, out, out.numel(), op=_op_code(op, send))
        return _changed(out)

    def all_to_all(self, tensor: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Sends part i of the first dimension to rank i; part i of the result is from rank i."""
        send = self._divisible(tensor)
        out = _output(out, send, send.shape)
        self._run(abi.ALL_TO_ALL, send, out, send.numel() // self.size)
        return _changed(out)

    def send(self, tensor: torch.Tensor, to: int) -> None:
        """May wait for the receiver; ranks that both send and receive use `send_recv`."""
        send = _input(tensor)
        self._run(abi.SEND_RECEIVE, send, send, send.numel(), to=self._peer(to))

    def recv(self, tensor: torch.Tensor, source: int) -> torch.Tensor:
        """Fills `tensor`, which has the sender's size and dtype."""
        return self._in_place(abi.SEND_RECEIVE, tensor, source=self._peer(source))

    def send_recv(self, tensor: torch.Tensor, to: int, source: int) -> torch.Tensor:
        """Sends `tensor`, and at once receives one like it."""
        send = _input(tensor)
        out = torch.empty_like(send)
        peers = {"to": self._peer(to), "source": self._peer(source)}
        self._run(abi.SEND_RECEIVE, send, out, send.numel(), **peers)
        return out

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank's `value`. It is pickled, so the ranks must trust each other."""
        return [pickle.loads(data) for data in self._all_gather_bytes(pickle.dumps(value))]

    def _all_gather_bytes(self, data: bytes) -> list[bytes]:
        own = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        lengths = self.all_gather(torch.tensor(len(own), device=_CPU)).tolist()
        rows = self.all_gather(torch.nn.functional.pad(own, (0, max(lengths) - len(own))))
        return [
            ctypes.string_at(row.data_ptr(), length)
            for row, length in zip(rows, lengths, strict=True)
        ]

    def barrier(self) -> None:
        """Returns once every rank has come here and finished the work on its current stream."""
        device = self._gpu or _CPU
        self._before_call()
        call = abi.Collective(abi.BARRIER, stream=_torch.current_stream(device))
        library.gpumemd_communicator_run(self._on(device), ctypes.byref(call))

    def synchronize(self) -> None:
        """Waits for the current stream, and raises if the group has broken."""
        device = self._gpu or _CPU
        library.gpumemd_communicator_synchronize(self._on(device), _torch.current_stream(device))

    def split(self, color: int | None, key: int = 0) -> "Communicator":
        """The ranks that give this `color`, ordered by `key`. None gives a group of one."""
        numbers = whole_number(-1 if color is None else color, "color"), whole_number(key, "key")
        host = NativeCommunicator(library.gpumemd_communicator_split, self._host, *numbers)
        part = Communicator(host, self._settings)
        if self._gpu is not None:
            part._on(self._gpu)
        return part

    def broadcast_parameters(self, model: Any, root: int = 0) -> None:
        """Gives every rank the root's parameters and buffers. Takes a module, or tensors."""
        averaging.broadcast_tensors(self, averaging.name_tensors(model, buffers=True), root)

    def allreduce_grad(self, model: Any, zero_fill: bool = False) -> None:
        """Replaces each gradient of a module, or of some tensors, by its mean over the ranks.

        A missing gradient counts as zeros. One that all ranks lack stays None, unless `zero_fill`.
        """
        named = averaging.name_tensors(model)
        library.gpumemd_communicator_status(self._host)
        if averaging.changes_nothing(self) and not zero_fill:
            return
        self._before_call()
        owner = model if isinstance(model, torch.nn.Module) else self
        averager = self._averagers.setdefault(owner, averaging.Averager())
        averager.plan(self, averaging.with_gradients(named))
        averager.finish(zero_fill)

    def set_config(self, name: str, value: Any = True) -> None:
        """Changes how gradients are averaged from the next round on. All ranks must do the same.

        allreduce_grad_dtype: The float type in which they travel; None for their own.
        batched_copy: Whether one launch copies all gradients, or each gets its own.
        bucket_cap_mb: The size at which a bucket is closed.
        gradient_as_bucket_view: Whether `.grad` becomes a view of its bucket, to save the copies.
        bucket_pool: A Pool or MemPool to hold the buckets, which is then registered; True for a
            new pool of the daemon's; None for plain memory.
        symmetric: Whether a Pool is registered as symmetric windows.
        """
        self._settings = self._settings.replace(name, value)

    def get_config(self, name: str | None = None) -> Any:
        """One setting, or a dict of all."""
        return dict(vars(self._settings)) if name is None else self._settings.get(name)

    def close(self) -> None:
        """Waits for the queued collectives, and leaves the group."""
        saving.forget(self._host)
        library.gpumemd_communicator_close(self._host)
        self._averagers.clear()

    def abort(self) -> None:
        """Leaves the group, from any thread. Its other ranks, and a waiting call, get an error."""
        saving.forget(self._host)
        library.gpumemd_communicator_abort(self._host)

    def _on(self, device: torch.device) -> NativeCommunicator:
        bound = self._host.on(device)
        if device.type == "cuda" and device != self._gpu:
            self._gpu = device
            # PyTorch's own watchdog looks after a torch group.
            if self.size > 1 and process_group.lender_of(self._host) is None:
                saving.watch(self._host, device)
        return bound

    def _before_call(self, pairwise: bool = False) -> None:
        if self.size > 1 and interleaving.is_watching():
            interleaving.before_collective(members_of(self), pairwise)

    def _peer(self, rank: int) -> int:
        if not 0 <= whole_number(rank, "the peer") < self.size:
            raise InvalidArgumentError(
                f"there is no rank {rank} in a group of {self.size}; ranks count from 0"
            )
        return int(rank)

    def _divisible(self, tensor: torch.Tensor) -> torch.Tensor:
        send = _input(tensor)
        if send.dim() == 0 or len(send) % self.size != 0:
            raise InvalidArgumentError(
                f"shape {tuple(send.shape)} cannot be divided among {self.size} ranks; make the "
                "first dimension a multiple of that"
            )
        return send

    def _in_place(self, kind: int, tensor: torch.Tensor, **details: int) -> torch.Tensor:
        data = _input(tensor)
        _shared.refuse_write(tensor, "a collective in place")
        self._run(kind, data, data, data.numel(), **details)
        if data.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(data)
        return _changed(tensor)

    def _run(
        self, kind: int, send: torch.Tensor, receive: torch.Tensor, count: int, **details: int
    ) -> None:
        self._before_call(pairwise=kind == abi.SEND_RECEIVE)
        native = self._on(resolve_device(send.device))
        dtype = send.dtype
        if dtype.is_complex:
            dtype, count = dtype.to_real(), 2 * count
        call = abi.Collective(
            *(kind, _native.dtype_code(dtype), send.data_ptr(), receive.data_ptr(), count),
            **{"to": -1, "source": -1, "stream": _torch.current_stream(send.device), **details},
        )
        library.gpumemd_communicator_run(native, ctypes.byref(call))


def create_communicator(
    group: Any = None,
    *,
    device: Any = None,
    rank: int | None = None,
    size: int | None = None,
    rendezvous: str | os.PathLike[str] | None = None,
    name: str | None = None,
    address: str | None = None,
    timeout: float | datetime.timedelta = 600.0,
    **config: Any,
) -> Communicator:
    """Joins a group, and returns once all its ranks have.

    With no arguments it uses torch's default process group if there is one, else what torchrun,
    MPI or Slurm has put in the environment, and else makes a group of one.

    Args:
        group: A torch process group to make every call through. It keeps its own timeout.
        device: A GPU to bind to now, not at the first call on a GPU tensor.
        rank: This process's, with `size`, in place of the launcher's.
        rendezvous: "tcp://HOST:PORT" where rank 0 listens, "daemon", or a shared directory.
        name: Tells apart groups that share a rendezvous.
        address: Where peers reach this process.
        timeout: The longest wait for a peer, in seconds.
        config: Settings of `Communicator.set_config`, such as `allreduce_grad_dtype`.
    """
    settings = Settings()
    for setting, value in config.items():
        settings = settings.replace(setting, value)
    target = None if device is None else resolve_device(device)
    joining = any(each is not None for each in (rank, size, rendezvous, name, address))
    if group is not None and joining:
        raise InvalidArgumentError("a process group has its own ranks; give it, or a rendezvous")
    if group is None and not joining:
        group = process_group.default_group()
    if group is None:
        communicator = Communicator(join(rank, size, rendezvous, name, address, timeout), settings)
    else:
        torch_groups.expect_gpu(target)
        communicator = Communicator(process_group.wrap(group), settings)
    saving.forget_broken()
    if target is not None:
        communicator._on(target)
    return communicator


def create_multi_node_optimizer(
    optimizer: _Optimizer, communicator: Communicator, *, overlap: bool = True
) -> _Optimizer:
    """Makes `optimizer` data-parallel, and returns it. Collective.

    Its parameters, and those added later, get rank 0's values. Each backward pass leaves their
    gradients averaged, except inside `with optimizer.no_sync():`. With `overlap`, a bucket is sent
    as soon as backward has filled it. A rank that runs no backward pass while others do calls
    `optimizer.synchronize()` in its place.
    """
    if not isinstance(communicator, Communicator):
        raise TypeError("expected a communicator; make one with gpumemd.create_communicator")
    averaging.attach_to_optimizer(optimizer, communicator, overlap)
    averaging.note_replicas(optimizer, communicator)
    return optimizer


def _op_code(op: str, tensor: torch.Tensor) -> int:
    if op not in abi.OPS:
        raise InvalidArgumentError(f"op is {op!r}; use one of {', '.join(abi.OPS)}")
    if op not in ("sum", "mean") and _input(tensor).is_complex():
        raise InvalidArgumentError(f"cannot take the {op} of complex numbers; use sum or mean")
    return abi.OPS.index(op)


def _input(tensor: torch.Tensor) -> torch.Tensor:
    """Its values in row-major order: the same memory, where they lie so already."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not a {type(tensor).__name__}")
    _torch.require_plain(tensor, "the tensor")
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _output(out: torch.Tensor | None, like: torch.Tensor, shape: Any) -> torch.Tensor:
    if out is None:
        return like.new_empty(shape)
    count = torch.Size(shape).numel()
    fits = (_input(out).numel(), out.dtype, out.device) == (count, like.dtype, like.device)
    if not fits or not out.is_contiguous():
        raise InvalidArgumentError(
            f"out must be contiguous, with {count} elements of {like.dtype} on {like.device}"
        )
    _shared.refuse_write(out, "a collective")
    return out


def _changed(tensor: torch.Tensor) -> torch.Tensor:
    """Tells autograd, and an optimizer's master weights, of a write that PyTorch did not make."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return tensor
