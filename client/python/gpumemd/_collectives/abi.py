"""c/communicator.h, in ctypes."""

import ctypes
from collections.abc import Callable
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_uint64,
    c_void_p,
)

from gpumemd import _abi, _native

OPS = ("sum", "mean", "min", "max", "product")
ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, SEND_RECEIVE, BARRIER = (
    range(8)
)
_TEXT_BYTES = 1024
_UNAVAILABLE = 14


class Collective(Structure):
    _fields_ = (
        ("kind", c_int32),
        ("dtype", c_int32),
        ("send", c_void_p),
        ("receive", c_void_p),
        ("count", c_uint64),
        ("op", c_int32),
        ("root", c_int32),
        ("to", c_int32),
        ("source", c_int32),
        ("stream", c_void_p),
    )


BoardCallback = CFUNCTYPE(c_int, c_char_p, c_void_p, c_void_p)
RunCallback = CFUNCTYPE(c_int, c_void_p, POINTER(Collective), c_int32, c_void_p)
SplitCallback = CFUNCTYPE(c_int, c_void_p, POINTER(c_int32), c_void_p, c_void_p)
CommCallback = CFUNCTYPE(c_void_p, c_void_p, c_int32)
ReleaseCallback = CFUNCTYPE(None, c_void_p)


class Options(Structure):
    _fields_ = (
        ("rank", c_int32),
        ("size", c_int32),
        ("rendezvous_directory", c_char_p),
        ("rendezvous_address", c_char_p),
        ("rendezvous_daemon", c_int32),
        ("rendezvous_board", BoardCallback),
        ("board_context", c_void_p),
        ("name", c_char_p),
        ("address", c_char_p),
        ("timeout_seconds", c_double),
        ("on_wait", _abi.WaitCallback),
        ("wait_context", c_void_p),
    )


class ExternalGroup(Structure):
    _fields_ = (
        ("rank", c_int32),
        ("size", c_int32),
        ("name", c_char_p),
        ("context", c_void_p),
        ("run", RunCallback),
        ("split", SplitCallback),
        ("nccl_comm", CommCallback),
        ("nccl_gone", c_void_p),
        ("release", ReleaseCallback),
    )


class Info(Structure):
    _fields_ = (("rank", c_int32), ("size", c_int32), ("backend", c_char * 64))


def answer(buffer: int, work: Callable[[], bytes | None]) -> int:
    """The body of a callback: leaves what `work` returns, or why it failed, in `buffer`."""
    try:
        code, text = 0, work() or b""
    except BaseException as error:  # Nothing can be raised through C.
        code, text = _UNAVAILABLE, f"{type(error).__name__}: {error}".encode(errors="replace")
    text = text[: _TEXT_BYTES - 1] + b"\0"
    ctypes.memmove(buffer, text, len(text))
    return code


_native.declare(
    {
        "communicator_create": [c_char_p, c_void_p, c_void_p],
        "communicator_wrap": [c_char_p, c_void_p, c_void_p],
        "communicator_on": [c_void_p, c_char_p, c_void_p],
        "communicator_split": [c_void_p, c_int32, c_int32, c_void_p],
        "communicator_close": [c_void_p],
        "communicator_abort": [c_void_p],
        "communicator_describe": [c_void_p, c_void_p],
        "communicator_placement": [c_void_p, c_void_p],
        "communicator_status": [c_void_p],
        "communicator_run": [c_void_p, c_void_p],
        "communicator_synchronize": [c_void_p, c_void_p],
    },
    {"communicator_release": (None, [c_void_p])},
)
