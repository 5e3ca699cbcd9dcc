"""The dicts, lists, arrays and plain objects inside `extra`, to which the script may refer itself.

A commit stores their contents. A successor loads those into its own containers, except where the
job had put another container in the place of the first.
"""

import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from gpumemd._resume import trees

Path = tuple[Any, ...]

_PICKLING = ("__new__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
_ATOMS = frozenset((type(None), bool, int, float, str, bytes))


def is_plain_object(value: object) -> bool:
    """Whether its pickle is just its attributes."""
    kind = type(value)
    is_usual = (getattr(kind, name, None) is getattr(object, name, None) for name in _PICKLING)
    if not all(is_usual) or getattr(kind, "__slots__", None):
        return kind is types.SimpleNamespace
    return hasattr(value, "__dict__")


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array_interface__") and hasattr(type(value), "__setitem__")


def _members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Its keys and items, or None if it has none that can be reached."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    return vars(value).items() if is_plain_object(value) else None


def _member(value: Any, key: Any) -> Any:
    if isinstance(value, list | tuple | deque):
        return trees.item_at(value, key) if isinstance(key, int) else None
    return (value if isinstance(value, dict) else getattr(value, "__dict__", {})).get(key)


def walk(root: Any, is_closed: Callable[[Any], bool]) -> Iterator[tuple[Path, Path, Any]]:
    """Yields what `root` holds at any depth, and each container before its members.

    Each comes with its keys, and with a path in which a position stands for any key but a string
    or a number. Nothing is opened twice, and nothing of which `is_closed` is true.
    """
    return _visit(root, (), (), is_closed, set())


def _visit(
    value: Any, keys: Path, path: Path, is_closed: Callable[[Any], bool], opened: set[int]
) -> Iterator[tuple[Path, Path, Any]]:
    if id(value) in opened or (members := _members(value)) is None:
        return
    opened.add(id(value))
    for position, (key, item) in enumerate(members):
        if type(item) not in _ATOMS:
            label = key if type(key) in (str, int) else f"#{position}"
            yield (*keys, key), (*path, label), item
            if not is_closed(item):
                yield from _visit(item, (*keys, key), (*path, label), is_closed, opened)


class Containers:
    """Those that `roots` holds when this is made. It keeps none of them alive."""

    def __init__(self, roots: dict[str, Any], is_closed: Callable[[Any], bool]) -> None:
        self._roots = roots
        self._first = [
            (keys, path, id(item))
            for keys, path, item in walk(roots, is_closed)
            if not is_closed(item) and _is_fillable(item)
        ]
        self._is_closed = is_closed

    def present(self) -> Iterator[Any]:
        """What the roots hold now, at any depth."""
        found = (item for _, _, item in walk(self._roots, self._is_closed))
        return (item for item in found if not self._is_closed(item))

    def replaced(self) -> list[Path]:
        """The paths that now lead to something else."""
        return [path for keys, path, first in self._first if id(_at(self._roots, keys)) != first]

    def load(self, stored: dict[str, Any], replaced: Collection[Path] | None) -> None:
        """Gives the roots the stored contents. `replaced` is the commit's, if it is known."""
        gone = set(replaced or ())
        homes: dict[int, tuple[Any, Any]] = {}
        for keys, path, _ in self._first:
            own, new = _at(self._roots, keys), _at(stored, keys)
            is_kept = len(path) == 1 or (replaced is not None and path not in gone)
            if is_kept and _fits(own, new):
                homes.setdefault(id(new), (own, new))
        loader = _Loader(homes, self._is_closed)
        self._roots.update({name: loader.settled(value) for name, value in stored.items()})


class _Loader:
    """`homes` has, by the id of a stored container, the script's own and the stored one."""

    def __init__(self, homes: dict[int, tuple[Any, Any]], is_closed: Callable[[Any], bool]) -> None:
        self._homes, self._is_closed = homes, is_closed
        self._done: dict[int, tuple[Any, Any]] = {}

    def settled(self, new: Any) -> Any:
        """The script's own container for it, or else itself, with its members settled."""
        if type(new) in _ATOMS or self._is_closed(new):
            return new
        if id(new) in self._done:
            return self._done[id(new)][0]
        home, _ = self._done[id(new)] = self._homes.get(id(new), (new, new))
        if (members := _members(new)) is None:
            if home is not new:
                _copy(home, new)
            return home
        before = list(members)
        items = [(key, self.settled(item)) for key, item in before]
        if home is new and all(a[1] is b[1] for a, b in zip(before, items, strict=True)):
            return new
        if isinstance(new, tuple):
            home = getattr(type(new), "_make", tuple)([item for _, item in items])
            self._done[id(new)] = home, new
        elif isinstance(new, list | deque):
            trees.refill(home, [item for _, item in items])
        else:
            trees.refill(home if isinstance(home, dict) else vars(home), dict(items))
        return home


def _at(value: Any, keys: Path) -> Any:
    for key in keys:
        value = _member(value, key)
    return value


def _is_fillable(value: object) -> bool:
    is_collection = isinstance(value, dict | list | deque | set | bytearray)
    return is_collection or _is_array(value) or is_plain_object(value)


def _fits(own: Any, new: Any) -> bool:
    if any(isinstance(own, kind) and isinstance(new, kind) for kind in (dict, list)):
        return True
    if type(own) is not type(new):
        return False
    if _is_array(own):
        return (own.shape, own.dtype) == (new.shape, new.dtype) and own.flags.writeable
    return True


def _copy(own: Any, new: Any) -> None:
    if _is_array(own):
        own[...] = new
    else:
        trees.refill(own, new)
