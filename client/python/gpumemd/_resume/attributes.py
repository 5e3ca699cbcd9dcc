"""Keeps the plain attributes of a model's modules that change as the job runs.

An attribute that the job has never changed is the script's own, so an edit to it takes effect. A
tensor is kept in any case, as a buffer is.
"""

import contextlib
import copy
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gpumemd._resume import attribute_values, cuda_graphs, storages
from gpumemd._resume.attribute_values import ATOMS, Encoder, NotDataError
from gpumemd._resume.attribute_watch import ABSENT, AttributeWatch, Path
from gpumemd._resume.ddp_hooks import HookStates
from gpumemd._resume.joiner import version_of

# How a stored value gets back: as a new value of its place, or as the contents of the object that
# the script has there. A steady value is a number or a text that the job has set only once, and
# outside its loop over batches.
_DELETED, _ASSIGNED, _STEADY, _FILLED, _CONSTANT = range(5)


class _Entry(NamedTuple):
    path: Path
    how: int
    value: Any


class _Restored(NamedTuple):
    """An entry as a successor got it, with a stamp that changes with the attribute."""

    entry: _Entry
    tensors: dict[str, torch.Tensor]
    stamp: object


def _name_of(path: Path) -> str:
    """As in a state dict."""
    return str(path[0]) + ".".join(map(str, path[1:]))


class Attributes:
    """`modules` is as from modules.of_job."""

    def __init__(
        self, modules: Sequence[tuple[str | None, torch.nn.Module]], device: torch.device
    ) -> None:
        self._device = device
        self.hooks = HookStates(module for _, module in modules)
        named = {prefix: module for prefix, module in modules if prefix is not None}
        self._watch = AttributeWatch(named | self.hooks.stand_ins, device)
        self._encoder = Encoder(device)
        self._steady: dict[Path, Any] = {}
        self._restored: list[_Restored] = []
        # A snapshot of another number of ranks has rank 0's, which may not suit this rank.
        self.takes_constants = True

    def read(self) -> dict[str, Any]:
        watch, entries = self._watch, []
        self.hooks.read()
        watch.look()
        self._encoder.start()
        kinds = (_ASSIGNED, watch.assigned), (_FILLED, watch.filled), (_CONSTANT, watch.constants)
        for how, paths in kinds:
            for path in paths:
                # A value that has ceased to be data starts as the successor built it.
                with contextlib.suppress(NotDataError):
                    entries.append(tuple(self._entry(path, how, self._encoder)))
        # In tuples, which a commit does not search for tensors.
        return {"entries": tuple(entries), "tensors": self._encoder.tensors}

    def note_loop(self) -> None:
        """Call it as a loop over batches begins."""
        known = set(self._watch.assigned)
        self._watch.look()
        for path in self._watch.assigned.keys() - known:
            if type(value := self._value(path, _ASSIGNED)) in ATOMS:
                self._steady[path] = value

    def _value(self, path: Path, how: int) -> Any:
        objects = self._watch.objects
        return objects[path] if how >= _FILLED else objects[path[:-1]].get(path[-1], ABSENT)

    def _entry(self, path: Path, how: int, encoder: Encoder) -> _Entry:
        if (value := self._value(path, how)) is ABSENT:
            return _Entry(path, _DELETED, None)
        if how < _FILLED and type(value) in ATOMS:
            if self._steady.get(path, ABSENT) != value:
                self._steady.pop(path, None)
            return _Entry(path, _STEADY if path in self._steady else _ASSIGNED, value)
        return _Entry(path, how, encoder.encode(value, _name_of(path), in_place=how >= _FILLED))

    def write(self, state: Mapping[str, Any]) -> None:
        watch = self._watch
        self.hooks.read()
        for stored in state["entries"]:
            self._load(_Entry(*stored), state["tensors"])
        self.hooks.write()
        watch.mark_again()
        self.hold()

    def hold(self) -> None:
        """Copies the stored attributes as they are now, for `rewind`. A commit drops the copies."""
        watch, self._restored = self._watch, []
        paths = dict.fromkeys(watch.assigned, _ASSIGNED) | dict.fromkeys(watch.filled, _FILLED)
        for path, how in paths.items():
            with contextlib.suppress(NotDataError):
                entry, tensors = self._take(path, how)
                copies = {name: each.detach().clone() for name, each in tensors.items()}
                self._restored.append(
                    _Restored(copy.deepcopy(entry), copies, _stamp(entry, tensors))
                )

    def _take(self, path: Path, how: int) -> tuple[_Entry, dict[str, torch.Tensor]]:
        encoder = Encoder(self._device, joins=False)
        return self._entry(path, max(how, _ASSIGNED), encoder), encoder.tensors

    def _load(self, entry: _Entry, tensors: Mapping[str, torch.Tensor]) -> None:
        """It passes over a value for which the script has no place any more."""
        watch, (path, how, value) = self._watch, entry
        holder = watch.objects.get(path[:-1])
        with contextlib.suppress(NotDataError):
            own = watch.objects.get(path)
            if how == _CONSTANT:
                if self.takes_constants:  # One of another shape is an edit, and stays.
                    attribute_values.fill(own, value, tensors)
                return
            if how == _FILLED and own is not None and attribute_values.fill(own, value, tensors):
                watch.note_filled(path)
                return
            if not isinstance(holder, dict):
                return
            if how == _DELETED:
                holder.pop(path[-1], None)
            else:
                holder[path[-1]] = attribute_values.decode(value, tensors, holder.get(path[-1]))
            watch.note_assigned(path)
            if how == _STEADY:
                self._steady[path] = value

    def _changed_since_restore(self) -> list[_Restored]:
        changed = []
        for each in self._restored:
            try:
                if _stamp(*self._take(*each.entry[:2])) != each.stamp:
                    changed.append(each)
            except NotDataError:
                changed.append(each)
            except KeyError:  # What held it has been replaced.
                pass
        return changed

    def possible_edits(self) -> list[tuple[str, Any, Any]]:
        """The steady attributes that the script has set anew since `hold`, with both values."""
        return [
            (_name_of(path), value, self._value(path, how))
            for (path, how, value), _, _ in self._changed_since_restore()
            if how == _STEADY
        ]

    def rewind(self, keeps_edits: bool = False) -> None:
        """Undoes what has been done since `hold` by code that the job had run already."""
        for entry, tensors, _ in self._changed_since_restore():
            if keeps_edits and entry.how == _STEADY:
                continue
            if not (cuda_graphs.exist(self._device) and self._load_in_place(entry, tensors)):
                self._load(entry, tensors)
        self._restored = []

    def _load_in_place(self, entry: _Entry, tensors: Mapping[str, torch.Tensor]) -> bool:
        """A CUDA graph that the script has just captured will go on using the present tensors."""
        try:
            _, own = self._take(entry.path, entry.how)
        except (NotDataError, KeyError):
            return False
        if own.keys() != tensors.keys() or not all(
            attribute_values.have_one_layout(own[name], tensors[name]) for name in own
        ):
            return False
        for name, tensor in own.items():
            storages.copy_values(tensor, tensors[name])
        self._load(entry, own)
        return True

    def note_commit(self) -> None:
        self._restored = []

    def release(self) -> None:
        """Lets go of the script's values."""
        self._watch, self._encoder = AttributeWatch({}, self._device), Encoder(self._device)
        self.hooks, self._restored = HookStates(()), []


def _stamp(entry: _Entry, tensors: Mapping[str, torch.Tensor]) -> object:
    versions = [(each.data_ptr(), version_of(each)) for each in tensors.values()]
    return entry.how == _DELETED, pickle.dumps(entry.value), versions
