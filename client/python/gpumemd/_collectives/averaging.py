"""Keeps the ranks' gradients and parameters equal, while the set of parameters changes."""

import contextlib
import functools
import gc
import hashlib
import itertools
import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from gpumemd import _shared, _tensor_hooks, _torch
from gpumemd._collectives import batch_norms, interleaving
from gpumemd._collectives.buckets import Buckets, gradient_dtype
from gpumemd._collectives.group import members_of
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
        if _shared.source_of(tensor):
            _shared.receive(tensor, lambda received: comm.broadcast(received, root))
            continue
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
    digests = comm._all_gather_bytes(hashlib.sha256(json.dumps(lines).encode()).digest())
    odd = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), 0)
    if odd == 0:
        return
    own = json.dumps(lines if comm.rank in (0, odd) else []).encode()
    lists = [json.loads(text) for text in comm._all_gather_bytes(own)]
    pairs = itertools.zip_longest(lists[0], lists[odd], fillvalue="no more tensors")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    raise Error(f"rank 0 has {first} where rank {odd} has {other}; give all ranks the same model")


class Averager:
    """Plans anew, which is collective, whenever the parameters or the settings have changed."""

    def __init__(self) -> None:
        self._key: object = None
        self.parts: list[Buckets] = []
        self.places: dict[int, tuple[Buckets, int]] = {}

    def plan(self, comm: Any, named: Named) -> None:
        settings = comm._settings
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


def with_gradients(named: Named) -> Named:
    """Those that may have a gradient on some rank. Master weights get theirs by assignment."""
    assigned = not any(tensor.requires_grad for _, tensor in named)
    return [
        (name, tensor)
        for name, tensor in named
        if _differentiable(tensor)
        and (
            assigned
            or tensor.requires_grad
            or tensor.grad is not None
            or not isinstance(tensor, torch.nn.Parameter)
        )
    ]


def _differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def changes_nothing(comm: Any) -> bool:
    """Whether averaging would leave the gradients as and where they are."""
    settings = comm._settings
    return comm.size == 1 and not (
        settings.allreduce_grad_dtype or settings.gradient_as_bucket_view
    )


class Rounds:
    """A communicator's averaging during backward.

    Each round takes in all its BackwardSyncs in one order, so that ranks may differ in which of
    them got gradients. Only the largest overlaps with backward, and the rest follow it. The first
    round overlaps with nothing, since backward may turn out to make collectives of its own.
    """

    def __init__(self) -> None:
        self._members: list[weakref.ref[BackwardSync]] = []
        self._taking_part: list[Averager] = []
        self._overlapping: Averager | None = None
        self._started: list[BackwardSync] | None = None  # In this backward pass.
        self._watch: interleaving.Watch | None = None
        self._is_first = True
        # Autograd's hold on the round's last step. It is dead if that backward pass failed.
        self._pending: Callable[[], object] | None = None

    def enrol(self, member: "BackwardSync", comm: Any) -> None:
        if self._watch is None and comm.size > 1:
            self._watch = interleaving.Watch(comm._host, members_of(comm), self._complete_early)
        if self._living():
            gc.collect()  # Or one that only a cycle holds might leave each rank at another time.
        self._members = [weakref.ref(each) for each in (*self._living(), member)]

    def _living(self) -> list["BackwardSync"]:
        return [member for reference in self._members if (member := reference())]

    def on_gradient(self, member: "BackwardSync", parameter: torch.Tensor) -> None:
        if self._enter_backward(member) and self._may_start_early(parameter.device):
            self._started = self._start(member)
        if self._overlapping is member.averager and (
            place := member.averager.places.get(id(parameter))
        ):
            place[0].ready(place[1])

    def _enter_backward(self, member: "BackwardSync") -> bool:
        """Has this backward pass end with a round. Returns False if it does so already."""
        if self._pending is not None and self._pending() is not None:
            return False
        self._started = self._overlapping = None
        self._after_backward(functools.partial(self._complete, member))
        return True

    def _may_start_early(self, device: torch.device) -> bool:
        if self._watch is not None and (self._is_first or self._watch.buckets_wait):
            return False
        living = self._living()
        return any(each.overlap for each in living) and not any(
            each.is_beside_batch_norms(device) for each in living
        )

    def _complete_early(self) -> None:
        """A second round at the end of backward averages what has been added meanwhile."""
        enabled = [each for each in self._living() if each.enabled]
        if enabled and not self._is_first and any(each.overlap for each in self._living()):
            self._enter_backward(enabled[0])
            pending = self._pending
            with interleaving.fenced():
                self._complete(enabled[0])
            self._pending = pending

    def _complete(self, member: "BackwardSync") -> None:
        self._finish(self._start(member) if self._started is None else self._started)

    def run_now(self, member: "BackwardSync") -> None:
        self._finish(self._start(member))

    def _start(self, asking: "BackwardSync") -> list["BackwardSync"]:
        for averager in self._taking_part:  # Of a round that was never finished.
            for part in averager.parts:
                part.cancel()
        self._taking_part = []
        with interleaving.own_calls():
            sizes = {each: each.plan() for each in self._living() if each.enabled or each is asking}
        members = sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True)
        self._taking_part = [member.averager for member in members]
        self._overlapping = members[0].averager if members and members[0].overlap else None
        return members

    def _after_backward(self, finish: Callable[[], None]) -> None:
        def at_the_end() -> None:
            # Inside a node, what has ended is only the nested pass of a reentrant checkpoint.
            node = torch._C._current_autograd_node()
            later = next((each for each, _ in node.next_functions if each), None) if node else None
            if later is None:
                finish()
                return

            def in_the_outer_pass(_gradients: object) -> None:
                handle.remove()
                self._after_backward(finish)

            self._pending = weakref.ref(in_the_outer_pass)
            handle = later.register_prehook(in_the_outer_pass)

        self._pending = weakref.ref(at_the_end)
        torch.autograd.Variable._execution_engine.queue_callback(at_the_end)

    def _finish(self, members: list["BackwardSync"]) -> None:
        for member in members:
            member.finish()
        self._taking_part, self._is_first = [], False
        self._overlapping = self._started = self._pending = None


class BackwardSync:
    """Averages gradients during each backward pass, so that they are means when it returns."""

    def __init__(self, comm: Any, list_parameters: Callable[[], Named], overlap: bool) -> None:
        self._comm = comm
        self._list_parameters = list_parameters
        self.overlap = overlap
        self.enabled = True
        self.averager = Averager()
        self._hooks: dict[int, tuple[torch.Tensor, Any]] = {}
        self._known: dict[int, torch.Tensor] = {}
        self._averaged = False
        self._left_gradients = False
        self._only_accumulated = False  # Whether the last backward pass ran inside no_sync.
        self._has_batch_norms: bool | None = None
        self.ran_backward = False
        comm._rounds.enrol(self, comm)
        weakref.finalize(self, _remove_hooks, self._hooks).atexit = False

    def adopt_parameters(self) -> Named:
        """Hooks the present parameters. Returns those that are new since the last call."""
        named = self._list_parameters()
        fresh = [(name, tensor) for name, tensor in named if id(tensor) not in self._known]
        self._known = {id(tensor): tensor for _, tensor in named}
        for key in self._hooks.keys() - self._known.keys():
            self._hooks.pop(key)[1].remove()
        for _, tensor in fresh:
            self._has_batch_norms = None
            if tensor.is_leaf and _differentiable(tensor) and not tensor.is_inference():
                self._hook(tensor)
        return fresh

    def _hook(self, tensor: Any) -> None:
        """A frozen one too, since it may be trained at any time."""
        # The collector cannot see a cycle through a hook, so it must not hold this object.
        on_gradient = weakref.WeakMethod(self._on_gradient)

        def hook(parameter: torch.Tensor) -> None:
            if method := on_gradient():
                method(parameter)

        with _tensor_hooks.hookable(tensor):
            self._hooks[id(tensor)] = tensor, tensor.register_post_accumulate_grad_hook(hook)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only accumulate; the next one outside averages the sum."""
        enabled, self.enabled = self.enabled, False
        try:
            yield
        finally:
            self.enabled = enabled

    def is_beside_batch_norms(self, device: torch.device) -> bool:
        """If so, a round starts only when backward has ended."""
        if self._has_batch_norms is None:
            self._has_batch_norms = self._comm.size > 1 and batch_norms.are_among(
                self._known.values()
            )
        return self._has_batch_norms or batch_norms.use(self._comm._on(device))

    def is_behind(self) -> bool:
        """Whether the gradients are not those that the last round left."""
        if changes_nothing(self._comm):
            return False
        return not self._averaged or (self._left_gradients and not any(self._gradients()))

    def has_nonzero_gradient(self) -> bool:
        return any(p.grad is not None and bool(p.grad.any()) for p in self._known.values())

    def require_last_pass_averaged(self) -> None:
        """For a step. Nothing shows whether the script has acted on this rank's own gradients."""
        if self._only_accumulated and self._comm.size > 1 and any(self._gradients()):
            raise Error(
                "the last backward pass ran inside no_sync, so any clipping or overflow check has "
                "seen only this rank's gradients; run that pass outside no_sync, or call "
                "optimizer.synchronize() right after it"
            )

    def ensure_averaged(self) -> None:
        """For a rank whose last backward pass did not average, or that ran none."""
        if self.is_behind() and any(p.requires_grad for _, p in self._list_parameters()):
            self._comm._rounds.run_now(self)

    def expect_new_gradients(self) -> None:
        self._averaged = self.ran_backward = self._only_accumulated = False

    def plan(self) -> int:
        """Returns how many elements there are to average. With none, the old plan is kept."""
        trained = [(name, p) for name, p in self._list_parameters() if p.requires_grad]
        if not trained:
            return 0
        self.averager.plan(self._comm, trained)
        return max(sum(parameter.numel() for _, parameter in trained), 1)

    def finish(self) -> None:
        self.averager.finish()
        self._averaged, self._left_gradients = True, any(self._gradients())
        self._only_accumulated = False

    def _gradients(self) -> Iterator[bool]:
        return (parameter.grad is not None for parameter in self._known.values())

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self._averaged, self.ran_backward = False, True
        self._only_accumulated = not self.enabled
        if self.enabled and not changes_nothing(self._comm):
            self._comm._rounds.on_gradient(self, parameter)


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
            sync.require_last_pass_averaged()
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
        sync.require_last_pass_averaged()
        idle = sync.is_behind() and not sync.ran_backward and not sync.has_nonzero_gradient()
        sync.ensure_averaged()
        if idle and sync.has_nonzero_gradient():
            raise Error(
                "this rank ran no backward pass while others did, so clipping and unscaling have "
                "missed its gradients; call optimizer.synchronize() where backward would be"
            )
        return None

    def zero_grad(*args: Any, **kwargs: Any) -> None:
        sync.expect_new_gradients()
        type(owner()).zero_grad(owner(), *args, **kwargs)

    share_new_parameters()
    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(lambda *_: sync.expect_new_gradients())
    vars(optimizer).update(
        add_param_group=add_param_group,
        zero_grad=zero_grad,
        no_sync=sync.no_sync,
        synchronize=sync.ensure_averaged,
    )


def note_replicas(optimizer: Any, communicator: Any) -> None:
    """Tells an optimizer that can share out its work, such as Muon, which ranks are its copies."""
    if hasattr(optimizer, "_share_among"):
        optimizer._share_among(communicator)
