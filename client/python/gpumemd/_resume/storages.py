"""Plain tensors as views of storages: who shares one, and how a tensor gets another."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gpumemd import _tensor_hooks

Storage = torch.UntypedStorage

# A kernel's choice of algorithm, and so its rounding, may depend on an address up to this.
ALIGNMENT = 256


def identity(storage: Storage) -> int:
    return int(storage._cdata)


def users(storage: Storage) -> int:
    """How many tensors are views of it."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def mark_as_pooled(storage: Storage) -> None:
    vars(storage)["_gpumemd_pool_address"] = storage.data_ptr()


def is_in_pool(storage: Storage) -> bool:
    """share_memory_(), which a multiprocessing queue calls too, gives a storage other memory."""
    return bool(vars(storage).get("_gpumemd_pool_address") == storage.data_ptr())


def is_ordinary(storage: Storage) -> bool:
    """Whether only PyTorch's tensors can refer to it, and its kind of memory does not matter."""
    if is_in_pool(storage):
        return True
    if storage.device.type != "cpu":
        return storage.resizable()
    pinned = torch.cuda.is_initialized() and storage.is_pinned()  # type: ignore[no-untyped-call, unused-ignore]
    return storage.resizable() and not storage.is_shared() and not pinned


def offset_of(tensor: torch.Tensor) -> int:
    """In bytes."""
    return int(tensor.storage_offset()) * tensor.element_size()


@functools.lru_cache(1024)
def extent(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> int:
    """The bytes from its first element to the end of its last."""
    if 0 in shape:
        return 0
    return (
        1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    ) * dtype.itemsize


def span(tensors: Iterable[torch.Tensor]) -> tuple[int, int]:
    """The aligned start and the size of the part of their storage that these use."""
    ranges = [(offset_of(t), extent(t.shape, t.stride(), t.dtype)) for t in tensors]
    start = min(offset for offset, _ in ranges) // ALIGNMENT * ALIGNMENT
    return start, max(offset + size for offset, size in ranges) - start


def allocate(size: int, device: torch.device) -> Storage:
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def view(
    storage: Storage, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """A tensor with no base and no history. `offset` is in bytes."""
    blank: Any = torch.empty(0, dtype=dtype, device=storage.device)
    return blank.set_(storage, offset // dtype.itemsize, shape, strides)  # type: ignore[no-any-return]


def view_like(tensor: torch.Tensor, storage: Storage, shift: int) -> torch.Tensor:
    """The tensor's layout in `storage`, at its own offset plus `shift`."""
    return view(storage, offset_of(tensor) + shift, tensor.dtype, tensor.shape, tensor.stride())


def as_bytes(storage: Storage, start: int, size: int) -> torch.Tensor:
    return view(storage, start, torch.uint8, (size,), (1,))


def copied(storage: Storage, start: int, size: int, device: torch.device) -> Storage:
    """That part of it, in ordinary memory. A meta storage gives zeros."""
    result = torch.empty(size, dtype=torch.uint8, device=device)
    if storage.device.type == "meta":
        return result.zero_().untyped_storage()
    return result.copy_(as_bytes(storage, start, size)).untyped_storage()


def copy_values(to: torch.Tensor, source: torch.Tensor) -> None:
    """Copies the bits of each element, also where `to` repeats one along a dimension."""
    size = to.element_size()
    shape = [
        *(min(n, 1) if step == 0 else n for n, step in zip(to.shape, to.stride(), strict=True))
    ]

    def raw(tensor: torch.Tensor) -> torch.Tensor:
        strides = [step * size for step in tensor.stride()]
        storage = tensor.untyped_storage()
        return view(storage, offset_of(tensor), torch.uint8, [*shape, size], [*strides, 1])

    raw(to).copy_(raw(source))


def rebind(tensor: torch.Tensor, home: torch.Tensor) -> None:
    """Makes the tensor a view of `home`'s memory. It stays the same Python object."""
    if not tensor.is_meta:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = (
                view_like(home, home.untyped_storage(), 0) if tensor.is_inference() else home
            )
        return
    twin = torch.Tensor._make_subclass(type(tensor), home, tensor.requires_grad)
    twin.__dict__.update(tensor.__dict__)
    if getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
        twin.grad_dtype = tensor.grad_dtype
    torch.utils.swap_tensors(tensor, twin)  # type: ignore[no-untyped-call, unused-ignore]
    _tensor_hooks.reconnect(tensor)
