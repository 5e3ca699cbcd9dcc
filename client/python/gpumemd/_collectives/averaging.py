"""Keeps the ranks' gradients and parameters equal, while the set of parameters changes."""

import contextlib
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from gpumemd import _torch
from gpumemd._collectives.buckets import Buckets, gradient_dtype
from gpumemd.errors import Error, InvalidArgumentError

Named = list[tuple[str, torch.Tensor]]

_BROADCAST_BYTES = 64 << 20


def name_tensors(source: Any, buffers: bool = False) -> Named:
    """The tensors of a module, mapping or iterable, each once."""
    named: Iterable[Any]
    if isinstance(source, torch.nn.Module):
        named = itertools.chain(
            source.named_parameters(), source.named_buffers() if buffers else ()
        )
    elif isinstance(source, Mapping):
        named = source.items()
    else:
        items = [source] if isinstance(source, torch.Tensor) else source
        named = (
            item if isinstance(item, tuple) else (f"parameter {number}", item)
            for number, item in enumerate(items)
        )
    unique: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; give a module or tensors")
        unique.setdefault(id(tensor), (name, tensor))
    return list(unique.values())


def broadcast_tensors(comm: Any, named: Named, root: int) -> None:
    """Small tensors travel together."""
    for name, tensor in named:
        _torch.require_plain(tensor, name)
    _agree(comm, [f"{name} {list(t.shape)} of {t.dtype} on {t.device.type}" for name, t in named])
    batches: dict[tuple[torch.device, torch.dtype], list[list[torch.Tensor]]] = {}
    room: dict[tuple[torch.device, torch.dtype], int] = {}
    for _, tensor in named:
        kind = tensor.device, tensor.dtype
        if tensor.nbytes >= room.get(kind, 0):
            batches.setdefault(kind, []).append([])
            room[kind] = _BROADCAST_BYTES
        batches[kind][-1].append(tensor)
        room[kind] -= tensor.nbytes
    with torch.no_grad():
        for batch in itertools.chain.from_iterable(batches.values()):
            if len(batch) == 1 or comm.size == 1:
                comm.broadcast(batch[0], root)
                continue
            flat = comm.broadcast(torch.cat([tensor.reshape(-1) for tensor in batch]), root)
            if comm.rank != root:
                parts = flat.split([tensor.numel() for tensor in batch])  # type: ignore[no-untyped-call, unused-ignore]
                for tensor, part in zip(batch, parts, strict=True):
                    tensor.copy_(part.view(tensor.shape))


def _agree(comm: Any, lines: list[str]) -> None:
    digests = comm.all_gather_object(hashlib.sha256(repr(lines).encode()).digest())
    odd = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), 0)
    if odd == 0:
        return
    lists = comm.all_gather_object(lines if comm.rank in (0, odd) else None)
    pairs = itertools.zip_longest(lists[0], lists[odd], fillvalue="no more tensors")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    raise Error(f"rank 0 has {first} where rank {odd} has {other}; give all ranks the same model")


class Averager:
    """Plans anew, which is collective, whenever the parameters or the settings have changed."""

    def __init__(self) -> None:
        self._key: object = None
        self.parts: list[Buckets] = []
        self.places: dict[int, tuple[Buckets, int]] = {}

    def plan(self, comm: Any, named: Named, frozen_too: bool = False) -> None:
        settings = comm._settings
        named = [
            (name, tensor)
            for name, tensor in named
            if tensor.requires_grad or (frozen_too and tensor.grad is not None)
        ]
        if any(type(tensor) is not torch.nn.Parameter for _, tensor in named):
            for name, tensor in named:
                _torch.require_plain(tensor, name)
        key = (
            settings,
            [(id(t), t.shape, t.stride(), gradient_dtype(t), t.device) for _, t in named],
        )
        if key == self._key:
            return
        # The old buckets go first, so that both need not fit.
        self._key, self.parts, self.places = None, [], {}
        for device in dict.fromkeys(tensor.device for _, tensor in named):
            members = [(name, tensor) for name, tensor in named if tensor.device == device]
            part = Buckets(comm, members, settings)
            self.parts.append(part)
            self.places.update({id(t): (part, index) for index, (_, t) in enumerate(members)})
        self._key = key

    def finish(self, zero_fill: bool = False) -> None:
        for part in self.parts:
            part.finish(zero_fill)


def changes_nothing(comm: Any) -> bool:
    """Whether averaging would leave the gradients as and where they are."""
    settings = comm._settings
    return comm.size == 1 and not (
        settings.allreduce_grad_dtype or settings.gradient_as_bucket_view
    )


class BackwardSync:
    """Averages gradients during each backward pass, so that they are means when it returns."""

    def __init__(self, comm: Any, list_parameters: Callable[[], Named], overlap: bool) -> None:
        self._comm = comm
        self._list_parameters = list_parameters
        self._overlap = overlap
        self.averager = Averager()
        self._hooks: dict[int, tuple[torch.Tensor, Any]] = {}
        self._known: dict[int, torch.Tensor] = {}
        self._enabled = True
        self._averaged = False
        # Autograd's hold on the round's last step. It is dead if that backward pass failed.
        self._pending: Callable[[], object] | None = None
        weakref.finalize(self, _remove_hooks, self._hooks).atexit = False

    def adopt_parameters(self) -> Named:
        """Hooks the present parameters. Returns those that are new since the last call."""
        named = self._list_parameters()
        fresh = [(name, tensor) for name, tensor in named if id(tensor) not in self._known]
        self._known = {id(tensor): tensor for _, tensor in named}
        self._hook(named)
        return fresh

    def _hook(self, named: Named) -> None:
        trained = {id(tensor): tensor for _, tensor in named if tensor.requires_grad}
        for key in self._hooks.keys() - trained.keys():
            self._hooks.pop(key)[1].remove()
        # The collector cannot see a cycle through a hook, so it must not hold this object.
        on_gradient = weakref.WeakMethod(self._on_gradient)

        def hook(parameter: torch.Tensor) -> None:
            if method := on_gradient():
                method(parameter)

        for key in trained.keys() - self._hooks.keys():
            self._hooks[key] = trained[key], trained[key].register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call, unused-ignore]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only accumulate; the next one outside averages the sum."""
        enabled, self._enabled = self._enabled, False
        try:
            yield
        finally:
            self._enabled = enabled

    def ensure_averaged(self) -> None:
        """For a rank whose last backward pass did not average, or that ran none."""
        if not self._averaged and not changes_nothing(self._comm):
            self._start_round()
            self._finish_round()

    def expect_new_gradients(self) -> None:
        self._averaged = False

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self._averaged = False
        if not self._enabled or changes_nothing(self._comm):
            return
        if self._pending is None or self._pending() is None:
            self._start_round()
            finish = self._finish_round
            self._pending = weakref.ref(finish)
            torch.autograd.Variable._execution_engine.queue_callback(finish)
        if self._overlap and (place := self.averager.places.get(id(parameter))):
            place[0].ready(place[1])

    def _start_round(self) -> None:
        if self._pending is not None:
            self._pending = None
            for part in self.averager.parts:
                part.cancel()
        self.averager.plan(self._comm, self._list_parameters())

    def _finish_round(self) -> None:
        self.averager.finish()
        self._pending, self._averaged = None, True


def _remove_hooks(hooks: dict[int, tuple[torch.Tensor, Any]]) -> None:
    for _, handle in hooks.values():
        handle.remove()


def attach_to_optimizer(optimizer: Any, comm: Any, overlap: bool) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch optimizer, not a {type(optimizer).__name__}")
    if hasattr(optimizer, "no_sync"):
        raise InvalidArgumentError("the optimizer reduces its gradients already; use it as it is")
    owner: Any = weakref.ref(optimizer)

    def list_parameters() -> Named:
        return name_tensors(p for group in owner().param_groups for p in group["params"])

    sync = BackwardSync(comm, list_parameters, overlap)

    def share_new_parameters() -> None:
        if fresh := sync.adopt_parameters():
            broadcast_tensors(comm, fresh, 0)

    def add_param_group(group: dict[str, Any]) -> None:
        type(owner()).add_param_group(owner(), group)
        share_new_parameters()

    def averaging(closure: Callable[[], Any]) -> Callable[[], Any]:
        """A line search must see the same loss on every rank."""

        def run() -> Any:
            sync.expect_new_gradients()
            loss = closure()
            sync.ensure_averaged()
            if loss is None:
                return None
            return comm.all_reduce(torch.as_tensor(loss).detach().clone(), "mean")

        return run

    def before_step(_optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        share_new_parameters()
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": averaging(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], averaging(args[1]), *args[2:]), kwargs
        sync.ensure_averaged()
        return None

    share_new_parameters()
    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(lambda *_: sync.expect_new_gradients())
    vars(optimizer).update(add_param_group=add_param_group, no_sync=sync.no_sync)
