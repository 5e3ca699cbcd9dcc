"""Snapshots that a run writes, and copies of a job's weights for other processes."""

import ctypes
import math
import os
import time
from collections.abc import Iterator, Mapping
from ctypes import c_uint64, c_void_p
from typing import Any

import torch

from gpumemd import _abi, _log, _native, _shards, _shared, _torch
from gpumemd._native import Handle, library
from gpumemd._resume import modules, table, trees
from gpumemd.errors import Error, InvalidArgumentError

StrPath = str | os.PathLike[str]

_POLL_SECONDS = 0.1
_PROGRESS_SECONDS = 5.0


def _absolute_path(path: StrPath) -> bytes:
    """For a path that is kept, since the program may change its directory."""
    return os.path.join(os.getcwdb(), _native.encode_path(path))


class Snapshot:
    """A snapshot that is written while training goes on. Get one from `Run.snapshot`.

    Attributes:
        path: Where it appears, once it is whole.
        step: The step at which a job that falls back on it goes on. It moves on to the next
            commit if a write to a tensor spoils the copy of this one.
        staging: Where the step is kept meanwhile, which is always "host".
    """

    def __init__(self, writer: Handle, path: str, step: int) -> None:
        self.path = path
        self.step = step
        self.staging = "host"
        self._writer: Handle | None = writer
        self._error: Error | None = None
        self._started = self._reported = time.monotonic()
        self._poll(0)

    def done(self) -> bool:
        """Whether it has ended, well or not."""
        self._poll(0)
        return self._writer is None

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the file is in place; else raises why not, or TimeoutError."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.done():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"the snapshot {self.path!r} is still being written")
            self._poll(min(left, _POLL_SECONDS))
        if self._error is not None:
            raise self._error

    def _poll(self, seconds: float) -> None:
        if self._writer is None:
            return
        info = _abi.SnapshotInfo()
        try:
            library.gpumemd_snapshot_writer_wait(self._writer, seconds, ctypes.byref(info))
        except Error as error:
            self._writer, self._error = None, error.with_traceback(None)
            _log.warning(f"step {self.step} was not saved: {error}")
            return
        self.step = max(self.step, info.step)
        now, total = time.monotonic(), f"{info.total_bytes / 2**20:,.0f} MiB"
        if info.done:
            self._writer = None
            _log.info(
                f"wrote step {self.step} to {self.path!r}: {total} "
                f"within {now - self._started:.1f} s"
            )
        elif now - self._reported >= _PROGRESS_SECONDS:
            self._reported = now
            share = info.written_bytes / max(info.total_bytes, 1)
            _log.info(f"writing step {self.step} to {self.path!r}: {share:.0%} of {total}")

    def _give_up(self) -> None:
        if not self.done():
            self._writer = None
            self._error = Error(f"the run ended before {self.path!r} was written", "CANCELLED")


def _plain_parts(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensor itself, or a subclass's inner tensors, under the names that a job gives them."""
    if trees.fits_table(tensor) and trees.is_wrapper(tensor) and not _shards.is_sharded(tensor):
        for key in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(f"{name}.{key}", getattr(tensor, key))
    else:
        _torch.require_plain(tensor, repr(name))
        yield name, tensor


def copy_weights(
    job: str,
    into: torch.nn.Module | Mapping[str, torch.Tensor],
    *,
    timeout: float = 120.0,
    owner: str | None = None,
) -> int:
    """Copies one whole step of a job on this node, and returns that step.

    It reads a host copy of the job, so the trainer never waits for it.

    Args:
        job: The name that the trainer gave to `gpumemd.resume`.
        into: A module built as the trainer's is, whose parameters and persistent buffers are
            filled; or some tensors by name. All on one device, which may differ from the job's.
            So may their floating-point dtypes, and what is compiled or checkpointed.
        timeout: How long to try for a whole step, in seconds.
        owner: For another tenant's job: that tenant.
    """
    named = modules.persistent_tensors(into) if isinstance(into, torch.nn.Module) else into.items()
    tensors: dict[object, tuple[str, torch.Tensor]] = {}
    for name, tensor in (each for pair in named for each in _plain_parts(*pair)):
        _shared.refuse_write(tensor, "copy_weights", "pass a dict of the trained tensors, or ")
        # Tied ones have their first name. In a state dict they are different objects.
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        tensors.setdefault(place, (name, tensor))
    devices = {tensor.device for _, tensor in tensors.values()}
    if len(devices) != 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        raise InvalidArgumentError("`into` must have tensors, all on the CPU or all on one GPU")
    specs = _native.SpecArray(
        [
            _native.Spec(name, table.carrier(t.dtype), t.shape, t.stride())
            for name, t in tensors.values()
        ]
    )
    addresses = (c_void_p * len(tensors))(*(t.data_ptr() for _, t in tensors.values()))
    arguments = (_native.encode(job, "a job's name"), specs, addresses, len(tensors))
    tenant = None if owner is None else _native.encode(owner, "a tenant")
    stream, step = _torch.current_stream(device), c_uint64()

    def call(on_wait: Any) -> None:
        options = _abi.CopyOptions(tenant, timeout, on_wait, None, stream)
        rest = _native.device_name(device), ctypes.byref(options), ctypes.byref(step)
        library.gpumemd_copy_weights(_native.connect(), *arguments, *rest)

    _native.waiting(call)
    # So that autograd, and caches such as autocast's, see the change.
    for _, tensor in tensors.values():
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
    return step.value
