"""Tensors on memory that native code owns."""

import ctypes

import torch


class _GpuMemory:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def view_bytes(address: int, size: int, device: torch.device, owner: object = None) -> torch.Tensor:
    """`size` bytes, more than none, as a tensor that keeps `owner` alive."""
    if device.type == "cuda":
        return torch.as_tensor(_GpuMemory(address, size, owner), device=device)
    memory = (ctypes.c_char * size).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return torch.frombuffer(memory, dtype=torch.uint8)
