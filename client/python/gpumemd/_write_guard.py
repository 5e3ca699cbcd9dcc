"""Makes PyTorch's dispatcher report each write to certain tensors before it happens.

A guarded tensor is a plain one with one more dispatch key, which its views and `.data` inherit and
its copies do not. Operators that write to an argument have a kernel for that key. All others fall
through it in C++, and no operator on other tensors sees it. Every result keeps its bits.

What PyTorch itself offers does not serve. Autograd cannot save an inference tensor. Copy-on-write
needs memory that PyTorch allocated. A storage that refuses mutable pointers refuses data_ptr(),
which kernels need for reading. And __torch_function__ runs Python for every operator, and turns
off the fast paths of attention, which changes results.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

_C: Any = torch._C
# PyTorch has no kernels for this key, and runs it before autograd.
_KEY_NAME = "TESTING_ONLY_GenericWrapper"
_KEY = _C._dispatch_key_parse(_KEY_NAME)
_KEYS = _C.DispatchKeySet(_KEY)
_NUMBERS = frozenset((bool, int, float, complex))
# Their schemas declare a write, but they change no value.
_HARMLESS = frozenset(
    f"aten::{name}"
    for name in (
        *("as_strided_", "detach_", "record_stream", "rename_", "requires_grad_", "resize_"),
        *("resize_as_", "retain_grad", "set_", "set_data", "squeeze_", "swapaxes_", "swapdims_"),
        *("t_", "transpose_", "unsqueeze_"),
    )
) | {"prims::as_strided", "prims::resize"}
# These write to none of their arguments. But they call an operator that does with a number wrapped
# in a GPU's tensor, which PyTorch cannot pass to Python. Our kernel keeps that call from us.
_WRAPPING = frozenset(("aten::pow.Scalar", "aten::isin.Scalar_Tensor"))

# It takes the operator's name, the operator, its arguments and keywords, and the guarded tensors
# that it would write. It raises, or returns the operator's result.
OnWrite = Callable[[str, Any, tuple[Any, ...], dict[str, Any], list[torch.Tensor]], Any]

_libraries: dict[str, Any] = {}  # A library's kernels go when it does.


class _Donor(torch.Tensor):
    """Only a wrapper subclass can be made with another key, which `.data` then hands on."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override, unused-ignore]
        return NotImplemented


def guard(tensor: torch.Tensor) -> None:
    """Lasts until the tensor is given other `.data`. Call `install` first."""
    with _C._DisableTorchDispatch():
        keyed = tensor.data  # It has a version counter of its own, which set_ raises.
        keyed.data = torch.Tensor._make_wrapper_subclass(  # type: ignore[attr-defined, unused-ignore]
            _Donor, (0,), dtype=tensor.dtype, device=tensor.device, _extra_dispatch_keys=_KEYS
        )
        keyed.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        tensor.data = keyed


def is_guarded(tensor: torch.Tensor) -> bool:
    return _C._dispatch_keys(tensor).has(_KEY)  # type: ignore[no-any-return]


def install(on_write: OnWrite) -> None:
    """Covers the operators that exist now, custom ones too. Call it once."""
    _library("_").fallback(_KEY, torch.library.fallthrough_kernel)
    for qualified in _C._dispatch_get_all_op_names():
        name, _, overload = qualified.partition(".")
        if _may_write(name, overload) or qualified in _WRAPPING:
            kernel = functools.partial(_kernel, on_write, name, overload)
            _library(name.partition(":")[0]).impl(qualified, _KEY, kernel, False)


def _library(namespace: str) -> Any:
    """A torch.library.Library would end at exit, before handlers that may still use a tensor."""
    if namespace not in _libraries:
        _libraries[namespace] = _C._dispatch_library("IMPL", namespace, "", __file__, 0)
    return _libraries[namespace]


def _is_collective_in_place(name: str) -> bool:
    """These write to their first argument, although their schemas do not say so."""
    return name.startswith("c10d::") and name.endswith("_")


def _may_write(name: str, overload: str) -> bool:
    if name in _HARMLESS:
        return False
    try:
        schema = _C._dispatch_find_schema_or_throw(name, overload).schema()
    except RuntimeError:  # It has kernels, and no schema yet.
        return False
    return schema.is_mutable or _is_collective_in_place(name)


class _Operator(NamedTuple):
    overload: Any
    outputs: list[tuple[int, str]]  # The position and name of each argument that it writes.
    tensors: list[int]  # The positions of the arguments that are single tensors.


@functools.cache
def _find(name: str, overload: str) -> _Operator:
    namespace, _, short = name.partition("::")
    found = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    arguments = list(enumerate(found._schema.arguments))
    outputs = [
        (i, each.name)
        for i, each in arguments
        if (each.alias_info and each.alias_info.is_write)
        or (i == 0 and _is_collective_in_place(name))
    ]
    tensors = [i for i, each in arguments if str(each.type) == "Tensor" and not each.kwarg_only]
    return _Operator(found, outputs, tensors)


def _guarded_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, list):
        for each in value:
            yield from _guarded_in(each)
    elif isinstance(value, torch.Tensor) and is_guarded(value):
        yield value


def _kernel(on_write: OnWrite, name: str, overload: str, /, *args: Any, **kwargs: Any) -> Any:
    operator, outputs, tensors = _find(name, overload)
    written: list[torch.Tensor] = []
    for position, keyword in outputs:
        written += _guarded_in(args[position] if position < len(args) else kwargs.get(keyword))
    for position in tensors:
        # A number that PyTorch has wrapped in a tensor comes as a number, for another overload.
        if type(args[position]) in _NUMBERS:
            operator = operator.overloadpacket
            break
    # The call has been through any __torch_function__ already.
    with _C._ExcludeDispatchKeyGuard(_KEYS), _C.DisableTorchFunction():
        return (
            on_write(name, operator, args, kwargs, written)
            if written
            else operator(*args, **kwargs)
        )
