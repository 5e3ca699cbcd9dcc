"""A pool's tensors as Python sees them, always without a copy."""

import ctypes
import functools
import importlib.util
from typing import Any

from gpumemd import _abi
from gpumemd._native import library, release_with

_CAPSULE_NAME = b"dltensor"
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_ARRAY_KINDS = {"float": "f", "int": "i", "uint": "u", "complex": "c"}


def _python_function(name: str, *signature: Any) -> Any:
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))


_P = ctypes.c_void_p
_new_capsule = _python_function("PyCapsule_New", ctypes.py_object, _P, ctypes.c_char_p, _P)
_is_unused = _python_function("PyCapsule_IsValid", ctypes.c_int, _P, ctypes.c_char_p)
_capsule_pointer = _python_function("PyCapsule_GetPointer", _P, _P, ctypes.c_char_p)


@ctypes.CFUNCTYPE(None, _P)  # type: ignore[untyped-decorator, unused-ignore]
def _release_if_unused(capsule: int) -> None:
    if _is_unused(capsule, _CAPSULE_NAME):
        library.gpumemd_export_release(_capsule_pointer(capsule, _CAPSULE_NAME))


class TensorHandles:
    """Owns an array of gpumemd_tensor handles, which a call fills in."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._as_parameter_ = (_P * count)()
        release_with(self, library.gpumemd_tensors_release, self._as_parameter_, count)

    def describe(self, index: int) -> _abi.TensorInfo:
        info = _abi.TensorInfo()
        library.gpumemd_tensor_describe(self._as_parameter_[index], ctypes.byref(info))
        return info

    def export(self) -> list[int]:
        """A DLManagedTensor for each, which the caller must hand on."""
        exported = (_P * self.count)()
        library.gpumemd_tensors_export(self, self.count, exported)
        return list(exported)

    def export_one(self, index: int) -> int:
        exported = _P()
        handle = _P(self._as_parameter_[index])
        library.gpumemd_tensors_export(ctypes.byref(handle), 1, ctypes.byref(exported))
        return exported.value or 0

    def to_torch(self) -> list[Any]:
        """Each tensor has a storage of its own, so saving one saves no other."""
        tensors = self.to_torch_bytes()
        return [self._restore_float8(index, tensor) for index, tensor in enumerate(tensors)]

    def to_torch_bytes(self) -> list[Any]:
        """Quicker than `to_torch`, but gives floats of 8 bits or fewer as uint8."""
        from torch.utils.dlpack import from_dlpack  # noqa: PLC0415

        return [from_dlpack(_new_capsule(at, _CAPSULE_NAME, None)) for at in self.export()]

    def _restore_float8(self, index: int, tensor: Any) -> Any:
        if tensor.element_size() != 1:
            return tensor
        import torch  # noqa: PLC0415

        name = library.gpumemd_dtype_name(self.describe(index).spec.dtype).decode()
        return tensor.view(getattr(torch, name)) if name.startswith("float") else tensor


class Tensor:
    """A pool's tensor where PyTorch is not installed.

    NumPy, CuPy, JAX and others take it through DLPack or their array interface.
    """

    def __init__(self, handles: TensorHandles, index: int) -> None:
        self._handles, self._index = handles, index
        self._info = info = handles.describe(index)
        numbers = ctypes.c_int64 * info.spec.rank
        self.name: str = info.spec.name.decode()
        self.dtype: str = library.gpumemd_dtype_name(info.spec.dtype).decode()
        self.shape: tuple[int, ...] = tuple(numbers.from_address(info.spec.shape or 0))
        self.strides: tuple[int, ...] = tuple(numbers.from_address(info.spec.strides or 0))
        self.device: str = "host" if info.gpu < 0 else f"cuda:{info.gpu}"
        self.nbytes: int = info.bytes

    def __repr__(self) -> str:
        return f"gpumemd.Tensor({self.name!r}, {self.shape}, {self.dtype}, {self.device})"

    def data_ptr(self) -> int:
        return self._info.data or 0

    def __dlpack__(self, *, copy: bool | None = None, dl_device: Any = None, **_: Any) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a gpumemd.Tensor is only shared, never copied; copy the result")
        exported = self._handles.export_one(self._index)
        return _new_capsule(exported, _CAPSULE_NAME, _release_if_unused)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CPU, 0) if self._info.gpu < 0 else (_DLPACK_CUDA, self._info.gpu)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._interface(on_gpu=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface(on_gpu=True)

    def _interface(self, on_gpu: bool) -> dict[str, Any]:
        if on_gpu != (self._info.gpu >= 0):
            raise AttributeError(f"the tensor is on {self.device}")
        family = self.dtype.rstrip("0123456789")
        if family in _ARRAY_KINDS:
            kind, size = _ARRAY_KINDS[family], int(self.dtype.removeprefix(family)) // 8
        elif family == "bool":
            kind, size = "b", 1
        else:
            raise TypeError(f"array interfaces have no {self.dtype}; use DLPack")
        return {
            "version": 3,
            "typestr": f"<{kind}{size}",
            "shape": self.shape,
            "strides": tuple(stride * size for stride in self.strides),
            "data": (self.data_ptr(), bool(self._info.read_only)),
        }


@functools.cache
def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def wrap(handles: TensorHandles) -> list[Any]:
    """As torch tensors where PyTorch is installed."""
    if has_torch():
        return handles.to_torch()
    return [Tensor(handles, index) for index in range(handles.count)]
