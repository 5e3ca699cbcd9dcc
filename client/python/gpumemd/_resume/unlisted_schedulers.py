"""Looks after the schedulers that drive a job's optimizers and are not in `extra`.

One that exists when the job starts is refused, since the script can list it. One that the script
builds later cannot be listed, so each commit records how far it has come. A successor's must have
come as far before it is used.
"""

import copy
import gc
import pickle
import types
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler

from gpumemd._resume import optimizers, schedules, script_settings, trees
from gpumemd._resume.settings import EditError
from gpumemd.errors import Error

_DEPTH = 6
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor)
# These differ between a scheduler that has stepped to a position and one that was built there.
_BOOKKEEPING = ("_step_count", "_is_initial", "_get_lr_called_within_step")
_RATES = ("_last_lr", "base_lrs")

# A scheduler's optimizer and class, and its attributes that are no settings.
Progress = tuple[str, dict[str, Any]]

_open: weakref.WeakSet["UnlistedSchedulers"] = weakref.WeakSet()


class _OptimizerAttribute:
    """Sees each constructor of a PyTorch scheduler set `self.optimizer`.

    The attribute stays in the scheduler's own dict, and is missing wherever it was before.
    """

    def __get__(self, scheduler: Any, _kind: object = None) -> Any:
        if scheduler is None or "optimizer" not in scheduler.__dict__:
            raise AttributeError("the scheduler has no attribute 'optimizer'")
        return scheduler.__dict__["optimizer"]

    def __delete__(self, scheduler: Any) -> None:
        self.__get__(scheduler)
        del vars(scheduler)["optimizer"]

    def __set__(self, scheduler: Any, optimizer: Any) -> None:
        vars(scheduler)["optimizer"] = optimizer
        for each in list(_open):
            each.note_built(scheduler)


def _held_by(roots: Iterable[Any]) -> set[int]:
    """The ids of these objects and of those near them, whose state they may save as their own."""
    waiting = list(roots)
    seen = set(map(id, waiting))
    for _ in range(_DEPTH):
        found = {id(each): each for each in gc.get_referents(*waiting)}
        waiting = [x for key, x in found.items() if key not in seen and not _is_a(x, _OPAQUE)]
        seen.update(found)
    return seen


def _is_a(item: object, kinds: type | tuple[type, ...]) -> bool:
    """Unlike isinstance, it runs no code of a proxy's."""
    return issubclass(type(item), kinds)


def _progress_of(scheduler: Any) -> dict[str, Any]:
    skipped = {*schedules.setting_names(scheduler, is_loaded=True), *_BOOKKEEPING}
    # To pickle rates that are on a GPU, each commit would wait for it. The groups have them too.
    skipped.update(name for name in _RATES if trees.holds_tensor(vars(scheduler).get(name)))
    return {
        name: value
        for name, value in vars(scheduler).items()
        if name not in skipped and optimizers.is_data(value)
    }


def _numbers_of(scheduler: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(scheduler).items() if type(value) in (int, float)}


def _plain(value: Any) -> Any:
    """In a form that `==` can compare. A rate may be a tensor."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


class UnlistedSchedulers:
    """`given` has the optimizers as the script gave them, and `listed` the objects of `extra`."""

    def __init__(
        self,
        all_optimizers: Mapping[str, Any],
        given: Iterable[Any],
        listed: Iterable[Any],
        changed: str | None,
    ) -> None:
        self._optimizers, self._changed = all_optimizers, changed
        self._driven = [*all_optimizers.values(), *given]
        self._roots = [*all_optimizers.values(), *listed]
        self._listed: list[Any] = []
        # Those that the script had built before `resume`, with the numbers that they had.
        self._early: list[tuple[weakref.ref[Any], dict[str, Any]]] | None = None
        self._is_new_job = True
        # Those built since, in that order: not yet looked for in `extra`, and not found there.
        self._unsorted: list[weakref.ref[Any]] = []
        self._late: list[weakref.ref[Any]] = []
        # What a successor has found, until the script has built its schedulers again.
        self._stored: Sequence[Progress] = ()
        self._options: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def start(self, listed_schedulers: Iterable[Any]) -> None:
        self._listed = [x for s in listed_schedulers for _, x in schedules.with_inner_ones(s)]
        if not isinstance(vars(LRScheduler).get("optimizer"), _OptimizerAttribute):
            LRScheduler.optimizer = _OptimizerAttribute()  # type: ignore[assignment]
        _open.add(self)
        # A successor's script has passed this check before, so its start does not wait for it.
        if self._is_new_job:
            self._early = self._find_early()

    def _find_early(self) -> list[tuple[weakref.ref[Any], dict[str, Any]]]:
        known = [*self._listed, *(scheduler for _, scheduler in self._built_since())]
        found = list(filter(self._drives_job, _search(self._driven, known)))
        held = _held_by(self._roots) if found else set()
        return [(weakref.ref(x), _numbers_of(x)) for x in found if id(x) not in held]

    def stop(self) -> None:
        _open.discard(self)

    def _drives_job(self, scheduler: Any) -> bool:
        # ExponentialLR needs only the last rate, which the job has.
        return type(scheduler) is not ExponentialLR and self._label(scheduler) is not None

    def _label(self, scheduler: Any) -> str | None:
        return script_settings.label_of(schedules.optimizer_of(scheduler), self._optimizers)

    def note_built(self, scheduler: Any) -> None:
        is_known = any(each() is scheduler for each in (*self._unsorted, *self._late))
        if not is_known and self._drives_job(scheduler):
            self._unsorted.append(weakref.ref(scheduler))

    def _built_since(self) -> list[tuple[str, Any]]:
        """Those that are alive and unlisted, each with what a record calls it."""
        if self._unsorted:
            held = _held_by(self._roots)
            self._late += [each for each in self._unsorted if id(each()) not in held]
            self._unsorted = []
        alive = [scheduler for each in self._late if (scheduler := each()) is not None]
        self._late = list(map(weakref.ref, alive))
        return [(f"{type(x).__name__} of optimizer {self._label(x)}", x) for x in alive]

    def check_commit(self) -> None:
        self.check_successor()
        if self._early is None:
            self._early = self._find_early()
        is_first, self._is_new_job = self._is_new_job, False
        if is_first and self._early:
            gc.collect()  # One that a notebook has replaced may be left in a cycle.
        for reference, numbers in self._early:
            if (scheduler := reference()) is None:
                continue
            # It may first step at the end of an epoch, when the job has steps to lose.
            will_step = is_first and isinstance(scheduler, LRScheduler)
            will_step = will_step and not schedules.has_advanced(scheduler)
            if will_step or _numbers_of(scheduler) != numbers:
                self._is_new_job = is_first
                raise Error(
                    f"a {type(scheduler).__name__} that resume was not given sets the learning "
                    "rate, so a successor would start its schedule again; pass "
                    "extra={'scheduler': scheduler}, with fresh=True if the job has steps already"
                )

    def capture(self) -> list[Progress]:
        """For a commit's record."""
        if self._stored:
            return list(self._stored)
        if not (self._unsorted or self._late):
            return []
        return [(name, _progress_of(each)) for name, each in self._built_since()]

    def restore(self, stored: Sequence[Progress], has_steps: bool) -> None:
        """Call it once the optimizers have the job's state."""
        self._stored, self._is_new_job = stored, not has_steps
        groups = (group for each in self._optimizers.values() for group in each.param_groups)
        self._options = [(g, _options_of(g)) for g in groups] if stored else []

    def _pairs(self) -> list[tuple[str, dict[str, Any], Any]]:
        """Each stored progress, with the script's scheduler or None. The last built match first."""
        own, pairs = self._built_since(), []
        for name, progress in reversed(self._stored):
            index = max((i for i, each in enumerate(own) if each[0] == name), default=None)
            pairs.append((name, progress, None if index is None else own.pop(index)[1]))
        return pairs

    def rewind(self) -> None:
        """Gives the job's state to those that the script has built on its way back to the loop."""
        pairs = self._pairs() if self._stored else []
        if all(scheduler is not None for _, _, scheduler in pairs):
            self._load(pairs)

    def _load(self, pairs: Iterable[tuple[str, dict[str, Any], Any]]) -> None:
        for group, options in self._options:  # A constructor sets these.
            for name, value in options.items():
                if trees.fits_table(group.get(name)):
                    schedules.assign(group, name, value)
                else:
                    group[name] = value
        for _, progress, scheduler in pairs:
            vars(scheduler).update(progress)
            if "_last_lr" in vars(scheduler) and "_last_lr" not in progress:
                groups = scheduler.optimizer.param_groups
                scheduler._last_lr = [copy.deepcopy(group["lr"]) for group in groups]
        self._stored, self._options = (), []

    def check_successor(self) -> None:
        """Call it before the first update. A new scheduler may start a new phase, or be a slip."""
        if not self._stored:
            return
        pairs = self._pairs() if self._changed != "apply" else []
        for name, progress, scheduler in pairs:
            if scheduler is None and (schedules.position_in(progress) or 0) > 0:
                raise EditError(
                    f"the job has a {name} that is not in `extra`, and this script has not built "
                    'it again; build it before the loop goes on, or pass changed="apply" to go on '
                    "without it"
                )
        pairs = [pair for pair in pairs if pair[2] is not None]
        if self._changed == "keep" and pairs:
            self._load(pairs)
        has_rates = all(_plain(g.get("lr")) == _plain(was.get("lr")) for g, was in self._options)
        for name, progress, scheduler in pairs if self._stored else ():
            own = _progress_of(scheduler)
            if not has_rates or any(_plain(own.get(k)) != _plain(v) for k, v in progress.items()):
                raise EditError(
                    f"the script has built its {name} after gpumemd.resume, and it is not as the "
                    f"job left it, after {schedules.position_in(progress)} steps. Pass "
                    'changed="keep" to give it the stored state, or changed="apply" if it is meant '
                    "to start anew. In a new job, build it first and put it in `extra`"
                )
        self._stored, self._options = (), []


def _may_schedule(item: Any) -> bool:
    """Whether it is one of PyTorch's, or looks like a scheduler of another library or script."""
    if _is_a(item, LRScheduler):
        return True
    kind = type(item)
    is_object = kind.__dictoffset__ != 0 and kind.__weakrefoffset__ != 0
    is_ours = kind.__module__.startswith("gpumemd.")
    return (
        is_object and not is_ours and not _is_a(item, _OPAQUE) and schedules.unwrapped(item) is item
    )


def _options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    options = {k: v for k, v in group.items() if k != "params" and optimizers.is_data(v)}
    return pickle.loads(pickle.dumps(options))  # type: ignore[no-any-return]


def _search(driven: list[Any], known: list[Any]) -> list[Any]:
    """The schedulers that hold one of those optimizers, other than `known`."""
    skipped = {id(x) for each in (*driven, *known) for x in (each, vars(each))}
    holders = [x for x in gc.get_referrers(*driven) if id(x) not in skipped] if driven else []
    # An object holds its attributes itself or in a dict. A second pass over the heap takes some
    # time, so it is made only for a dict that may be a scheduler's.
    dicts = [
        each
        for each in holders
        if type(each) is dict and "__name__" not in each
        if any(type(value) in (int, float) for value in each.values())
    ]
    holders += gc.get_referrers(*dicts) if dicts else ()
    return list({id(x): x for x in holders if id(x) not in skipped and _may_schedule(x)}.values())
