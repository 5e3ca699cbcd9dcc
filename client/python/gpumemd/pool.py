"""Pools of the daemon's memory."""

import ctypes
import math
import operator
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpumemd import _abi, _native
from gpumemd._native import Handle, library
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.tensor import TensorHandles, has_torch, wrap

CACHE_LABEL, SOURCE_LABEL = "gpumemd/cache", "gpumemd/source"  # See proto/pool_labels.h.


class Pool:
    """This process's lease on a pool. It lasts while the pool or any of its tensors is held."""

    def __init__(self, handle: Handle, name: str, owner: str = "") -> None:
        self._open_handle: Handle | None = handle
        gpu = self._number(library.gpumemd_pool_gpu)
        # By native communicator, what register_mem_pool made.
        self._registrations: weakref.WeakKeyDictionary[Any, Handle] = weakref.WeakKeyDictionary()
        self.name = name
        self._owner = owner
        self.device = "host" if gpu < 0 else f"cuda:{gpu}"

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

    @property
    def read_only(self) -> bool:
        return bool(self._number(library.gpumemd_pool_read_only))

    @property
    def asleep(self) -> bool:
        return bool(self._number(library.gpumemd_pool_asleep))

    def tensor(self, name: str, shape: int | Sequence[int] | None = None, dtype: Any = None) -> Any:
        """Finds the tensor or creates it, filled with zeros; never copies.

        `dtype` is a dtype of PyTorch or NumPy, or its name, and float32 by default. Without a
        shape the tensor must exist. Returns a torch tensor where PyTorch is installed, else a
        `gpumemd.Tensor`.
        """
        if shape is None:
            if dtype is not None:
                raise InvalidArgumentError("a dtype needs a shape; give both, or neither")
            return self._wrap([name], self._find([name]))[name]
        sizes = list(shape) if isinstance(shape, Sequence) else [operator.index(shape)]
        return self.tensors({name: (sizes, "float32" if dtype is None else dtype)})[name]

    def tensors(
        self, layouts: Mapping[str, tuple[Sequence[int], Any]] | None = None
    ) -> dict[str, Any]:
        """As `tensor`, for each name's shape and dtype; by default, all that the pool has.

        The missing ones are created together, in one segment, or not at all.
        """
        if layouts is None:
            names = self.names()
            return self._wrap(names, self._find(names))
        specs = [_native.Spec(name, dtype, shape) for name, (shape, dtype) in layouts.items()]
        return self._get_or_create(specs)

    def _get_or_create(self, specs: Sequence[_native.Spec]) -> dict[str, Any]:
        listed, handles = _native.SpecArray(specs), TensorHandles(len(specs))
        library.gpumemd_pool_get_or_create_tensors(self._handle, listed, len(specs), handles)
        return self._wrap([spec.name for spec in specs], handles)

    def _wrap(self, names: Sequence[str], handles: TensorHandles) -> dict[str, Any]:
        tensors = dict(zip(names, wrap(handles), strict=True))
        source = ctypes.c_char_p()
        library.gpumemd_pool_label(self._handle, SOURCE_LABEL.encode(), ctypes.byref(source))
        if source.value is not None and self.read_only and has_torch():
            from gpumemd import _shared  # noqa: PLC0415

            _shared.mark(self.name, self._owner, tensors)
        return tensors

    def names(self) -> list[str]:
        """The names of the pool's tensors, in order of creation."""
        count = ctypes.c_uint64()
        library.gpumemd_pool_list_tensors(self._handle, 0, None, ctypes.byref(count))
        handles = TensorHandles(count.value)
        library.gpumemd_pool_list_tensors(self._handle, handles.count, handles, ctypes.byref(count))
        return [
            handles.describe(i).spec.name.decode() for i in range(min(handles.count, count.value))
        ]

    def publish(self) -> None:
        """Waits for this process's GPU work, shows readers the staged tensors all at once, and
        raises the pool's version by one."""
        library.gpumemd_pool_publish(self._handle)

    def wait_for_version(self, version: int, timeout: float = math.inf) -> int:
        """Returns the pool's version, once it has been published at least `version` times."""
        reached = ctypes.c_uint64()
        wait = library.gpumemd_pool_wait_for_version
        _in_slices(lambda left: wait(self._handle, version, left, ctypes.byref(reached)), timeout)
        return reached.value

    def sleep(self, discard: bool = False, timeout: float = 30.0) -> None:
        """Frees the pool's device memory, once every other holder has consented.

        The contents move to host memory, unless discarded. Do not touch its tensors until `wake`.
        """
        library.gpumemd_pool_sleep(self._handle, bool(discard), timeout, None)

    def wake(self) -> None:
        """Brings the pool back at the same addresses, so tensors and CUDA graphs stay valid."""
        library.gpumemd_pool_wake(self._handle, None)

    def safe_point(self) -> None:
        """Consents if someone has asked for the pool's sleep, and then waits until it wakes.

        Call it between steps or requests. Otherwise it costs one system call. A process with
        several pools calls `gpumemd.safe_point`.
        """
        _in_slices(lambda left: library.gpumemd_pool_safe_point(self._handle, left), math.inf)

    def delete(self) -> None:
        """Deletes the pool and closes it. Tensors in hand stay valid until they are dropped."""
        library.gpumemd_pool_delete(self._handle)
        self.close()

    def close(self) -> None:
        """Lets go of the pool and deregisters it. The lease ends once its tensors are dropped."""
        self._registrations.clear()
        self._open_handle = None

    def _number(self, query: Callable[..., None]) -> int:
        number = ctypes.c_int32()
        query(self._handle, ctypes.byref(number))
        return number.value

    def _find(self, names: Sequence[str]) -> TensorHandles:
        encoded = _strings(names, "a tensor's name")
        handles = TensorHandles(len(names))
        library.gpumemd_pool_find_tensors(self._handle, encoded, len(names), handles)
        return handles


def safe_point() -> None:
    """As `Pool.safe_point`, for all of this process's pools at once, as a drain needs."""
    client = _native.connect()
    _in_slices(lambda left: library.gpumemd_client_safe_point(client, left), math.inf)


def _strings(texts: Sequence[str], what: str) -> Any:
    return (ctypes.c_char_p * len(texts))(*[_native.encode(text, what) for text in texts])


def _in_slices(wait: Callable[[float], None], timeout: float) -> None:
    """Calls `wait(seconds)` again after each short timeout, so that Ctrl-C can end it."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return wait(min(timeout, 0.5))
        except Error as error:
            timeout = deadline - time.monotonic()
            if error.code != "DEADLINE_EXCEEDED" or timeout <= 0:
                raise


def open_pool(
    name: str,
    device: object,
    durable: bool = False,
    read_only: bool = False,
    *,
    adopt: bool = False,
    wait: float = 0.0,
    staged: bool = False,
    **settings: Any,
) -> Pool:
    """Opens a pool on "cuda", "cuda:N", a GPU's UUID or "host" ("cpu"); a writer creates it.

    A durable pool stays until it is deleted; any other goes with its last lease. With `adopt`,
    this process allocates new GPU memory itself, which NCCL needs in order to register it.
    A writer waits up to `wait` seconds for a live writer to end, and a reader for the pool to be
    published. With `staged`, new tensors stay hidden until `publish`, and go if the writer does.

    A new pool takes these `settings`: `labels`, a dict; `shared_with`, the tenants that may read
    it ("*" is everyone); and `ttl`, the seconds without a lease after which it is deleted. A
    reader names another tenant's pool with `owner`.
    """
    flags = (
        _abi.POOL_DURABLE * bool(durable)
        | _abi.POOL_READ_ONLY * bool(read_only)
        | _abi.POOL_ADOPT * bool(adopt)
        | _abi.POOL_STAGED * bool(staged)
    )
    return _open(name, device, flags, wait, **settings)


def open_shared(
    name: str,
    device: object,
    load: Callable[[Pool], object],
    durable: bool = False,
    *,
    wait: float = math.inf,
    **settings: Any,
) -> Pool:
    """Opens for reading a pool that one process loads and any number map.

    The first to come calls `load(pool)`, and publishes what that creates. The others wait, and
    if it fails or dies, one of them takes over. The rest is as for `open_pool`.
    """
    flags = _abi.POOL_SHARED | _abi.POOL_DURABLE * bool(durable)
    pool = _open(name, device, flags, wait, **settings)
    if not pool.read_only:
        try:
            load(pool)
            library.gpumemd_pool_finish_loading(pool._handle)
        except BaseException:
            pool.close()
            raise
    return pool


def _open(
    name: str,
    device: object,
    flags: int,
    wait: float,
    *,
    labels: Mapping[str, str] | None = None,
    shared_with: str | Sequence[str] = (),
    ttl: float | None = None,
    owner: str = "",
) -> Pool:
    if ttl is not None and not ttl > 0:
        raise InvalidArgumentError("a time-to-live must be positive; None keeps the pool for ever")
    target = _native.encode(name, "a pool's name"), _native.device_name(device)
    guests = _strings([shared_with] if isinstance(shared_with, str) else shared_with, "a tenant")
    pairs = _strings([text for pair in (labels or {}).items() for text in pair], "a label")
    rest = (
        ttl or 0,
        _native.encode(owner, "the owner"),
        *(ctypes.addressof(guests), len(guests)),
        *(ctypes.addressof(pairs), len(pairs) // 2),
    )

    def call(on_wait: Any) -> Handle:
        options = ctypes.byref(_abi.PoolOptions(flags, wait, on_wait, None, *rest))
        return Handle("pool", library.gpumemd_pool_open, _native.connect(), *target, options)

    return Pool(_native.waiting(call), name, owner)
