"""Notices a write to a tensor, even one through `.data`, which no version counter shows.

PyTorch can mark a storage as copy-on-write, and clears the mark when anything asks for a pointer to
write through. With no second owner that copies nothing, so watching costs the device no work. It
cannot mark memory that others may write, such as a pool's; such a tensor is compared with a copy.
"""

import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gpumemd import _torch

# For each marked storage, an object that stands for this marking of it.
_markings: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]


def _marking(tensor: torch.Tensor) -> object:
    is_marked = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined, unused-ignore]
    return _markings.get(tensor.untyped_storage()) if is_marked else None


def _mark(tensor: torch.Tensor) -> object:
    """Returns None if it cannot."""
    if (marking := _marking(tensor)) is None:
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            return None
        marking = _markings[tensor.untyped_storage()] = object()
    return marking


def can_watch_freely(tensor: torch.Tensor) -> bool:
    """Whether a Watch of this tensor needs no copy of it."""
    return _mark(tensor) is not None


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    # The version shows a write through a pointer that was taken earlier, as our optimizers make.
    version = 0 if tensor.is_inference() else tensor._version
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), version


class Watch:
    """Tells whether a 16-bit or 32-bit tensor still has the values that it had at the start.

    With `compare`, or where it must, it compares them, which waits for the GPU.
    """

    def __init__(self, tensor: torch.Tensor, compare: bool = False) -> None:
        self._storage, self._form = weakref.ref(tensor.untyped_storage()), _form(tensor)
        self._marking = None if compare else _mark(tensor)
        self._copy = tensor.detach().clone() if self._marking is None else None

    @property
    def compares(self) -> bool:
        return self._copy is not None

    def holds(self, tensor: torch.Tensor) -> bool:
        """During the capture of a CUDA graph it cannot compare, and leaves that out."""
        if self._storage() is not tensor.untyped_storage() or self._form != _form(tensor):
            return False
        if self._copy is None:
            return _marking(tensor) is self._marking
        bits = torch.int16 if tensor.element_size() == 2 else torch.int32
        return _torch.is_capturing(tensor.device) or torch.equal(
            tensor.detach().view(bits), self._copy.view(bits)
        )
