"""The flat buffers of one rank's optimizer."""

import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from gpumemd._collectives import interleaving
from gpumemd.optimizers._zero import abi
from gpumemd.pool import open_pool
from gpumemd.registration import register_mem_pool

_SENT = ("weights", "exchange")


class Buffers:
    """Memory from PyTorch's allocator; with `pooled`, what collectives use is in a pool."""

    def __init__(self, device: torch.device, pooled: bool) -> None:
        self._device = device
        self.tensors: dict[str, torch.Tensor] = {}
        self.pool = None
        if pooled:
            self.pool = open_pool(f"zero-{uuid.uuid4().hex[:16]}", device, adopt=True)
        self.failure: BaseException | None = None

    def allocate(self, buffer: int, size: int, _context: object) -> int | None:
        """For the native code, through which nothing can be raised."""
        name = abi.BUFFERS[buffer]
        try:
            if self.pool is not None and name in _SENT:
                self.tensors[name] = self.pool.tensor(name, size, torch.uint8)
            else:
                self.tensors[name] = torch.empty(size, dtype=torch.uint8, device=self._device)
        except BaseException as error:
            self.failure = error
            return None
        return self.tensors[name].data_ptr()

    def register(self, groups: Sequence[Any]) -> None:
        if self.pool is not None:
            with interleaving.own_calls():
                for group in groups:
                    register_mem_pool(self.pool, group)

    def view(self, name: str, address: int, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """With a storage of its own, so that saving it does not save the whole buffer."""
        if like.numel() == 0:
            return torch.empty_like(like, dtype=dtype)
        return self.flat(name, address, like.numel(), dtype).as_strided(like.shape, like.stride())

    def flat(self, name: str, address: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """As `view`, for `count` elements in a row. It keeps the whole buffer alive."""
        start = address - self.tensors[name].data_ptr()
        return from_dlpack(self.tensors[name][start : start + count * dtype.itemsize].view(dtype))
