"""Reads the bytes that a pickled tensor has for its storage, and runs no code that they choose.

They are in torch.save's format from before PyTorch 1.6, which a newer torch.load reads only
without restriction: five pickles, the number of elements in 8 bytes, and the elements.
"""

import io
import pickle
from typing import Any

import torch

_COUNT_BYTES = 8


class _Unpickler(pickle.Unpickler):
    """Gives a dtype for a class of storages, and its description for a storage."""

    def find_class(self, module: str, name: str) -> torch.dtype:
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return torch.uint8
        if module not in ("torch", "torch.cuda") or not name.endswith("Storage"):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a tensor's storage")
        dtype: torch.dtype = torch.serialization.StorageType(name).dtype  # type: ignore[no-untyped-call, unused-ignore]
        return dtype

    def persistent_load(self, description: Any) -> Any:
        return description


def load(device: torch.device, stored: bytes) -> Any:
    """A storage that was on any GPU goes to `device`."""
    file = io.BytesIO(stored)
    magic, _version, _system, description, _keys = (_Unpickler(file).load() for _ in range(5))
    _, dtype, _key, location, count, view = description
    data = bytearray(memoryview(stored)[file.tell() + _COUNT_BYTES :])
    is_whole = len(data) == count * dtype.itemsize and view is None
    if magic != torch.serialization.MAGIC_NUMBER or not is_whole:
        raise pickle.UnpicklingError("a tensor's storage is damaged")
    values = torch.empty(
        len(data), dtype=torch.uint8, device="cpu" if location == "cpu" else device
    )
    if data:
        values.copy_(torch.frombuffer(data, dtype=torch.uint8))
    typed: Any = torch.storage.TypedStorage
    return typed(wrap_storage=values.untyped_storage(), dtype=dtype, _internal=True)
