"""Loads libgpumemd, and gives its calls Python's errors and lifetimes."""

import ctypes
import functools
import os
import struct
import sys
import threading
import weakref
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from gpumemd import _abi, _log
from gpumemd.errors import Error, InvalidArgumentError

_Result = TypeVar("_Result")

_CODES = (
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
)


def _raise_on_failure(code: Any, _function: Any, _arguments: Any) -> Any:
    if code == 0:
        return None
    message = library.gpumemd_last_error().decode(errors="backslashreplace")
    if _CODES[code] == "INVALID_ARGUMENT":
        raise InvalidArgumentError(message)
    raise Error(message, _CODES[code])


def _load() -> ctypes.CDLL:
    name = "libgpumemd.so.0"
    beside = os.path.join(os.path.dirname(__file__), name)
    path = os.environ.get("GPUMEMD_LIBRARY") or (beside if os.path.exists(beside) else name)
    mode = os.RTLD_LOCAL
    # Where PyTorch's symbols are global, its Gloo and protobuf would replace ours.
    if os.environ.get("TORCH_USE_RTLD_GLOBAL") or sys.getdlopenflags() & os.RTLD_GLOBAL:
        mode |= os.RTLD_DEEPBIND
    try:
        loaded = ctypes.CDLL(path, mode)
    except OSError as error:
        raise ImportError(
            f"cannot load gpumemd's library ({error}); install the package with pip, run your "
            "program with `./dev python`, or set GPUMEMD_LIBRARY to the path of libgpumemd.so"
        ) from None
    return loaded


def _function(name: str) -> Any:
    try:
        return getattr(library, f"gpumemd_{name}")
    except AttributeError:
        remedy = (
            "it was built with GPUMEMD_SPARSITY=OFF; build it again with sparsity"
            if name.startswith("sparse_")
            else "it is older than this package; unset GPUMEMD_LIBRARY, or install both again"
        )
        raise ImportError(f"{library._name} lacks gpumemd_{name}: {remedy}") from None


def declare(sparsity: bool) -> None:
    """Gives signatures to the C functions of sparsity, which a build may lack, or to the rest."""
    for name, arguments in _abi.FALLIBLE.items():
        if name.startswith("sparse_") == sparsity:
            function = _function(name)
            function.argtypes, function.errcheck = arguments, _raise_on_failure
    for name, (result, arguments) in _abi.INFALLIBLE.items():
        if name.startswith("sparse_") == sparsity:
            function = _function(name)
            function.argtypes, function.restype = arguments, result


# Loaded on import, so that its fork handler is in place before a DataLoader forks.
library: Any = _load()
declare(sparsity=False)


def release_with(
    owner: object, release: Callable[..., None], *arguments: Any
) -> Callable[[], None]:
    """Calls `release` when `owner` is collected, but not at exit or in a forked child.

    Calling the result does it sooner.
    """
    process = os.getpid()

    def finalize() -> None:
        if os.getpid() == process:
            release(*arguments)

    finalizer = weakref.finalize(owner, finalize)
    finalizer.atexit = False
    return finalizer


class Handle:
    """Owns what `create(*arguments, &handle)` makes. ctypes takes it as the pointer."""

    def __init__(self, kind: str, create: Callable[..., None], *arguments: Any) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        create(*arguments, ctypes.byref(self._as_parameter_))
        release = getattr(library, f"gpumemd_{kind}_release")
        self._release = release_with(self, release, self._as_parameter_)

    def release(self) -> None:
        """Frees it now, although a traceback may still refer to this object. It is then null."""
        self._release()
        self._as_parameter_ = ctypes.c_void_p()


def connect() -> Handle:
    return Handle("client", library.gpumemd_connect, None)


def encode(text: str, what: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    if "\0" in text:
        raise InvalidArgumentError(f"{what} {text!r} holds a NUL character; remove it")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{what} {text!r} is not valid Unicode; rename it") from None


def encode_path(path: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(os.path.expanduser(path))
    if not encoded or b"\0" in encoded:
        raise InvalidArgumentError(f"{path!r} is no path; give one such as job.safetensors")
    return encoded


def device_name(device: object) -> bytes:
    """As in PyTorch, a number is a GPU and a bare "cuda" is the current one."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    torch = sys.modules.get("torch")
    if name == "cuda" and torch is not None and torch.cuda.is_initialized():
        name = f"cuda:{torch.cuda.current_device()}"
    return encode(name, "the device")


@functools.cache
def dtype_code(dtype: Any) -> int:
    """Takes a name, or a dtype of PyTorch or NumPy."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    code = ctypes.c_int32()
    library.gpumemd_dtype_parse(encode(name, "the dtype"), ctypes.byref(code))
    return code.value


def struct_array(kind: Any, rows: Sequence[tuple[Any, ...]]) -> Any:
    return (kind * len(rows))(*rows)


def packer(kind: Any) -> Callable[..., bytes]:
    """Returns a function that takes a struct's fields in order, and gives the struct's bytes.

    A field that is a struct is given as its bytes.
    """
    codes = ""
    for name, field in kind._fields_:
        codes += f"{getattr(kind, name).offset - struct.calcsize(codes)}x"
        is_struct = issubclass(field, ctypes.Structure)
        codes += f"{ctypes.sizeof(field)}s" if is_struct else field._type_
    codes += f"{ctypes.sizeof(kind) - struct.calcsize(codes)}x"
    return struct.Struct(codes).pack


class Spec(NamedTuple):
    name: str
    dtype: Any
    shape: Sequence[int]
    strides: Sequence[int] | None = None


class SpecArray:
    """An array of gpumemd_tensor_spec, and the memory that it points to."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self._numbers = array("q")
        for spec in specs:
            try:
                self._numbers.extend(spec.shape)
                self._numbers.extend(spec.strides or ())
            except OverflowError:
                raise InvalidArgumentError(
                    f"the shape of {spec.name!r} does not fit in 64 bits; check it"
                ) from None
        at = self._numbers.buffer_info()[0]
        rows = []
        for name, dtype, shape, strides in specs:
            rank = len(shape)
            strides_at = at + 8 * rank if strides else None
            rows.append((encode(name, "a tensor's name"), dtype_code(dtype), rank, at, strides_at))
            at += (16 if strides else 8) * rank
        self._as_parameter_ = struct_array(_abi.TensorSpec, rows)
        self.address = ctypes.addressof(self._as_parameter_)


def waiting(call: Callable[[Any], _Result]) -> _Result:
    """Runs `call(on_wait)`, which may wait for long: logs why, and lets Ctrl-C end it.

    The call gets a thread of its own, since an exception cannot leave a ctypes callback.
    """
    cancelled = threading.Event()
    finished = threading.Event()
    reasons: set[bytes] = set()
    results: list[_Result] = []
    errors: list[Exception] = []

    def on_wait(reason: bytes, _context: int | None) -> int:
        if reason not in reasons:
            reasons.add(reason)
            _log.info(f"waiting: {reason.decode(errors='backslashreplace')}")
        return not cancelled.is_set()

    def work() -> None:
        try:
            results.append(call(_abi.WaitCallback(on_wait)))
        except Exception as error:
            errors.append(error)
        finished.set()

    thread = threading.Thread(target=work, name="gpumemd-wait", daemon=True)
    thread.start()
    try:
        finished.wait()
    except BaseException:
        cancelled.set()
        raise
    finally:
        thread.join()
    if errors:
        raise errors.pop()
    return results.pop()
