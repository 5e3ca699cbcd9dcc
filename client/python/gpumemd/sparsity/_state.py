"""Finds what an object holds, and undoes what a forward does to it."""

import contextlib
import types
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

_CONTAINERS = (list, dict, set, deque)
_ATOMS = frozenset((type(None), bool, int, float, str, bytes))
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
# Their objects belong to the whole process or to other threads.
_SHARED = ("asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading")


def _slots(value: object) -> dict[Any, Any]:
    """The descriptors of its filled `__slots__`, with their values."""
    filled = {}
    for base in type(value).__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    filled[slot] = slot.__get__(value)
    return filled


def reachable(root: object, skipped: tuple[type, ...] = ()) -> Iterator[Any]:
    """Once each, `root` and all that it holds in containers and attributes, at any depth."""
    pending: list[Any] = [root]
    seen = set()
    for value in pending:
        kind = type(value)
        if kind in _ATOMS or id(value) in seen or issubclass(kind, _CODE + skipped):
            continue
        seen.add(id(value))
        if str(kind.__module__).partition(".")[0] in _SHARED:
            continue
        yield value
        if issubclass(kind, torch.Tensor):
            continue
        if issubclass(kind, dict):
            pending += dict.values(value)
        elif issubclass(kind, (tuple, *_CONTAINERS)):
            pending += value
        if kind not in _CONTAINERS:
            pending += [vars(value)] if kind.__dictoffset__ else []
            pending += _slots(value).values()


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: Any, items: list[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(items) // 2
        for key, value in zip(items[:half], items[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


class _Backups(TorchFunctionMode):
    """Copies a watched tensor when it is first used, since it may be changed in place."""

    def __init__(self, watched: set[int]) -> None:
        self._watched = watched
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in _pytree.tree_leaves((args, kwargs)):
            if id(x) in self._watched:
                self._watched.remove(id(x))
                if x.layout == torch.strided and not (x.is_meta or x.is_nested):
                    self._copies.append((x.detach(), x.detach().clone()))
        return func(*args, **(kwargs or {}))

    def restore(self) -> None:
        for tensor, copy in reversed(self._copies):
            if tensor.is_contiguous() or 0 not in tensor.stride():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(copy)


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Undoes what a forward leaves in the model, such as an activation, a count or a mode."""
    held = list(reachable(model))
    contents = [(x, _items(x)) for x in held if issubclass(type(x), _CONTAINERS)]
    slots = [(x, _slots(x)) for x in held if hasattr(type(x), "__slots__")]
    backups = _Backups({id(x) for x in held if type(x) is torch.Tensor})
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings(), backups:
            warnings.simplefilter("ignore")
            yield
    finally:
        backups.restore()
        for container, items in contents:
            _refill(container, items)
        for holder, filled in slots:
            for slot in _slots(holder).keys() - filled.keys():
                slot.__delete__(holder)
            for slot, value in filled.items():
                if _slots(holder).get(slot, holder) is not value:
                    slot.__set__(holder, value)
