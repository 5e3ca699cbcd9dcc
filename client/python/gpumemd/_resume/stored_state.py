"""Pickles a commit's record, and reads those of snapshots, which may have come from anywhere."""

import importlib
import io
import math
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from gpumemd._resume import generators, pickled_storage
from gpumemd.errors import Error, InvalidArgumentError

# These start the pickled record of a commit, now and in release 0.1.0.
FORMAT = b"gpumemd-python 2\n"
FORMAT_1 = b"gpumemd-python 1\n"

_PROTOCOL = 5

# None of these runs code that the file chooses.
_PLAIN_DATA = {
    "builtins": {"bytearray", "complex", "dict", "float", "frozenset", "int", "list", "range"}
    | {"set", "slice", "str", "tuple"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "gpumemd._resume.generators": {"from_bytes"},
    "numpy": {"dtype"},
    **{f"numpy.{core}.multiarray": {"scalar"} for core in ("core", "_core")},
    **{f"numpy.{core}.numeric": {"_frombuffer"} for core in ("core", "_core")},
    "torch": {"Size", "device"},
    "torch._utils": {"_rebuild_parameter", "_rebuild_tensor_v2", "_rebuild_tensor_v3"},
    "torch.serialization": {"_get_layout"},
}


def _checked_sparse_tensor(*arguments: Any) -> Any:
    """An index that is out of range would let the file reach any memory."""
    utils: Any = torch._utils
    with torch.sparse.check_sparse_tensor_invariants():  # type: ignore[no-untyped-call, unused-ignore]
        tensor = utils._rebuild_sparse_tensor(*arguments)
        utils._validate_loaded_sparse_tensors()
    return tensor


def _blank_array(*_: object) -> Any:
    """The pickle then sets its shape, dtype and values."""
    return importlib.import_module("numpy").empty(0, "b")


class Pickled:
    """Stands for a value in a commit's state, so that it need not be pickled at each commit."""

    def __init__(self, value: object) -> None:
        self._stored = pickle.dumps(value)
        self.size = len(self._stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._stored,)


class TooManyTensorsError(Exception):
    pass


def own_object(_name: str) -> None:
    """Stands in a pickle for an object whose state the job keeps apart, such as an optimizer.

    A successor's unpickler calls its `find` instead, which gives the script's own object.
    """


Find = Callable[[str], Any]
_OWN_OBJECT = __name__, own_object.__name__


class _CountingPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, limit: float, names: Mapping[int, str]) -> None:
        super().__init__(file, _PROTOCOL)
        self.tensors, self._limit, self._names = 0, limit, names

    def reducer_override(self, value: object) -> Any:
        if id(value) in self._names:
            return own_object, (self._names[id(value)],)
        if isinstance(value, torch.Tensor):
            self.tensors += 1
            if self.tensors > self._limit:
                raise TooManyTensorsError
        return NotImplemented


def dumps(
    value: object, tensor_limit: float = math.inf, names: Mapping[int, str] | None = None
) -> tuple[bytes, int]:
    """Returns the pickle and how many tensors it has. It stops at one that is over the limit.

    Of an object whose id is in `names`, the pickle has only that name.
    """
    file = io.BytesIO()
    pickler = _CountingPickler(file, tensor_limit, names or {})
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InvalidArgumentError(
            f"cannot record the state of `extra` or of an optimizer ({error}); keep only values "
            "that can be pickled in them"
        ) from error
    return file.getvalue(), pickler.tensors


class _DataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A sampler's state has its generator's, which PyTorch would take far longer to pickle.
        is_bytes = type(value) is torch.Tensor and value.dtype == torch.uint8 and value.is_cpu
        if is_bytes and value.dim() == 1 and value.numel() and value.is_contiguous():
            return generators.from_bytes, (generators.to_bytes(value),)
        return NotImplemented


def dumps_data(state: object) -> bytes:
    """For the state of a loader, or of one of its parts."""
    file = io.BytesIO()
    try:
        _DataPickler(file, _PROTOCOL).dump(state)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InvalidArgumentError(
            f"cannot record the state of the loader or its dataset ({error}); have its state_dict "
            "give only values that can be pickled"
        ) from error
    return file.getvalue()


class _TrustingUnpickler(pickle.Unpickler):
    def __init__(self, stored: bytes, find: Find) -> None:
        super().__init__(io.BytesIO(stored))
        self._find = find

    def find_class(self, module: str, name: str) -> Any:
        return self._find if (module, name) == _OWN_OBJECT else super().find_class(module, name)


def loads_trusted(stored: bytes, find: Find) -> Any:
    """For the record in a job's own pool."""
    return _TrustingUnpickler(stored, find).load()


class _Unpickler(_TrustingUnpickler):
    def __init__(self, stored: bytes, device: torch.device, find: Find) -> None:
        super().__init__(stored, find)
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == _OWN_OBJECT:
            return self._find
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return partial(pickled_storage.load, self._device)
        if (module, name) == (pickle.loads.__module__, "loads"):
            return partial(loads, device=self._device)
        if (module, name) == ("torch._utils", "_rebuild_sparse_tensor"):
            return _checked_sparse_tensor
        if (module, name) == ("numpy", "ndarray"):
            return None  # Only _reconstruct is given it.
        if name == "_reconstruct" and module in _PLAIN_DATA and module.endswith(".multiarray"):
            return _blank_array
        if name in _PLAIN_DATA.get(module, ()) or (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            return super().find_class(module, name)
        entry: Any
        for entry in torch.serialization.get_safe_globals():
            allowed, path = entry if isinstance(entry, tuple) else (entry, None)
            if (path or f"{allowed.__module__}.{allowed.__qualname__}") == f"{module}.{name}":
                return allowed
        raise Error(
            f"the snapshot's state needs {module}.{name}, which could run code; if you trust the "
            "file, allow it with torch.serialization.add_safe_globals",
            "PERMISSION_DENIED",
        )


def loads(stored: bytes, device: torch.device, find: Find = own_object) -> Any:
    """For any pickle that lies inside a commit's state, too."""
    return _Unpickler(stored, device, find).load()


def pickle_in(stored: bytes, whose: str) -> bytes:
    if not stored.startswith((FORMAT, FORMAT_1)):
        raise Error(
            f"{whose} was not written by this version of the Python package; "
            "upgrade gpumemd, or pass fresh=True to start over"
        )
    return stored[len(FORMAT) :]


def _check_position(position: dict[str, Any], device: torch.device) -> None:
    """Pickles anew what a loader and its workers will unpickle without restriction."""
    for name in ("worker_states", "streams"):
        for worker, nested in position.get(name, {}).items():
            position[name][worker] = dumps_data(loads(nested, device))
    for name in ("state", "opening", "carried"):
        if position.get(name) is not None:
            position[name] = dumps_data(loads(position[name], device))


def load(
    stored: bytes, description: bytes, device: torch.device, find: Find = own_object
) -> tuple[Any, Any]:
    """A snapshot's record and its table's description, if it has one."""
    try:
        state = loads(pickle_in(stored, "the snapshot's state"), device, find)
        _check_position(state["batches"], device)
        return state, loads(description, device) if description else None
    except Error:
        raise
    except Exception as error:
        raise Error(f"the snapshot's state cannot be read ({error!r})", "DATA_LOSS") from error
