"""What one epoch leaves in a sampler or a stream for the next.

A successor that reads an epoch again from its start needs these objects as they were then. Their
script builds them as they were before the first epoch, and `extra` makes them as they were at the
commit, from where they would skip the consumed batches a second time.
"""

import copy
import pickle
from array import array
from collections.abc import Collection, Iterable
from typing import Any

import torch

from gpumemd._resume import generators, parts, stored_state

_NOTHING = object()
_NUMBERS = (bool, int, float, type(None))
# The order of a longer list would make every commit slow.
_LONGEST_LIST = 1 << 16


def _is_array(value: Any) -> bool:
    """Whether it is a row of integers on the host, in NumPy or PyTorch."""
    is_numpys = type(value).__module__ == "numpy" and type(value).__name__ == "ndarray"
    if not (is_numpys or (type(value) is torch.Tensor and value.is_cpu)):
        return False
    return value.ndim == 1 and "int" in str(value.dtype)


def _keys(value: Any) -> list[int]:
    """What tells the items of a list or an array apart."""
    return list(map(id, value)) if type(value) is list else value.tolist()


def _has_order(value: Any) -> bool:
    return (type(value) is list or _is_array(value)) and len(value) <= _LONGEST_LIST


class Attributes:
    """What iterating over an object changes: numbers, orders, and generators that it makes."""

    def __init__(self, item: object) -> None:
        self._members: dict[str, Any] = getattr(item, "__dict__", {})
        # The loader's source and its workers keep the states of these.
        self._generators = {k for k, v in self._members.items() if generators.is_generator(v)}
        self._objects = self._names_of_objects()
        self._built = self._read()
        self._at_start = self._built
        self._changing: set[str] = set()

    def _read(self) -> dict[str, Any]:
        found = {}
        for name, value in self._members.items():
            if _has_order(value):
                found[name] = value.clone() if isinstance(value, torch.Tensor) else value.copy()
            elif type(value) in _NUMBERS or (
                name not in self._generators and generators.is_plain_generator(value)
            ):
                found[name] = value
        return found

    def _names_of_objects(self) -> set[str]:
        """The members that `restore` could not make."""
        return {
            name
            for name, value in self._members.items()
            if type(value) not in _NUMBERS and not generators.is_plain_generator(value)
            if type(value) not in (list, dict) or value
        }

    def begin_epoch(self) -> None:
        self._at_start = self._read()

    def end_epoch(self) -> None:
        for name, value in self._read().items():
            if not _are_same(value, self._at_start.get(name)):
                self._changing.add(name)

    def capture(self) -> dict[str, Any]:
        """A generator is a tuple of its state. An order is bytes: each item's index at first."""
        captured: dict[str, Any] = {}
        is_lazy = self._changing and self._names_of_objects() - self._objects
        for name in self._changing:
            value: Any = self._members.get(name, _NOTHING)
            built: Any = self._built.get(name)
            if is_lazy and (built is None or type(built) is bool):
                continue  # It may say that files are open, which in a successor they are not.
            if type(value) in _NUMBERS:
                captured[name] = value
            elif generators.is_plain_generator(value):
                captured[name] = (generators.get_state(value),)
            elif _has_order(value) and type(value) is type(built) and len(value) == len(built):
                index_of, keys = {key: n for n, key in enumerate(_keys(built))}, _keys(value)
                if all(key in index_of for key in keys):
                    captured[name] = array("H", map(index_of.__getitem__, keys)).tobytes()
        return captured

    def undo(self) -> None:
        """Makes what has been seen to change as it was at first."""
        for name in self._changing:
            if name in self._built:
                self._members[name] = copy.copy(self._built[name])
            else:
                self._members.pop(name, None)

    def restore(self, captured: dict[str, Any]) -> None:
        self._changing.update(captured)
        for name, value in captured.items():
            built: Any = self._built.get(name)
            if isinstance(value, tuple):
                self._members[name] = generators.from_state(value[0])
            elif not isinstance(value, bytes):
                self._members[name] = value
            elif _has_order(built) and len(order := array("H", value).tolist()) == len(built):
                if type(built) is list:
                    self._members[name][:] = [built[index] for index in order]
                else:
                    self._members[name] = built[order]


def _are_same(a: Any, b: Any) -> bool:
    if _has_order(a) or _has_order(b):
        return type(a) is type(b) and _keys(a) == _keys(b)
    return bool(a == b)


def _state_for_new_epoch(item: Any) -> Any:
    """Hugging Face and torchdata take an empty state to mean that an epoch starts afresh."""
    takes_empty = parts.is_hugging_face_stream(item) or parts.is_stateful_loader(item)
    return {} if takes_empty and not parts.has_unread_iterator(item) else item.state_dict()


def _load_for_new_epoch(item: Any, state: Any) -> None:
    if parts.is_stateful_loader(item) and not state:
        parts.start_from(item, None)
        return
    item.load_state_dict(copy.deepcopy(state))
    # The state may be that of the last epoch's end, which the item would first finish.
    if state and next(iter(item), _NOTHING) is not _NOTHING:
        item.load_state_dict(state)


class Carry:
    """Follows some of a loader's parts. `in_extra` has the ids of the objects in `extra`."""

    def __init__(self, items: Iterable[Any], in_extra: Collection[int]) -> None:
        self._attributes: dict[str, Attributes] = {}
        self._in_extra: dict[str, Any] = {}
        for index, item in enumerate(items):
            name = f"{index} {type(item).__name__}"
            if id(item) in in_extra and hasattr(item, "load_state_dict"):
                self._in_extra[name] = item
            elif not parts.is_stateful_loader(item):
                self._attributes[name] = Attributes(item)
        # Those in `extra` whose state counts the batches read. Any other state, such as a
        # sampler's weights, stays as `extra` restores it.
        self._counting: set[str] = set()
        self._before_first_batch: dict[str, bytes] = {}
        # What `capture` has returned, with each state pickled by itself.
        self._states: dict[str, bytes] = {}

    def begin_epoch(self, is_restored: bool) -> None:
        for attributes in self._attributes.values():
            attributes.begin_epoch()
        self._before_first_batch = self._read_states()
        if not is_restored:
            self._states = self._before_first_batch

    def _read_states(self) -> dict[str, bytes]:
        items = self._in_extra.items()
        return {name: stored_state.dumps_data(_state_for_new_epoch(item)) for name, item in items}

    def note_first_batch(self, captured: bytes | None) -> bytes | None:
        """Returns what `capture` gave as the epoch began, with the states that count batches."""
        if not self._in_extra:
            return captured
        for name, item in self._in_extra.items():
            if stored_state.dumps_data(item.state_dict()) != self._before_first_batch[name]:
                self._counting.add(name)
        return self._pickled({} if captured is None else pickle.loads(captured)[0])

    def end_epoch(self) -> None:
        for attributes in self._attributes.values():
            attributes.end_epoch()
        self._states = self._read_states()

    def capture(self) -> bytes | None:
        values = {name: attributes.capture() for name, attributes in self._attributes.items()}
        return self._pickled({name: each for name, each in values.items() if each})

    def _pickled(self, values: dict[str, Any]) -> bytes | None:
        states = {name: pickle.loads(self._states[name]) for name in self._counting}
        return stored_state.dumps_data((values, states)) if values or states else None

    def restore(self, captured: bytes | None) -> None:
        stored: Any = ({}, {}) if captured is None else pickle.loads(captured)
        values, states = stored
        for name in values.keys() & self._attributes.keys():
            self._attributes[name].restore(values[name])
        self._states = self._read_states()
        for name, item in self._in_extra.items():
            # Format 1 has recorded nothing, and these two need nothing but an empty state.
            if parts.is_hugging_face_stream(item) or parts.is_stateful_loader(item):
                states.setdefault(name, {})
            if name in states:
                self._counting.add(name)
                self._states[name] = stored_state.dumps_data(states[name])
                _load_for_new_epoch(item, states[name])
