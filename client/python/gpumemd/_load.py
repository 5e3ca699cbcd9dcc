"""gpumemd.load: a model's safetensors files as a pool."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from gpumemd import _abi, _native
from gpumemd._native import Handle, library
from gpumemd.pool import Pool


def load(name: str, path: str | os.PathLike[str], device: object = None) -> Pool:
    """Makes the durable, published pool `name` of a model's tensors, and opens it for reading.

    If the pool has been loaded from these very files, or is being, this only maps it.

    Args:
        name: The pool's name.
        path: A safetensors file, an index of shards, or a folder with either.
        device: As for `open_pool`. By default it is that of the pool if there is one; else the
            first GPU, or the host if there is none.
    """
    place = None if device is None else _native.device_name(device)
    target = _native.encode(name, "a pool's name"), _native.encode_path(path), place
    start = time.monotonic()

    def call(on_wait: Any) -> Handle:
        def report(done: int, total: int, _context: object) -> int:
            if time.monotonic() - start < 1:
                return True
            state = f"{done * 10 // total * 10}% loaded" if total else "being written by another"
            return int(on_wait(f"pool {name!r} is {state}".encode(), None))

        client, progress = _native.connect(), _abi.LoadCallback(report)
        return Handle("pool", library.gpumemd_pool_load, client, *target, progress, None)

    with _preparing_guard():
        return Pool(_native.waiting(call), name)


@contextlib.contextmanager
def _preparing_guard() -> Iterator[None]:
    """Sets up the guard against writes meanwhile, which takes about as long as mapping a pool."""
    if sys.modules.get("torch") is None:
        yield
        return
    from gpumemd import _shared  # noqa: PLC0415

    thread = threading.Thread(target=_shared.prepare)
    thread.start()
    try:
        yield
    finally:
        thread.join()
