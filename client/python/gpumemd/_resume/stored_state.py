"""Reads the pickled state of a snapshot, which may have come from anywhere."""

import importlib
import io
import pickle
from functools import partial
from typing import Any

import torch

from gpumemd.errors import Error

# Starts the pickled state that each commit records.
FORMAT = b"gpumemd-python 1\n"

# None of these runs code that the file chooses.
_PLAIN_DATA = {
    "builtins": {"bytearray", "complex", "dict", "float", "frozenset", "int", "list", "range"}
    | {"set", "slice", "str", "tuple"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "numpy": {"dtype"},
    **{f"numpy.{core}.multiarray": {"scalar"} for core in ("core", "_core")},
    **{f"numpy.{core}.numeric": {"_frombuffer"} for core in ("core", "_core")},
    "torch": {"Size", "device"},
    "torch._utils": {"_rebuild_parameter", "_rebuild_tensor_v2", "_rebuild_tensor_v3"},
}


def _load_storage(device: torch.device, stored: bytes) -> Any:
    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device.type == "cpu" else storage.cuda(device.index)

    return torch.load(io.BytesIO(stored), map_location=place, weights_only=True)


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


class _Unpickler(pickle.Unpickler):
    def __init__(self, stored: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(stored))
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return partial(_load_storage, self._device)  # PyTorch's own would unpickle freely.
        if (module, name) == (pickle.loads.__module__, "loads"):
            return partial(loads, device=self._device)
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


def loads(stored: bytes, device: torch.device) -> Any:
    """For any pickle that lies inside a commit's state, too."""
    return _Unpickler(stored, device).load()


def pickle_in(stored: bytes, whose: str) -> bytes:
    if not stored.startswith(FORMAT):
        raise Error(
            f"{whose} was not written by this version of the Python package; "
            "upgrade gpumemd, or pass fresh=True to start over"
        )
    return stored.removeprefix(FORMAT)


def load(stored: bytes, device: torch.device) -> Any:
    """A commit's state, with the pickles inside it made safe too."""
    try:
        state = loads(pickle_in(stored, "the snapshot's state"), device)
        workers = state["batches"]["worker_states"]
        for worker, nested in workers.items():  # A loader's worker unpickles these.
            workers[worker] = pickle.dumps(loads(nested, device))
    except Error:
        raise
    except Exception as error:
        raise Error(f"the snapshot's state cannot be read ({error!r})", "DATA_LOSS") from error
    return state
