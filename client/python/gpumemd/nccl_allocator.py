"""PyTorch's tensors in the daemon's memory, registered with NCCL. It has Apex's names."""

import atexit
import contextlib
import ctypes
import dataclasses
import os
import threading
from typing import Any

import torch

from gpumemd import _abi, _native, registration
from gpumemd._collectives import abi, process_group, torch_groups
from gpumemd._native import Handle, library
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.pool import Pool

__all__ = [
    "Allocator",
    "NcclMemPool",
    "Statistics",
    "allocate_buckets_in",
    "create_nccl_mem_pool",
    "init",
    "nccl_mem",
]


@dataclasses.dataclass(frozen=True)
class Statistics:
    """What has reached an allocator. Beneath a MemPool, that is PyTorch's segments."""

    allocations: int
    frees: int
    allocated_bytes: int
    peak_allocated_bytes: int
    reserved_bytes: int
    failures: int
    last_failure: str


atexit.register(library.gpumemd_allocators_stop)

# PyTorch's objects, by the addresses of their hooks.
_pluggables: dict[tuple[int, ...], Any] = {}
_default_pools: dict[torch.device, "NcclMemPool"] = {}
_this_thread = threading.local()


def _require_unregistered() -> None:
    """PyTorch's own registrations would outlast a sleep, and leave peers on the old memory."""
    if (name := torch_groups.registers_mem_pools()) is not None:
        raise Error(
            f"PyTorch has registered this MemPool with process group {name!r}, whose peers would "
            "go on using its old memory after a sleep; keep tensors that must sleep in a pool "
            "from gpumemd.open_pool, or call destroy_process_group first"
        )


_sleep_check = _abi.AllocatorSetSleepCheck(lambda error: abi.answer(error, _require_unregistered))


class _MemPoolSource(Pool):
    """A pool whose segments PyTorch's caching allocator knows."""

    def sleep(self, discard: bool = False, timeout: float = 30.0) -> None:
        _require_unregistered()
        super().sleep(discard, timeout)


class _Slot:
    """A native allocator. Its memory goes once this and its last block have."""

    def __init__(self, flags: int) -> None:
        self.handle = Handle("allocator", library.gpumemd_allocator_create, flags)
        self._serves_mem_pools = flags != _abi.ALLOCATOR_CACHING
        if self._serves_mem_pools:
            library.gpumemd_allocator_set_sleep_check(self.handle, _sleep_check)
        hooks = _abi.AllocatorHooks()
        library.gpumemd_allocator_get_hooks(self.handle, ctypes.byref(hooks))
        self.hooks = hooks.allocate, hooks.free, hooks.record_stream, hooks.empty_cache

    def pluggable(self) -> Any:
        if self.hooks not in _pluggables:
            if not hasattr(torch._C, "_cuda_customAllocator"):
                raise Error("this PyTorch was built without CUDA; install one with it")
            allocate, free, record_stream, empty_cache = self.hooks
            made: Any = torch._C._cuda_customAllocator(allocate, free)
            made.set_record_stream_fn(record_stream)
            made.set_reset_fn(empty_cache)
            # Some versions of PyTorch keep only its address, and use that at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
            _pluggables[self.hooks] = made
        return _pluggables[self.hooks]

    def pool(self, index: int) -> Pool:
        name = ctypes.create_string_buffer(256)
        handle = Handle("pool", library.gpumemd_allocator_pool, self.handle, index, name)
        return (_MemPoolSource if self._serves_mem_pools else Pool)(handle, name.value.decode())

    def statistics(self) -> Statistics:
        counters = _abi.AllocatorCounters()
        library.gpumemd_allocator_get_counters(self.handle, ctypes.byref(counters))
        found = {each.name: getattr(counters, each.name) for each in dataclasses.fields(Statistics)}
        found["last_failure"] = counters.last_failure.decode(errors="replace")
        return Statistics(**found)


class Allocator:
    """The bare allocator, which lasts until the process ends.

    With `caching`, give it to `torch.cuda.change_current_allocator`. Without, give its
    `allocator()` to `torch.cuda.MemPool`, which does the caching.
    """

    def __init__(self, caching: bool = True) -> None:
        self._slot = _Slot(_abi.ALLOCATOR_CACHING if caching else 0)
        self._pools: dict[torch.device, Pool] = {}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def allocator(self) -> Any:
        return self._slot.pluggable()

    def statistics(self) -> Statistics:
        return self._slot.statistics()

    def source(self, device: Any = None) -> Pool:
        """The pool that holds its memory on a GPU: to register, or to put to sleep."""
        device = _gpu(device)
        if device not in self._pools:
            self._pools[device] = self._slot.pool(device.index)
        return self._pools[device]


class NcclMemPool(torch.cuda.MemPool):
    """A MemPool on the daemon's memory; `source` is the `gpumemd.Pool` that holds it."""

    def __init__(self, symmetric: bool = False, device: Any = None) -> None:
        self.device = _gpu(device)
        self.symmetric = bool(symmetric)
        self._slot = _Slot(_abi.ALLOCATOR_ORDERED if symmetric else 0)
        self.source = self._slot.pool(self.device.index)
        with torch.cuda.device(self.device):
            super().__init__(self._slot.pluggable())
        _native.release_with(self, _hand_down, self._slot, self.source)

    def statistics(self) -> Statistics:
        return self._slot.statistics()


def _hand_down(slot: _Slot, source: Pool) -> None:
    """Tensors can outlive their MemPool, and must stay registered as on the other ranks."""
    for handle in source._registrations.values():
        library.gpumemd_allocator_keep(slot.handle, handle)
    source._registrations.clear()


def init() -> None:
    """Call it before creating the process group. It keeps any NVLS setting of the user's."""
    # NCCL's default uses NVLS wherever it works; 1 would make it an error where it does not.
    os.environ.setdefault("NCCL_NVLS_ENABLE", "2")
    # PyTorch would register every segment again, in its own order.
    os.environ[torch_groups.REGISTER_EVERYTHING] = "0"


def create_nccl_mem_pool(symmetric: bool | None = None, device: Any = None) -> NcclMemPool:
    """A MemPool on `device`, by default the current GPU.

    With `symmetric` it is registered as windows, so every rank must allocate and free alike in it.
    """
    return NcclMemPool(bool(symmetric), device)


class nccl_mem:
    """Makes this thread allocate in `pool`, and registers that with `group`.

    The first entry for a pool and a group is collective. Without a pool it uses one that the
    process shares; without any group it registers nothing. Contexts nest and repeat.
    """

    def __init__(
        self, pool: Any = None, enabled: bool = True, device: Any = None, group: Any = None
    ) -> None:
        if isinstance(pool, bool):
            pool, enabled = None, pool
        self.pool = pool
        self.group = group
        self._enabled = enabled
        self._failures = 0
        if not enabled:
            return
        if pool is None:
            device = _gpu(device)
            if device not in _default_pools:
                _default_pools[device] = NcclMemPool(device=device)
            self.pool = _default_pools[device]
        elif not isinstance(pool, NcclMemPool):
            raise InvalidArgumentError(
                f"{pool!r} is not on the daemon's memory; make it with create_nccl_mem_pool"
            )
        elif device is not None and _gpu(device) != pool.device:
            raise InvalidArgumentError(
                f"the pool is on {pool.device}, not {_gpu(device)}; create one for each GPU, "
                "after torch.cuda.set_device or with `device`"
            )

    def __enter__(self) -> Any:
        if not self._enabled:
            return self.pool
        if self.pool.source.asleep:
            # PyTorch would hand out its cached blocks, which are not mapped.
            raise Error("the pool is asleep; call its source.wake() first")
        routes = _Routes.here()
        group = process_group.default_group() if self.group is None else self.group
        if group is not None and not registration.is_registered(self.pool, group):
            try:
                # Registering allocates, and not in any of these pools.
                routes.push(None, self.pool.device)
                registration.register_mem_pool(self.pool, group)
            finally:
                routes.pop()
        routes.push(self.pool, self.pool.device)
        self._failures = self.pool.statistics().failures
        return self.pool

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not self._enabled:
            return
        _Routes.here().pop()
        if isinstance(error, torch.cuda.OutOfMemoryError):
            # PyTorch's message has only the GPU's numbers, which a quota does not show in.
            now = self.pool.statistics()
            cause = now.last_failure
            if now.failures > self._failures and cause not in str(error):
                error.args = (f"{cause}\n{error}",)


class _Routes:
    """One thread's open contexts. PyTorch has only the innermost of each GPU, since it refuses a
    pool twice, and its versions differ in which of several pools they prefer."""

    def __init__(self) -> None:
        self._open: list[tuple[NcclMemPool | None, torch.device]] = []
        self._active: dict[torch.device, contextlib.ExitStack] = {}

    @classmethod
    def here(cls) -> "_Routes":
        routes: _Routes = _this_thread.__dict__.setdefault("routes", cls())
        return routes

    def push(self, pool: NcclMemPool | None, device: torch.device) -> None:
        self._open.append((pool, device))
        try:
            self._follow(device)
        except BaseException:
            self.pop()
            raise

    def pop(self) -> None:
        self._follow(self._open.pop()[1])

    def _follow(self, device: torch.device) -> None:
        active = self._active.setdefault(device, contextlib.ExitStack())
        active.close()
        pool = next((pool for pool, its in reversed(self._open) if its == device), None)
        if pool is not None:
            active.enter_context(torch.cuda.use_mem_pool(pool, device))


def allocate_buckets_in(model: Any, pool: NcclMemPool) -> None:
    """Keeps a DistributedDataParallel's gradient buckets in the pool that it was built in.

    DDP replaces its buckets in the second forward pass. This has it do so inside the pool, and
    leaves the activations outside.
    """
    if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        raise InvalidArgumentError(f"expected a DistributedDataParallel, not {type(model)}")
    context = nccl_mem(pool, group=model.process_group)
    # Then DDP keeps its first buckets.
    if model.find_unused_parameters and not model.static_graph:
        return

    def rebuild(ddp: Any, _inputs: Any) -> None:
        if torch.is_grad_enabled() and not ddp._has_rebuilt_buckets:
            with context:
                ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
        if ddp._has_rebuilt_buckets:
            hook.remove()

    hook = model.register_forward_pre_hook(rebuild)


def _gpu(device: Any) -> torch.device:
    if not torch.cuda.is_available():
        raise Error("PyTorch has no GPU here; for host memory, use gpumemd.open_pool(name, 'cpu')")
    try:
        resolved = torch.device("cuda" if device is None else device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type != "cuda":
        raise InvalidArgumentError(f'the device is {device!r}; give a GPU, such as 0 or "cuda:0"')
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    return torch.device("cuda", index)
