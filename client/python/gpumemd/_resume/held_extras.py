"""Remembers the state in a successor's `extra`, to undo what changes before its loop goes on.

The values of tensors are left to held_tensors.py.
"""

import copy
import io
import operator
import pickle
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from gpumemd._resume import attribute_values, containers, generators, trees
from gpumemd._resume.containers import Path
from gpumemd._resume.extras import ATTRIBUTES, Extras

_PLAIN = frozenset((type(None), bool, int, float, str))
# Each commit stores the untouched values once more, so only that many are followed.
_MOST_PLAIN_VALUES = 256


def read_states(extras: Extras, skipped: Collection[str]) -> dict[str, Any]:
    names = (name for name in extras.access if name != ATTRIBUTES and name not in skipped)
    return {name: extras.access[name].read() for name in names}


def plain_values(extras: Extras, states: Mapping[str, Any]) -> dict[Path, Any]:
    """The numbers and texts that the dicts of `extra` and those states have, outermost first.

    A short list of such values counts as one, and is given as a tuple.
    """
    is_drawn = {name for name, item in extras.objects.items() if generators.is_generator(item)}
    roots = {**extras.trees, **{k: v for k, v in states.items() if k not in is_drawn}}
    found: dict[Path, Any] = {}
    waiting: deque[tuple[Path, Any]] = deque([((), roots)])
    seen = set()
    while waiting:
        path, holder = waiting.popleft()
        for key, value in holder.items() if len(holder) <= _MOST_PLAIN_VALUES else ():
            if type(key) not in _PLAIN:
                continue
            if _is_plain(value) and len(found) < _MOST_PLAIN_VALUES:
                found[(*path, key)] = tuple(value) if type(value) is list else value
            elif (members := _dict_of(value)) is not None and id(members) not in seen:
                seen.add(id(members))
                waiting.append(((*path, key), members))
    return found


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return len(value) <= _MOST_PLAIN_VALUES and _PLAIN.issuperset(map(type, value))
    return type(value) in _PLAIN


def _dict_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    is_plain = type(value) not in _PLAIN and not hasattr(type(value), "state_dict")
    return vars(value) if is_plain and containers.is_plain_object(value) else None


def _assign(root: Any, path: Path, value: Any) -> None:
    for key in path[:-1]:
        root = (_dict_of(root) or {}).get(key)
    if (holder := _dict_of(root)) is None:
        return
    if type(value) is not tuple:
        holder[path[-1]] = value
    elif type(own := holder.get(path[-1])) is list:
        own[:] = value
    else:
        holder[path[-1]] = list(value)


class _Frozen:
    """A deep copy of a state, which still refers to its tensors and to the job's objects."""

    def __init__(self, state: Any, names: Mapping[int, str]) -> None:
        self._kept: list[Any] = []
        self._names = names
        file = io.BytesIO()
        pickler = pickle.Pickler(file)
        pickler.persistent_id = self._keep  # type: ignore[method-assign, assignment, unused-ignore]
        pickler.dump(state)
        self._pickled = file.getvalue()

    def _keep(self, value: Any) -> int | None:
        if id(value) not in self._names and not trees.fits_table(value):
            return None
        self._kept.append(value)
        return len(self._kept) - 1

    def is_like(self, other: "_Frozen") -> bool:
        return self._pickled == other._pickled and all(map(_is_same, self._kept, other._kept))

    def thaw(self) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(self._pickled))
        unpickler.persistent_load = self._kept.__getitem__  # type: ignore[method-assign, assignment, unused-ignore]
        return unpickler.load()


def _is_same(a: Any, b: Any) -> bool:
    """A state_dict may give an alias of a tensor, or a copy."""
    if a is b or not (type(a) is type(b) is torch.Tensor):
        return a is b
    is_alike = attribute_values.have_one_layout(a, b) and a.device == b.device
    return is_alike and (a.data_ptr() == b.data_ptr() or torch.equal(a, b))


def _contents(item: Any) -> Any:
    """A shallow copy."""
    if isinstance(item, dict):
        return dict(item)
    return list(item) if isinstance(item, list | deque) else copy.copy(item)


def _has(item: Any, contents: Any) -> bool:
    if attribute_values.is_array(item):
        return bool(item.tobytes() == contents.tobytes())
    if isinstance(item, set | bytearray):
        return bool(item == contents)
    if isinstance(item, dict):
        item, contents = [*item, *item.values()], [*contents, *contents.values()]
    return len(item) == len(contents) and all(map(operator.is_, item, contents))


def _fillable(extras: Extras) -> Iterator[Any]:
    for item in extras.containers.present():
        is_collection = isinstance(item, dict | list | deque | set | bytearray)
        if is_collection or attribute_values.is_array(item):
            yield item
        elif (members := _dict_of(item)) is not None:
            yield members


class HeldExtras:
    """`skipped` has the names of the objects whose state is not to be rewound."""

    def __init__(self, extras: Extras, skipped: Collection[str]) -> None:
        self._extras = extras
        self._containers = [(item, _contents(item)) for item in _fillable(extras)]
        states = read_states(extras, skipped).items()
        self._states = {name: _Frozen(state, extras.names) for name, state in states}

    def rewind(self, kept: Mapping[Path, Any]) -> None:
        """It leaves the values of `kept` in their places, and any key that a dict has gained."""
        extras = self._extras
        for item, contents in self._containers:
            if not _has(item, contents):
                if attribute_values.is_array(item):
                    item[...] = contents
                elif isinstance(item, dict):
                    trees.refill(item, contents | dict(item) | contents)
                else:
                    trees.refill(item, contents)
        for path, value in kept.items():
            _assign(extras.trees, path, value)
        for name, frozen in self._states.items():
            access = extras.access[name]
            if not frozen.is_like(_Frozen(access.read(), extras.names)):
                holder = {name: frozen.thaw()}
                for path, value in kept.items():
                    _assign(holder, path, value)
                access.write(holder[name])
