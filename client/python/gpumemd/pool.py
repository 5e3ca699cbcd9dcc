"""Pools of the daemon's memory."""

import ctypes
import operator
from collections.abc import Sequence
from typing import Any

from gpumemd import _abi, _native
from gpumemd._native import Handle, library
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.tensor import TensorHandles, wrap


class Pool:
    """This process's lease on a pool. It lasts while the pool or any of its tensors is held."""

    def __init__(self, handle: Handle, name: str) -> None:
        self._open_handle: Handle | None = handle
        gpu = ctypes.c_int32()
        library.gpumemd_pool_gpu(handle, ctypes.byref(gpu))
        self.name = name
        self.device = "host" if gpu.value < 0 else f"cuda:{gpu.value}"

    def __repr__(self) -> str:
        return f"gpumemd.Pool({self.name!r}, {self.device!r})"

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _handle(self) -> Handle:
        if self._open_handle is None:
            raise Error(f"pool {self.name!r} is closed; open it again")
        return self._open_handle

    def tensor(self, name: str, shape: int | Sequence[int] | None = None, dtype: Any = None) -> Any:
        """Finds the tensor or creates it, filled with zeros; never copies.

        `dtype` is a dtype of PyTorch or NumPy, or its name, and float32 by default. Without a
        shape the tensor must exist. Returns a torch tensor where PyTorch is installed, else a
        `gpumemd.Tensor`.
        """
        if shape is None:
            if dtype is not None:
                raise InvalidArgumentError("a dtype needs a shape; give both, or neither")
            return wrap(self._find([name]))
        sizes = list(shape) if isinstance(shape, Sequence) else [operator.index(shape)]
        specs = _native.SpecArray(
            [_native.Spec(name, "float32" if dtype is None else dtype, sizes)]
        )
        handles = TensorHandles(1)
        library.gpumemd_pool_get_or_create_tensors(self._handle, specs, 1, handles)
        return wrap(handles)

    def names(self) -> list[str]:
        """The names of the pool's tensors, in order of creation."""
        count = ctypes.c_uint64()
        library.gpumemd_pool_list_tensors(self._handle, 0, None, ctypes.byref(count))
        handles = TensorHandles(count.value)
        library.gpumemd_pool_list_tensors(self._handle, handles.count, handles, ctypes.byref(count))
        return [
            handles.describe(i).spec.name.decode() for i in range(min(handles.count, count.value))
        ]

    def delete(self) -> None:
        """Deletes the pool and closes it. Tensors in hand stay valid until they are dropped."""
        library.gpumemd_pool_delete(self._handle)
        self.close()

    def close(self) -> None:
        """Lets go of the pool. The lease ends once its tensors are dropped too."""
        self._open_handle = None

    def _find(self, names: Sequence[str]) -> TensorHandles:
        encoded = [_native.encode(name, "a tensor's name") for name in names]
        handles = TensorHandles(len(names))
        library.gpumemd_pool_find_tensors(
            self._handle, (ctypes.c_char_p * len(names))(*encoded), len(names), handles
        )
        return handles


def open_pool(
    name: str,
    device: object,
    durable: bool = False,
    read_only: bool = False,
    *,
    adopt: bool = False,
    wait: float = 0.0,
) -> Pool:
    """Opens a pool on "cuda", "cuda:N", a GPU's UUID or "host" ("cpu"); a writer creates it.

    A durable pool stays until it is deleted; any other goes with its last lease. With `adopt`,
    this process allocates new GPU memory itself, which NCCL needs in order to register it.
    A writer waits up to `wait` seconds for a live writer to end.
    """
    flags = (
        _abi.POOL_DURABLE * bool(durable)
        | _abi.POOL_READ_ONLY * bool(read_only)
        | _abi.POOL_ADOPT * bool(adopt)
    )
    target = _native.encode(name, "a pool's name"), _native.device_name(device)

    def call(on_wait: Any) -> Handle:
        options = ctypes.byref(_abi.PoolOptions(flags, wait, on_wait))
        return Handle("pool", library.gpumemd_pool_open, _native.connect(), *target, options)

    return Pool(_native.waiting(call), name)
