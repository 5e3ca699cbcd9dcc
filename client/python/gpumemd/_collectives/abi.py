"""The C declarations, as the collectives use them, and the way to answer a callback."""

import ctypes
from collections.abc import Callable

from gpumemd import _abi
from gpumemd._abi import *  # noqa: F403

OPS = ("sum", "mean", "min", "max", "product")  # From GPUMEMD_SUM on.
_UNAVAILABLE = 14


def answer(buffer: int, work: Callable[[], bytes | None]) -> int:
    """The body of a callback: leaves what `work` returns, or why it failed, in `buffer`."""
    try:
        code, text = 0, work() or b""
    except BaseException as error:  # Nothing can be raised through C.
        code, text = _UNAVAILABLE, f"{type(error).__name__}: {error}".encode(errors="replace")
    text = text[: _abi.TEXT_BYTES - 1] + b"\0"
    ctypes.memmove(buffer, text, len(text))
    return code
