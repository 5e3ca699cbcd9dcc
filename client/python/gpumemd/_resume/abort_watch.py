"""Poisons the queued commits before the script or PyTorch aborts a communicator.

PyTorch's newer NCCL back end aborts as soon as it sees a failure, but first runs its abort hooks.
The older one calls nobody, so a thread has to ask: it records a group's error, waits for the
flight recorder's dump (a minute by default) and only then aborts.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gpumemd import _log, _native
from gpumemd._collectives import torch_groups
from gpumemd._native import library

_PERIOD_SECONDS = 0.1

_watches: "weakref.WeakSet[AbortWatch]" = weakref.WeakSet()


def _has_failed(backend: Any) -> bool:
    # Gloo keeps no error, nor does an older PyTorch.
    with contextlib.suppress(RuntimeError, AttributeError):
        return bool(backend.get_error().name != "SUCCESS")
    return False


class AbortWatch:
    """Watches every process group, and those made later, since a step may depend on any."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._failed = threading.Event()
        self._stopping = threading.Event()
        # The groups that were seen to work. One that failed before the run cannot harm it.
        self._groups: weakref.WeakSet[Any] = weakref.WeakSet()
        self._earlier = weakref.WeakSet(g for g, b in torch_groups.gpu_backends() if _has_failed(b))
        self._look()
        for name in "ProcessGroup", "Backend", "ProcessGroupNCCL":
            _wrap_methods(getattr(torch._C._distributed_c10d, name, object))
        _watches.add(self)
        self._thread = threading.Thread(target=self._watch, name="gpumemd-watch", daemon=True)
        self._thread.start()

    def poison(self) -> None:
        library.gpumemd_poison_runs(_native.device_name(self._device))

    def await_queued_work(self) -> None:
        """Returns when the commits that are queued have run, or have been poisoned."""
        if self._device.type != "cuda":
            return
        with contextlib.suppress(RuntimeError):  # After a GPU's fault, nothing runs.
            stream = torch.cuda.current_stream(self._device)
            while not stream.query() and not self._failed.wait(0.001):
                pass

    def stop(self) -> None:
        _watches.discard(self)
        self._stopping.set()
        if threading.current_thread() is not self._thread:  # Any thread may collect a run.
            self._thread.join()

    def _watch(self) -> None:
        while not self._stopping.wait(_PERIOD_SECONDS) and not self._failed.is_set():
            self._look()
        # PyTorch must not be left to destroy a Python function after the interpreter.
        for group in list(self._groups):
            with contextlib.suppress(RuntimeError, AttributeError):
                group._get_backend(torch.device("cuda")).unregister_abort_hook(id(self))

    def _look(self) -> None:
        for group, backend in torch_groups.gpu_backends():
            if _has_failed(backend):
                if group not in self._earlier:
                    self._fail(group.group_name)
            elif group not in self._groups:
                self._earlier.discard(group)
                self._groups.add(group)
                if getattr(backend, "supports_abort_hooks", False):
                    hook = functools.partial(self._fail, group.group_name)
                    backend.register_abort_hook(id(self), hook)

    def _fail(self, group_name: str) -> None:
        """PyTorch may call it from several threads at once."""
        self.poison()
        if not self._failed.is_set():
            self._failed.set()
            _log.warning(f"process group {group_name!r} has failed; no more commits count")


@functools.cache
def _wrap_methods(owner: Any) -> None:
    """Wraps for good the calls that abort with no hook. Without an open run they are unchanged.

    The wrappers keep the methods' names, or pybind11 would take them for a subclass's overrides.
    """
    own = {name: getattr(owner, name) for name in ("abort", "shutdown") if name in vars(owner)}

    def abort(self: Any, *args: Any, **kwargs: Any) -> Any:
        for watch in list(_watches):
            watch.poison()
        return own["abort"](self, *args, **kwargs)

    def shutdown(self: Any, *args: Any, **kwargs: Any) -> Any:
        # It stops the watchdog, and then aborts a collective that times out.
        for watch in list(_watches):
            watch.await_queued_work()
        return own["shutdown"](self, *args, **kwargs)

    for wrapper in abort, shutdown:
        if wrapper.__name__ in own:
            setattr(owner, wrapper.__name__, wrapper)


def start(device: torch.device, ranks: int) -> Callable[[], None]:
    """Watches if a commit can be queued behind a collective of PyTorch's. Returns how to stop."""
    at_risk = device.type == "cuda" and ranks > 1 and dist.is_available() and dist.is_initialized()
    return AbortWatch(device).stop if at_risk else lambda: None
