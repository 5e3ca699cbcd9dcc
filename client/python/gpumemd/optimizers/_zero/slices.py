"""A rank's state as slices: those of its shards, and those of state that is parked on the CPU."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from gpumemd import _native, _torch
from gpumemd._slices import SliceTensors, StateSlice
from gpumemd.errors import InvalidArgumentError
from gpumemd.optimizers._zero import abi
from gpumemd.optimizers._zero.checkpoint import ARRAYS

PARKED_KEYS = (*ARRAYS, "step")
_DTYPES = (*_torch.FLOATS, torch.int16, torch.int8, torch.uint8, torch.int64)


def native_rows(function: Any, *arguments: Any) -> list[abi.Slice]:
    """Calls a function that lists gpumemd_zero_slices: once for their number, and once for them."""
    count = ctypes.c_uint64()
    function(*arguments, None, 0, ctypes.byref(count))
    rows = (abi.Slice * count.value)()
    function(*arguments, rows, len(rows), ctypes.byref(count))
    return list(rows)


def from_rows(
    rows: Iterable[abi.Slice],
    parameters: Sequence[torch.Tensor],
    find: Callable[[str, int, int, torch.dtype], torch.Tensor],
) -> list[StateSlice]:
    """`find(key, address, size, dtype)` returns the 1-D tensor for an array."""
    dtypes = {_native.dtype_code(dtype): dtype for dtype in _DTYPES}
    found = []
    for row in rows:
        key = abi.SLICE_KEYS[row.array]
        tensor = find(key, row.data, row.size, dtypes[row.dtype])
        if key == "step" and tensor.dim():
            tensor = tensor.view(()).detach()
        scales = find(key, row.scales, row.scale_count, torch.float32) if row.scale_count else None
        found.append(
            StateSlice(parameters[row.parameter], key, row.start, row.count, tensor, scales)
        )
    return found


def to_rows(slices: Sequence[StateSlice], index: Mapping[torch.Tensor, int]) -> Any:
    """As an array of gpumemd_zero_slice."""
    rows = [
        (
            *(index[parameter], abi.SLICE_KEYS.index(key), _native.dtype_code(tensor.dtype)),
            *(start, count, tensor.numel(), 0 if scales is None else scales.numel()),
            *(tensor.data_ptr(), None if scales is None else scales.data_ptr()),
        )
        for parameter, key, start, count, tensor, scales in slices
    ]
    return _native.struct_array(abi.Slice, rows)


def planned_whole(parameter: torch.Tensor, key: str) -> StateSlice:
    """The slice, with a meta tensor, of an array that is in no shard."""
    count = parameter.numel()
    forms = {"step": ((), torch.int64), "mask": (((count + 7) // 8,), torch.uint8)}
    shape, dtype = forms.get(key, ((count,), torch.float32))
    return StateSlice(
        parameter, key, 0, count, torch.empty(shape, dtype=dtype, device="meta"), None
    )


def flattened(parameter: torch.Tensor, key: str, value: Any) -> torch.Tensor:
    """A parked value in the form of its slice. It is a copy only if it has another form."""
    if key == "step":
        return torch.as_tensor(value).to("cpu", torch.int64).reshape(())
    value = value.detach()
    usable = value.is_cpu and value.dtype == torch.float32
    if not (usable and _torch.same_layout(value, parameter)):
        value = host_array(parameter).copy_(value)
    flat: torch.Tensor = value.as_strided((parameter.numel(),), (1,))
    return flat


def unflattened(parked: StateSlice) -> torch.Tensor:
    """The reverse: a view of the slice's tensor, in the form of a state dict's."""
    if parked.key == "step":
        return parked.tensor
    return parked.tensor.as_strided(parked.parameter.shape, parked.parameter.stride())


def host_array(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=torch.float32, device="cpu")


def with_tensors(
    slices: Sequence[StateSlice],
    tensors: Sequence[SliceTensors],
    sharded: int,
    device: torch.device,
) -> list[StateSlice]:
    """`slices` with those tensors. The first `sharded` belong on `device`, the rest on the CPU."""
    if len(tensors) != len(slices):
        raise InvalidArgumentError(
            f"there are tensors for {len(tensors)} slices; give them for all {len(slices)}"
        )
    result = []
    for i, (old, (tensor, scales)) in enumerate(zip(slices, tensors, strict=True)):
        home = device if i < sharded else torch.device("cpu")
        for wanted, given in ((old.tensor, tensor), (old.scales, scales)):
            if _form(given) != _form(wanted, home):
                raise InvalidArgumentError(
                    f"slice {i}, an {old.key!r}, needs {_form(wanted, home)}, and was given "
                    f"{_form(given)}"
                )
        result.append(old._replace(tensor=tensor, scales=scales))
    return result


def _form(tensor: torch.Tensor | None, device: torch.device | None = None) -> str:
    if tensor is None:
        return "no tensor"
    gaps = "" if tensor.is_contiguous() else " with gaps"
    return f"{tensor.dtype} {list(tensor.shape)}{gaps} on {device or tensor.device}"
