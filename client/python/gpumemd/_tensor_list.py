"""Any list of tensors, as the native multi-tensor operations need it."""

import ctypes
import functools
import itertools
import threading
import weakref
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from gpumemd import _abi, _native, _replicas, _shards, _torch, _torch_reader
from gpumemd._native import Handle, library
from gpumemd.errors import InvalidArgumentError

_REMEMBERED = 16
# By the digest of a list that is usable as it is: its device, sizes and dtypes.
_known: dict[int, tuple[torch.device, bytes, "array[int]"]] = {}
# The plan last used for each device and list of sizes. None can be made inside a CUDA graph.
_latest: "weakref.WeakValueDictionary[tuple[torch.device, bytes], Handle]" = (
    weakref.WeakValueDictionary()
)
# A graph refers to these for as long as it lives.
_captured: set[Handle] = set()


@functools.lru_cache(_REMEMBERED)
def _plan(device: torch.device, sizes: bytes, stream: int | None, _thread: int) -> Handle:
    """A plan has scratch memory, so streams and threads each get their own."""
    name, count = _native.device_name(device), len(sizes) // 8
    return Handle("multi_tensor", library.gpumemd_multi_tensor_create, name, sizes, count, stream)


class TensorList:
    """Dense tensors on one device. Others get stand-ins, which `write_back` copies to them."""

    def __init__(
        self,
        tensors: list[torch.Tensor],
        like: "TensorList | None" = None,
        digested: "tuple[int, array[int]] | None" = None,
    ) -> None:
        """With `like`, each is laid out as its counterpart there."""
        self.tensors = self.dense = tensors
        self._written = [True] * len(tensors)
        self.digest, self._addresses = digested or _torch_reader.digest_layouts(tensors)
        if self.digest in _known and (like is None or like.digest == self.digest):
            self.device, self._sizes, self._dtypes = _known[self.digest]
        else:
            self._inspect(like)
        self._as_parameter_ = ctypes.byref(
            _abi.Operands(self._addresses.buffer_info()[0], self._dtypes.buffer_info()[0])
        )

    def _inspect(self, like: "TensorList | None") -> None:
        self.tensors = [_shards.local(tensor) for tensor in self.tensors]
        self.device = (like or self).tensors[0].device
        self.dense = []
        for index, tensor in enumerate(self.tensors):
            _torch.require_float(tensor, f"tensor {index}")
            model = tensor if like is None else like.dense[index]
            if (tensor.device, tensor.shape) != (self.device, model.shape):
                raise InvalidArgumentError(
                    f"tensor {index} has shape {list(tensor.shape)} on {tensor.device}; it needs "
                    f"{list(model.shape)} on {self.device}"
                )
            if _torch.is_dense(model) and _torch.same_layout(tensor, model) and not tensor.is_neg():
                self.dense.append(tensor)
                continue
            self.dense.append(torch.empty_like(model, dtype=tensor.dtype).copy_(tensor.detach()))
            self.digest = 0
        self._addresses = array("Q", [tensor.data_ptr() for tensor in self.dense])
        self._sizes = array("Q", [tensor.numel() for tensor in self.dense]).tobytes()
        self._dtypes = array("i", [_native.dtype_code(tensor.dtype) for tensor in self.dense])
        if self.digest:
            if len(_known) > 4 * _REMEMBERED:
                _known.clear()
            _known[self.digest] = self.device, self._sizes, self._dtypes

    def leave_out(self, absent: Sequence[bool]) -> None:
        """These tensors only hold a place, so that one plan serves whichever of them are there."""
        for index in itertools.compress(range(len(absent)), absent):
            self._addresses[index] = 0
        self._written = [not gone for gone in absent]

    def call(self, function: Any, *arguments: Any) -> None:
        """Calls function(plan, *arguments, stream). A tensor stands for its address."""
        stream = _torch.current_stream(self.device)
        key = self.device, self._sizes
        if _torch.is_capturing(self.device) and (plan := _latest.get(key)):
            _captured.add(plan)
        else:
            plan = _latest[key] = _plan(*key, stream, threading.get_ident())
        function(plan, *[a.data_ptr() if torch.is_tensor(a) else a for a in arguments], stream)

    def write_back(self) -> None:
        if self.dense is not self.tensors:
            for tensor, dense in itertools.compress(
                zip(self.tensors, self.dense, strict=True), self._written
            ):
                if dense is not tensor:
                    tensor.detach().copy_(dense)
        torch.autograd.graph.increment_version(
            list(itertools.compress(self.tensors, self._written))
        )


def by_device(tensors: list[torch.Tensor]) -> list[tuple[Sequence[int], TensorList]]:
    """A list for each device, with the places that its tensors had."""
    digested = _torch_reader.digest_layouts(tensors)
    if digested[0] in _known:
        return [(range(len(tensors)), TensorList(tensors, digested=digested))]
    places: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(tensors):
        places.setdefault(tensor.device, []).append(index)
    return [(each, TensorList([tensors[i] for i in each])) for each in places.values()]


def reduce(
    tensors: list[torch.Tensor],
    lists: Sequence[tuple[Sequence[int], TensorList]],
    measure: int,
    per_tensor: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The measure in float64 over all devices and ranks: of all tensors, and if asked of each."""
    home = lists[0][1].device
    mesh = None if all(part.digest for _, part in lists) else _shards.widest_mesh(tensors)
    split = per_tensor or mesh is not None or len(lists) > 1
    each = torch.empty(len(tensors) * split, dtype=torch.float64, device=home)
    for places, part in lists:
        total = torch.empty((), dtype=torch.float64, device=part.device)
        own = each if len(lists) == 1 else total.new_empty(len(places))
        part.call(library.gpumemd_multi_tensor_reduce, measure, part, total, own if split else None)
        if own is not each:
            each[list(places)] = own.to(home)
    if mesh is None and len(lists) == 1:
        return total, each
    squares = measure == _abi.MEASURE_SUM_OF_SQUARES
    if mesh is not None:
        if squares:
            _replicas.require_alike([t for t in tensors if not _shards.is_sharded(t)], mesh)
            replicas = [_shards.replicas(tensor, mesh) for tensor in tensors]
            each /= torch.tensor(replicas).to(home, non_blocking=True)
        _shards.all_reduce(each, mesh, largest=not squares)
    return each.sum() if squares else each.max(), each
