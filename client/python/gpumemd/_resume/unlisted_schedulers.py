"""Notices a scheduler that drives a job's optimizer and was not given to resume."""

import gc
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler

from gpumemd.errors import Error

_DEPTH = 6
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor)


def _held_by(roots: list[Any]) -> set[int]:
    """The ids of these objects and of those near them, whose state they may save as their own."""
    seen = set(map(id, roots))
    for _ in range(_DEPTH):
        found = {id(each): each for each in gc.get_referents(*roots)}
        roots = [x for key, x in found.items() if key not in seen and not _is_a(x, _OPAQUE)]
        seen.update(found)
    return seen


def _is_a(item: object, kinds: type | tuple[type, ...]) -> bool:
    """Unlike isinstance, it runs no code of a proxy's."""
    return issubclass(type(item), kinds)


class UnlistedSchedulers:
    """Those that exist when the job starts. One that is made later can start from `run.step`."""

    def __init__(self, optimizers: Iterable[Any], extra: Iterable[Any]) -> None:
        own, listed = list(optimizers), list(extra)
        driven = {id(vars(x).get("optimizer")) for x in listed if _is_a(x, LRScheduler)}
        # The search is slow, so it is made only for an optimizer that a scheduler has marked.
        suspects = {
            id(each)
            for each in own
            if id(each) not in driven and any("initial_lr" in g for g in each.param_groups)
        }
        self._epochs: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        if not suspects:
            return
        held = _held_by(own + listed)
        for each in gc.get_objects():
            # ExponentialLR needs only the last rate, which the job has.
            if not _is_a(each, LRScheduler) or type(each) is ExponentialLR:
                continue
            if id(vars(each).get("optimizer")) in suspects and id(each) not in held:
                self._epochs[each] = vars(each).get("last_epoch")

    def check_commit(self) -> None:
        for scheduler, epoch in self._epochs.items() if self._epochs else ():
            if vars(scheduler).get("last_epoch") != epoch:
                raise Error(
                    f"a {type(scheduler).__name__} that resume was not given sets the learning "
                    "rate, so a successor would start its schedule again; pass "
                    "extra={'scheduler': scheduler}, with fresh=True if the job has steps already. "
                    "Or build it after gpumemd.resume, with a last_epoch that follows from run.step"
                )
