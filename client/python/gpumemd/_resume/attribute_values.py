"""Which values of a module's attributes are data, and how a commit stores them.

A stored value names no class, so a snapshot that has it can be read without running code. It is an
atom, or a pair of a kind and its contents. Its tensors are kept apart, by name.
"""

import collections
import enum
import sys
from collections.abc import Mapping
from typing import Any

import torch

from gpumemd._resume import generators, joiner, storages, trees
from gpumemd._resume.joiner import Joiner

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size))

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_DICTS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
# A list of more tensors than this is stored as one.
_FEW_TENSORS = 4


class NotDataError(Exception):
    """The value has a part that cannot be stored, such as a function or an open file."""


def is_key(key: object) -> bool:
    """Whether it can name a place in every process."""
    return type(key) in ATOMS or (type(key) is tuple and all(map(is_key, key)))


def is_array(value: object) -> bool:
    """Whether it is a NumPy array or scalar of numbers."""
    numpy: Any = sys.modules.get("numpy")
    is_numpys = numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))
    return bool(is_numpys) and not value.dtype.hasobject  # type: ignore[attr-defined]


def is_tensor(value: object, device: torch.device) -> bool:
    """Whether it is a plain tensor that a job on that device can hold."""
    if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
        return False
    is_near = value.is_cpu or value.device == device
    if not (is_near and trees.fits_table(value) and torch._C._has_storage(value)):
        return False
    try:
        # FSDP2 frees the memory of a gathered weight, under any view of it.
        return bool(value.data_ptr() and value.untyped_storage().nbytes()) or not value.numel()
    except RuntimeError:  # It is an output of torch.compile's CUDA graph, which has run again.
        return False


class Encoder:
    """`tensors` has those of the values that it has encoded since `start`."""

    def __init__(self, device: torch.device, joins: bool = True) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._device, self._joins = device, joins
        self._joiners: dict[str, Joiner] = {}
        self._last_joiners: dict[str, Joiner] = {}

    def start(self) -> None:
        self.tensors, self._joiners, self._last_joiners = {}, {}, self._joiners

    def encode(self, value: Any, name: str, in_place: bool = False) -> Any:
        """With `in_place`, the result is for `fill`, which needs only a container's items."""
        count = len(self.tensors)
        try:
            if in_place and generators.is_generator(value):
                return "generator", generators.get_state(value)
            if in_place and isinstance(value, dict):
                value = dict(value)
            return self._encode(value, name)
        except (NotDataError, RecursionError):  # A container may hold itself.
            while len(self.tensors) > count:
                self.tensors.popitem()
            raise NotDataError from None

    def _encode(self, value: Any, name: str) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if is_tensor(value, self._device):
            return "tensor", self._add(value if value.is_leaf else value.detach(), name)
        if kind is list and self._joins and (joined := self._join(value, name)) is not None:
            return "joined", joined
        if kind is list and self._joins and (keys := _shared_keys(value)):
            columns = [(f"{name}.{key}", [row[key] for row in value]) for key in keys]
            encoded = tuple(self._encode(column, label) for label, column in columns)
            return "rows", (type(value[0]).__name__, keys, encoded)
        if _SEQUENCES.get(kind.__name__) is kind:
            return kind.__name__, self._items(value, name)
        if kind is collections.deque:
            return "deque", (self._items(value, name), value.maxlen)
        if _DICTS.get(kind.__name__) is kind and all(map(is_key, value)):
            factory = getattr(value, "default_factory", None)
            if factory is None or factory in _FACTORIES.values():
                items = self._items(value.values(), name)
                return kind.__name__, (tuple(value), items, factory and factory.__name__)
        if is_array(value):
            return "array", value
        if isinstance(value, enum.Enum):
            return "enum", value.name
        if generators.is_plain_generator(value):
            return "generator", generators.get_state(value)
        raise NotDataError

    def _items(self, items: Any, name: str) -> tuple[Any, ...]:
        if ATOMS.issuperset(map(type, items)):
            return tuple(items)
        return tuple(self._encode(item, f"{name}.{index}") for index, item in enumerate(items))

    def _add(self, tensor: torch.Tensor, name: str) -> str:
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return name

    def _join(self, items: list[Any], name: str) -> tuple[str, joiner.Shapes] | None:
        if len(items) <= _FEW_TENSORS or not is_tensor(items[0], self._device):
            return None
        self._joiners[name] = self._last_joiners.get(name) or Joiner()
        joined = self._joiners[name].join(items)
        return joined and (self._add(joined[0], name), joined[1])


def _shared_keys(rows: list[Any]) -> tuple[Any, ...]:
    """Those of a long list of dicts or tuples that are alike and hold tensors.

    Such a list is stored by columns, since each of those can be joined.
    """
    kind = type(rows[0]) if len(rows) > _FEW_TENSORS else None
    if kind not in (dict, list, tuple) or set(map(type, rows)) != {kind}:
        return ()
    if len(set(map(tuple if kind is dict else len, rows))) > 1 or not trees.holds_tensor(rows[0]):
        return ()
    keys = tuple(rows[0] if kind is dict else range(len(rows[0])))
    return keys if all(map(is_key, keys)) else ()


def decode(stored: Any, tensors: Mapping[str, torch.Tensor], own: object = None) -> Any:
    """`own` is the value that it replaces, which alone can tell the class of an enum's member."""
    if type(stored) is not tuple:
        return stored
    kind, contents = stored
    if kind == "tensor":
        return tensors[contents]
    if kind == "joined":
        return joiner.split(tensors[contents[0]], contents[1])
    if kind == "rows":
        name, keys, columns = contents
        rows = zip(*(decode(column, tensors) for column in columns), strict=True)
        if name == "dict":
            return [dict(zip(keys, row, strict=True)) for row in rows]
        return list(map(_SEQUENCES[name], rows))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(item, tensors) for item in contents)
    if kind == "deque":
        return collections.deque((decode(item, tensors) for item in contents[0]), contents[1])
    if kind in _DICTS:
        keys, items, factory = contents
        result = _DICTS[kind]() if factory is None else _DICTS[kind](_FACTORIES[factory])
        for key, item in zip(keys, items, strict=True):
            result[key] = decode(item, tensors)
        return result
    if kind == "array":
        return contents.copy()
    if kind == "generator":
        return generators.from_state(contents)
    if isinstance(own, enum.Enum) and contents in type(own).__members__:
        return type(own)[contents]
    raise NotDataError


def fill(own: Any, stored: Any, tensors: Mapping[str, torch.Tensor]) -> bool:
    """Gives the script's object the stored contents. Returns False if they do not fit it."""
    if stored[0] == "generator":
        if fits := generators.is_generator(own):
            generators.set_state(own, stored[1])
        return fits
    new = decode(stored, tensors)
    if isinstance(new, torch.Tensor) or is_array(new):
        if not have_one_layout(own, new):
            return False
        if not isinstance(new, torch.Tensor):
            own[...] = new
        elif own is not new:
            storages.copy_values(own, new)
    elif isinstance(own, type(new)):
        trees.refill(own, new)
    else:
        return False
    return True


def have_one_layout(a: Any, b: Any) -> bool:
    """Whether they are tensors, or arrays, of one dtype and shape."""
    are_alike = all(isinstance(each, torch.Tensor) for each in (a, b)) or type(a) is type(b)
    return are_alike and (a.dtype, a.shape) == (b.dtype, b.shape)
