"""Weights that processes share: knows them, refuses to write them, and copies them.

Their memory is mapped read-only, so a write would kill the process, and PyTorch has no read-only
tensor. They get a subclass whose in-place methods raise. It has no __torch_function__, so an
operator that only reads them costs and computes what it would on a plain tensor.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpumemd.errors import Error, InvalidArgumentError

_Target = TypeVar("_Target", bound=torch.nn.Module | torch.Tensor)

_MARK = "_gpumemd_shared"
_DATA: Any = vars(torch._C.TensorBase)["data"]
# These end in an underscore, and change no value.
_HARMLESS = (
    *("as_strided_", "detach_", "rename_", "requires_grad_", "resize_", "resize_as_", "set_"),
    *("share_memory_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
)
_OPERATORS = (
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_VIEWS = (
    *("__getitem__", "detach", "view", "view_as", "reshape", "flatten"),
    *("t", "transpose", "permute", "narrow", "select", "squeeze", "unsqueeze", "unflatten"),
    *("chunk", "split", "unbind", "diagonal", "as_strided", "tensor_split", "split_with_sizes"),
    *("ravel", "reshape_as", "movedim", "moveaxis", "swapaxes", "swapdims", "expand", "unfold"),
)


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


def _guard_view(tensor: Any) -> Any:
    if type(tensor) is tuple:
        return tuple(_guard_view(each) for each in tensor)
    if not torch.compiler.is_compiling() and type(tensor) is torch.Tensor and source_of(tensor):
        tensor.__class__ = SharedTensor
    return tensor


def _holds(tensor: torch.Tensor, values: Any) -> bool:
    """Whether copying `values` into it would change no bit."""
    if not torch.is_tensor(values) or values.shape != tensor.shape or values.is_meta:
        return False
    pair = (torch.Tensor.detach(each).to(tensor.device, tensor.dtype) for each in (tensor, values))
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in pair))


def _writing(name: str) -> Callable[..., Any]:
    method = getattr(torch.Tensor, name)

    def write(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if name == "copy_" and args and source_of(self) and _holds(self, args[0]):
            return self  # As when a job loads a checkpoint of its own.
        refuse_write(self, name)
        return method(self, *args, **kwargs)

    return write


def _viewing(method: Callable[..., Any]) -> Callable[..., Any]:
    def view(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return _guard_view(method(self, *args, **kwargs))

    return view


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    _DATA.__set__(tensor, data)
    _drop_guard(tensor)


def _drop_guard(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) in _PLAIN and source_of(tensor) is None:
        tensor.__class__ = _PLAIN[type(tensor)]
    return tensor


def _guarded(kind: Any) -> Any:
    names = [name for name in dir(torch.Tensor) if name[0] != "_" and name[-1] == "_"]
    names += ["__setitem__", *(f"__i{each}__" for each in _OPERATORS)]
    for name in names:
        if name not in _HARMLESS and hasattr(torch.Tensor, name):
            setattr(kind, name, _writing(name))
    for name in _VIEWS:
        setattr(kind, name, _viewing(getattr(torch.Tensor, name)))
    kind.data = property(_viewing(_DATA.__get__), _set_data)
    for name in "T", "mT":
        setattr(kind, name, property(_viewing(getattr(torch.Tensor, name).__get__)))
    return kind


@_guarded
class SharedTensor(torch.Tensor):
    """A copy or a pickle of one is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment, unused-ignore]

    def _plain(self) -> torch.Tensor:
        plain = torch.Tensor.detach(self)
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(plain, self.requires_grad)
        return plain.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call, unused-ignore]


@_guarded
class SharedParameter(torch.nn.Parameter):
    def __deepcopy__(self, memo: Any) -> Any:
        return _drop_guard(super().__deepcopy__(memo))  # type: ignore[no-untyped-call, unused-ignore]


_PLAIN: dict[type, type] = {SharedTensor: torch.Tensor, SharedParameter: torch.nn.Parameter}


def mark(pool: str, owner: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Makes these tensors of a read-only pool shared ones."""
    _guard_process()
    for name, tensor in tensors.items():
        if tensor.numel():
            vars(tensor.untyped_storage())[_MARK] = Source(pool, owner, name, tensor.data_ptr())
            tensor.__class__ = SharedTensor


def parameter(tensor: torch.Tensor, requires_grad: bool) -> torch.nn.Parameter:
    kind = SharedParameter if isinstance(tensor, SharedTensor) else torch.nn.Parameter
    return kind(torch.Tensor.detach(tensor), requires_grad)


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
            tensor.data = torch.Tensor.detach(tensor).clone()
    return target


def in_use() -> bool:
    """Whether this process has had any shared tensor."""
    return _guard_process.cache_info().currsize > 0


@functools.cache
def _guard_process() -> None:
    """Guards what writes from C++, past a tensor's methods."""
    register_optimizer_step_pre_hook(torch._disable_dynamo(_check_step))  # type: ignore[attr-defined, unused-ignore]
    for name in dir(torch):
        if name.startswith("_foreach_") and name.endswith("_"):
            setattr(torch, name, _writing_each(name))
    _accept_as_data()
    if torch.distributed.is_available():
        _guard_ddp()


def _writing_each(name: str) -> Callable[..., Any]:
    stock = getattr(torch, name)

    @functools.wraps(stock)
    def write(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Every optimizer of the process comes here, so the usual case looks only at types.
        if not torch.compiler.is_compiling() and not _PLAIN.keys().isdisjoint(map(type, self)):
            for tensor in self:
                refuse_write(tensor, f"torch.{name}")
        return stock(self, *args, **kwargs)

    torch.jit._builtins._register_builtin(write, f"aten::{name}")  # type: ignore[no-untyped-call, unused-ignore]
    return write


def _accept_as_data() -> None:
    """Parameter(weight) refuses a subclass whose detach() gives another class."""
    stock: Any = torch.nn.Parameter.__new__

    @functools.wraps(stock)
    def new(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        return stock(cls, data.detach() if type(data) is SharedParameter else data, requires_grad)

    torch.nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment, unused-ignore]


def _guard_ddp() -> None:
    from torch.distributed import utils  # noqa: PLC0415

    utils._sync_params_and_buffers = functools.partial(_sync, utils._sync_params_and_buffers)
    wrapper: Any = torch.nn.parallel.DistributedDataParallel
    stock = wrapper._distributed_broadcast_coalesced

    @functools.wraps(stock)
    def broadcast_buffers(self: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        """Each forward pass calls it. A shared buffer is still as `_sync` compared it."""
        stock(self, [each for each in tensors if not source_of(each)], *args, **kwargs)

    wrapper._distributed_broadcast_coalesced = broadcast_buffers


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
    received = torch.Tensor.detach(tensor).clone()
    broadcast(received)
    if not _holds(tensor, received):
        refuse_write(tensor, "taking another rank's values", "load one model on all ranks, or ")


def _sync(stock: Callable[..., None], process_group: Any, states: Any, *rest: Any) -> None:
    stock(process_group, [each for each in states if not source_of(each)], *rest)
    for each in filter(source_of, states):
        receive(each, lambda received: stock(process_group, [received], *rest))
