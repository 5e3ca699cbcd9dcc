"""Notices changes to thousands of tensors in a native call or two.

A digest of 0 vouches for nothing, and the caller then checks each tensor in Python. That is the
answer for a tensor whose memory may not be its values, such as a subclass or a sparse one, and
always before PyTorch 2.10. The library uses only Python's stable ABI and DLPack's exchange API.
"""

import collections
import ctypes
import functools
from array import array
from collections.abc import Iterable
from typing import Any

import torch

from gpumemd import _log
from gpumemd._native import library

# Of Python's stable ABI, in the order of the Reader in torch_reader.cc.
_PYTHON = (
    *("PyObject_Type", "PyObject_GetAttr", "PyObject_CallFunctionObjArgs", "Py_DecRef"),
    *("PyErr_Clear", "PyList_Size", "PyList_GetItem", "PyDict_Next", "PyDict_GetItem"),
)
_WORD = 8
_OBJECTS = (
    *("grad", "is_sparse", torch.Tensor.is_neg, torch.Tensor.is_conj, None, True, False),
    *(list, dict, collections.defaultdict, torch.Tensor, torch.nn.Parameter),
)
_P = ctypes.c_void_p

# An empty tensor may have no address, yet is there. Nothing is read through this one.
EMPTY_ADDRESS = 16

# These keep the GIL.
_capsule_pointer = ctypes.PYFUNCTYPE(_P, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_usable_exchange = ctypes.PYFUNCTYPE(_P, _P)(("gpumemd_private_usable_exchange", library))
_digest_layouts = ctypes.PYFUNCTYPE(ctypes.c_uint64, _P, ctypes.py_object, _P)(
    ("gpumemd_private_digest_layouts", library)
)
_digest_state = ctypes.PYFUNCTYPE(ctypes.c_uint64, _P, *[ctypes.py_object] * 2)(
    ("gpumemd_private_digest_state", library)
)
_digest_contents = ctypes.PYFUNCTYPE(ctypes.c_uint64, _P, *[ctypes.py_object] * 3)(
    ("gpumemd_private_digest_contents", library)
)
_read_flags = ctypes.PYFUNCTYPE(ctypes.c_uint64, _P, ctypes.py_object, ctypes.py_object, _P)(
    ("gpumemd_private_read_flags", library)
)
_find_gradients = ctypes.PYFUNCTYPE(ctypes.c_uint64, _P, ctypes.py_object, _P)(
    ("gpumemd_private_find_gradients", library)
)
_read_parameters = ctypes.PYFUNCTYPE(ctypes.c_uint64, _P, ctypes.py_object, _P, _P, ctypes.c_int)(
    ("gpumemd_private_read_parameters", library)
)


def _exchange_api() -> int:
    """The address of PyTorch's table of DLPack functions."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        raise ValueError("PyTorch has DLPack's exchange API from 2.10 on")
    if not (usable := _usable_exchange(_capsule_pointer(capsule, b"dlpack_exchange_api"))):
        raise ValueError("this PyTorch lacks the tensor views of DLPack 1")
    return int(usable)


@functools.cache
def _reader() -> Any:
    """The Reader of torch_reader.cc, or None."""
    try:
        functions = [getattr(ctypes.pythonapi, name) for name in _PYTHON]
        exchange = _exchange_api()
    except (AttributeError, ValueError) as error:
        _log.info(f"checking tensors in Python, which is slower for many small ones: {error}")
        return None
    words: list[Any] = [*(ctypes.cast(function, _P).value for function in functions), exchange]
    words += *map(id, _OBJECTS), EMPTY_ADDRESS
    return (ctypes.c_uint64 * len(words))(*words)


def zeros(count: int) -> "array[int]":
    return array("Q", bytes(_WORD * count))


def digest_layouts(tensors: list[Any]) -> tuple[int, "array[int]"]:
    """Returns a digest of the tensors' dtypes, devices, shapes and strides, and their addresses."""
    reader, addresses = _reader(), zeros(len(tensors))
    if reader is None:
        return 0, addresses
    return _digest_layouts(reader, tensors, addresses.buffer_info()[0]), addresses


def digest_state(groups: list[Any], state: object) -> int:
    """Digests which parameters an optimizer's lists hold, and all of its state but the values."""
    reader = _reader()
    return 0 if reader is None else int(_digest_state(reader, groups, state))


def digest_contents(containers: list[Any], holders: list[Any], more: list[Any]) -> int:
    """Digests which objects some lists and dicts hold, and the layouts and addresses of tensors.

    The tensors are the values of the lists and dicts in `holders`, and the items of `more`.
    """
    reader = _reader()
    return 0 if reader is None else int(_digest_contents(reader, containers, holders, more))


def read_flags(owners: list[Any], name: str) -> bytes | None:
    """That item of each dict, or attribute of each other object. None unless all are bools."""
    reader, flags = _reader(), array("B", bytes(len(owners)))
    is_read = reader and _read_flags(reader, owners, name, flags.buffer_info()[0])
    return flags.tobytes() if is_read else None


def have_dense_gradients(parameters: Iterable[torch.Tensor], *absent: type) -> bytes:
    """For each, 1 if it has a gradient that is neither sparse nor of an `absent` subclass."""
    reader, listed = _reader(), list(parameters)
    flags = array("B", bytes(len(listed)))
    if reader and _find_gradients(reader, listed, flags.buffer_info()[0]):
        return flags.tobytes()
    gradients = (parameter.grad for parameter in listed)
    return bytes([g is not None and type(g) not in absent and not g.is_sparse for g in gradients])


def read_parameters(
    parameters: list[Any], known: "array[int]", gradients: "array[int]", learn: bool = False
) -> int:
    """Digests their layouts and addresses, and fills in their gradients' addresses, 0 for None.

    Returns 0 unless each gradient and its parameter are laid out as when `known` learnt them.
    """
    if (reader := _reader()) is None:
        return 0
    arrays = known.buffer_info()[0], gradients.buffer_info()[0]
    # A mode, such as torch.set_default_device's, would run Python for each `.grad`.
    with torch._C.DisableTorchFunction():
        return int(_read_parameters(reader, parameters, *arrays, learn))


def read_gradients(
    parameters: list[Any], known: "array[int]", learn: bool = False
) -> "array[int] | None":
    """The addresses of their gradients, if `read_parameters` vouches for them."""
    addresses = zeros(len(parameters))
    return addresses if read_parameters(parameters, known, addresses, learn) else None
