"""Weights that processes share: knows them, refuses to write them, and copies them.

Their memory is mapped read-only, so a write would kill the process.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpumemd import _write_guard
from gpumemd.errors import Error, InvalidArgumentError

_Target = TypeVar("_Target", bound=torch.nn.Module | torch.Tensor)

_MARK = "_gpumemd_shared"
_OF_ANOTHER_RANK = "load one model on all ranks, or "

_guard_lock = threading.Lock()


class Source(NamedTuple):
    pool: str
    owner: str  # Empty for this process's tenant.
    name: str
    address: int


def source_of(tensor: torch.Tensor) -> Source | None:
    """Where its memory lies, if that is shared."""
    if not in_use() or not torch._C._has_storage(tensor):
        return None
    storage = tensor.untyped_storage()
    source: Source | None = vars(storage).get(_MARK)
    # share_memory_() gives a storage other memory.
    return source if source is not None and source.address == storage.data_ptr() else None


def refuse_write(tensor: torch.Tensor, action: str, other_remedy: str = "") -> None:
    """Raises if the tensor is shared."""
    if (source := source_of(tensor)) is not None:
        raise Error(
            f"{action} would write to {source.name!r}, which other processes share through pool "
            f"{source.pool!r}; {other_remedy}call gpumemd.unshare(model) first for a private copy "
            "of the model, or gpumemd.unshare(module) for a part of it",
            "FAILED_PRECONDITION",
        )


def _holds(tensor: torch.Tensor, values: Any) -> bool:
    """Whether copying `values` into it would change no bit."""
    if not torch.is_tensor(values) or values.shape != tensor.shape or values.is_meta:
        return False
    pair = (each.detach().to(tensor.device, tensor.dtype) for each in (tensor, values))
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in pair))


def prepare() -> None:
    """Does the slow part of the first `mark`, on any thread."""
    with _guard_lock:
        _guard_process()


def mark(pool: str, owner: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Makes these tensors of a read-only pool shared ones."""
    prepare()
    for name, tensor in tensors.items():
        if tensor.numel():
            vars(tensor.untyped_storage())[_MARK] = Source(pool, owner, name, tensor.data_ptr())
            _write_guard.guard(tensor)


def unshare(target: _Target) -> _Target:
    """Gives a module's shared weights, or one tensor, private memory that may be written.

    They stay the same objects, so ties hold and an optimizer need not be built again. Returns
    `target`.
    """
    if isinstance(target, torch.nn.Module):
        tensors = [*target.parameters(), *target.buffers()]
    elif isinstance(target, torch.Tensor):
        tensors = [target]
    else:
        raise InvalidArgumentError(f"unshare takes a module or a tensor, not {type(target)}")
    for tensor in filter(source_of, tensors):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone()
    return target


def in_use() -> bool:
    """Whether this process is prepared for shared tensors; if not, it has none."""
    return _guard_process.cache_info().currsize > 0


@functools.cache
def _guard_process() -> None:
    _write_guard.install(_on_write)
    # Some optimizers write from kernels of their own, and none should stop halfway.
    register_optimizer_step_pre_hook(torch._disable_dynamo(_check_step))  # type: ignore[attr-defined, unused-ignore]
    for name, replacement in _METHODS.items():
        stock = getattr(torch.Tensor, name)
        setattr(torch.Tensor, name, _for_guarded(stock, replacement))


def _on_write(
    name: str,
    operator: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    written: list[torch.Tensor],
) -> Any:
    """A copy or a broadcast may bring the values that a weight has, as DDP's do."""
    if not (shared := list(filter(source_of, written))):
        return operator(*args, **kwargs)
    if name == "c10d::broadcast_":
        return _broadcast(operator, *args)
    if name != "aten::copy_":
        refuse_write(shared[0], name.removeprefix("aten::"))
    if not _holds(args[0], args[1]):  # DDP copies from the bucket that it has received.
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        refuse_write(args[0], "copying other values", _OF_ANOTHER_RANK if has_ranks else "")
    return args[0]


def _broadcast(operator: Any, tensors: list[torch.Tensor], *args: Any) -> tuple[Any, Any]:
    works = []

    def broadcast(received: torch.Tensor) -> None:
        # Only an asynchronous call is sure to return something to wait for.
        works.append(operator([received], *args[:3], True, *args[4:])[1])
        torch.distributed.Work.unbox(works[0]).wait()

    (tensor,) = tensors
    receive(tensor, broadcast)
    return tensors, works[0]


def _numpy(stock: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    array = stock(tensor, *args, **kwargs)
    if tensor.is_cpu and source_of(tensor):
        array.flags.writeable = False
    return array


def _write(stock: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    refuse_write(tensor, stock.__name__)
    return stock(tensor, *args, **kwargs)


def _construct(stock: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """These would take the guard's dispatch key for a kind of device."""
    return stock(tensor.new_empty(0), *args, **kwargs)


# These methods pass the dispatcher by.
_METHODS = {
    "numpy": _numpy,
    **dict.fromkeys(("apply_", "map_", "map2_"), _write),
    **dict.fromkeys(("new", "new_tensor"), _construct),
}


def _for_guarded(stock: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _write_guard.is_guarded(self):
            return replacement(stock, self, *args, **kwargs)
        return stock(self, *args, **kwargs)

    return method


# For each optimizer, how many parameters it had when last searched, and the shared ones.
_searched: weakref.WeakKeyDictionary[Any, tuple[int, list[torch.Tensor]]] = (
    weakref.WeakKeyDictionary()
)


def _check_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    groups = [group["params"] for group in optimizer.param_groups]
    count, shared = _searched.get(optimizer, (-1, []))
    if count != sum(map(len, groups)):
        shared = [each for group in groups for each in group if source_of(each)]
        _searched[optimizer] = sum(map(len, groups)), shared
    # A closure makes its gradients inside the step.
    has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
    for each in shared:
        if each.grad is not None or (has_closure and each.requires_grad):
            freeze = "freeze it with requires_grad_(False) before backward, or "
            refuse_write(each, f"a step of {type(optimizer).__name__}", freeze)


def receive(tensor: torch.Tensor, broadcast: Callable[[torch.Tensor], object]) -> None:
    """Where a broadcast would overwrite a shared weight, it compares."""
    received = tensor.detach().clone()
    broadcast(received)
    if not _holds(tensor, received):
        refuse_write(tensor, "taking another rank's values", _OF_ANOTHER_RANK)
