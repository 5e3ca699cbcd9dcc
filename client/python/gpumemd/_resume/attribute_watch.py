"""Notices which plain attributes of a model's modules have changed since `resume`.

A *path* leads to a value in every process. It has a module's name, an attribute's name, and the
keys that lead on from there.
"""

import collections
import dataclasses
import enum
import operator
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler

from gpumemd import _torch_reader
from gpumemd._resume import attribute_values, containers, generators, parts, storages
from gpumemd._resume.attribute_values import ATOMS
from gpumemd._resume.joiner import version_of

Path = tuple[Any, ...]

ABSENT = object()
# It replaces a first value that need not be kept alive any more.
_CHANGED = object()

_PYTORCHS = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
_LIGHTNINGS = frozenset(
    {"_current_fx_name", "_metric_attributes", "_param_requires_grad_state", "_trainer"}
    | {"_example_input_array", "_hparams_initial", "_device", "_dtype"}
)
# Pruning, weight_norm and spectral_norm compute a weight before each forward pass, from
# parameters that have these endings.
_SOURCES = ("_orig", "_v")
_CODE = types.FunctionType, types.BuiltinFunctionType, enum.Enum, torch.device
_SEQUENCES = list, tuple, set, frozenset, collections.deque
# More than these is taken for a data set, of which each commit can afford only a quick look.
_MOST_ITEMS = 4096
_MOST_ARRAY_ITEMS = 1 << 16
_MOST_TENSOR_BYTES = 16 << 20


@dataclasses.dataclass(eq=False)
class _Holder:
    """A list, a dict, or an object's attributes, with the items that it had at first."""

    path: Path
    items: Any
    first: Any
    skipped: Collection[Any] = ()
    # The keys that have been given a value which is no data.
    lost: set[Any] = dataclasses.field(default_factory=set)


class AttributeWatch:
    """Call `look` before reading `assigned` and `filled`.

    Attributes:
        objects: What the script had at each path at first. An object stands as its attributes.
        assigned: The paths that have been given another value, or have been deleted.
        filled: The paths of the objects whose contents have changed, and of all generators.
        constants: The paths of tensors that count as filled, although they show no change. A write
            through `.data`, or by a CUDA graph, leaves no sign.
    """

    def __init__(self, modules: Mapping[str, torch.nn.Module], device: torch.device) -> None:
        self.objects: dict[Path, Any] = {}
        self.assigned: dict[Path, None] = {}
        self.filled: dict[Path, None] = {}
        self.constants: dict[Path, None] = {}
        self._device = device
        # One native call checks all quiet holders. The busy ones have changed before.
        self._quiet: list[_Holder] = []
        self._busy: list[_Holder] = []
        self._marks: dict[Path, object] = {}
        self._paths: dict[int, Path] = {}  # The first that leads to each container, by its id.
        self._shared: set[Path] = set()
        self._is_small: dict[int, bool] = {}
        self._modules = modules.values()
        self._registered: set[int] | None = None
        one_of_each = {type(module): module for module in modules.values()}
        lightnings = {kind for kind, each in one_of_each.items() if _is_lightning_module(each)}
        for name, module in modules.items():
            # The Lightning plug-in keeps the states of metrics itself.
            if not (lightnings and parts.is_a(module, "torchmetrics", "Metric")):
                skipped = _skipped_names(module, type(module) in lightnings)
                self._add_holder((name,), vars(module), skipped)
        self._set_quiet(self._quiet)

    def _add_holder(self, path: Path, items: Any, skipped: Collection[Any] = ()) -> None:
        self.objects[path] = items
        is_dict = isinstance(items, dict)
        first = {k: v for k, v in items.items() if k not in skipped} if is_dict else list(items)
        if not isinstance(items, tuple):
            self._quiet.append(_Holder(path, items, first, skipped))
        for key, value in first.items() if isinstance(first, dict) else enumerate(first):
            if type(value) not in ATOMS and attribute_values.is_key(key):
                self._add((*path, key), value)

    def _add(self, path: Path, value: Any) -> None:
        if type(value) is torch.Tensor:
            self._add_tensor(path, value)
        elif id(value) in self._paths:
            self._shared.add(self._paths[id(value)])
        elif generators.is_generator(value):
            self.objects[path], self.filled[path] = value, None
        elif isinstance(value, dict) or type(value) in _SEQUENCES:
            self._paths[id(value)] = path
            is_small = self._is_small_data(value, strictly=False)
            if is_small and isinstance(value, dict | list | tuple):
                self._add_holder(path, value)
            elif not isinstance(value, tuple | frozenset):
                self._add_marked(path, value)
        elif attribute_values.is_array(value) and value.flags.writeable:
            self._add_marked(path, value)
        elif _is_record(value) and self._is_small_data(value, strictly=True):
            self._paths[id(value)] = path
            self._add_holder(path, vars(value))

    def _add_tensor(self, path: Path, tensor: torch.Tensor) -> None:
        if not attribute_values.is_tensor(tensor, self._device) or self._is_registered(tensor):
            return
        self._add_marked(path, tensor)
        if tensor.nbytes <= _MOST_TENSOR_BYTES:
            self.constants[path] = None

    def _is_registered(self, tensor: torch.Tensor) -> bool:
        """Whether it is a view of a parameter or a buffer, which the job has anyway."""
        if self._registered is None:
            held = (t for m in self._modules for t in (*m.parameters(False), *m.buffers(False)))
            self._registered = {
                storages.identity(each.untyped_storage())
                for each in held
                if attribute_values.is_tensor(each, self._device)
            }
        return storages.identity(tensor.untyped_storage()) in self._registered

    def _add_marked(self, path: Path, value: Any) -> None:
        self.objects[path], self._marks[path] = value, _mark_of(value)

    def _is_small_data(self, root: Any, strictly: bool) -> bool:
        """`strictly` also asks that it holds nothing else, as a trainer or a logger does."""
        if id(root) not in self._is_small:
            self._is_small[id(root)] = _is_small_data(root, strictly)
        return self._is_small[id(root)]

    def _take_digest(self) -> int:
        # It has the items' addresses. No other object can get those, since `first` holds them.
        return _torch_reader.digest_contents(self._quiet_items, [], [])

    def _set_quiet(self, holders: list[_Holder]) -> None:
        self._quiet, self._quiet_items = holders, [holder.items for holder in holders]
        self._digest = self._take_digest()

    def look(self) -> None:
        if not self._digest or self._take_digest() != self._digest:
            self._wake([holder for holder in self._quiet if _has_changed(holder)])
        for holder in list(self._busy):
            self._note_changes(holder)
        marks = self._marks.items()
        for path in [path for path, mark in marks if _mark_of(self.objects[path]) != mark]:
            if path in self.objects:
                self.note_filled(path)

    def _wake(self, holders: list[_Holder]) -> None:
        self._busy += holders
        woken = set(holders)
        self._set_quiet([holder for holder in self._quiet if holder not in woken])

    def _note_changes(self, holder: _Holder) -> None:
        if not self._is_open(holder) or not _has_changed(holder):
            return
        if not holder.first or not isinstance(holder.first, dict):
            self.note_filled(holder.path)
            return
        new = {}
        for key in list(filter(attribute_values.is_key, _changed_keys(holder))):
            value = holder.items.get(key, ABSENT)
            if (*holder.path, key) in self.assigned:
                holder.first[key] = _CHANGED
            elif not _is_same_atom(value, holder.first.get(key, ABSENT)):
                new[key] = value
        lost = {key for key, value in new.items() if not self._can_store(value)}
        has_made_object = not lost <= holder.lost
        holder.lost |= lost
        for key in (key for key in new if key not in lost):
            # Such a flag says that this process has made a thing, which a successor lacks.
            if type(new[key]) is bool and (has_made_object or "hook" in str(key)):
                holder.skipped = {*holder.skipped, key}
            else:
                self.note_assigned((*holder.path, key))
                holder.first[key] = _CHANGED

    def _can_store(self, value: Any) -> bool:
        try:
            if value is not ABSENT:
                attribute_values.Encoder(self._device, joins=False).encode(value, "")
        except attribute_values.NotDataError:
            return False
        return True

    def note_assigned(self, path: Path) -> None:
        if path not in self.assigned:
            self.assigned[path] = None
            if path in self.objects:
                self._forget(path, keeps_root=False)

    def note_filled(self, path: Path) -> None:
        if path not in self.filled:
            self._marks.pop(path, None)
            self.constants.pop(path, None)
            self.filled[path] = None
            if isinstance(self.objects[path], dict | list):
                self._forget(path, keeps_root=True)

    def _forget(self, root: Path, keeps_root: bool) -> None:
        """Stops following what lay under a path, unless another path leads there too."""
        if not isinstance(self.objects[root], dict | list | tuple):
            for held in (self.objects, self.filled, self.constants, self._marks):
                held.pop(root, None)
            return
        size = len(root)
        shared = [path for path in self._shared if path[:size] == root]

        def is_gone(path: Path) -> bool:
            is_kept = any(path[: len(each)] == each for each in shared)
            return path[:size] == root and not is_kept and not (keeps_root and path == root)

        for held in (self.objects, self.filled, self.constants, self._marks):
            for path in list(filter(is_gone, held)):
                del held[path]
        for path in [path for path in self.assigned if path[:-1] not in self.objects]:
            del self.assigned[path]
        self._busy = [holder for holder in self._busy if self._is_open(holder)]
        self._quiet = [holder for holder in self._quiet if self._is_open(holder)]
        self._digest = 0  # The next look checks each of them.

    def _is_open(self, holder: _Holder) -> bool:
        """Whether its items are still followed one by one."""
        return holder.path in self.objects and holder.path not in self.filled

    def mark_again(self) -> None:
        """After a restore, which is no change of the script's."""
        self._marks = {path: _mark_of(self.objects[path]) for path in self._marks}


def _is_lightning_module(module: torch.nn.Module) -> bool:
    packages = "lightning", "pytorch_lightning"
    return any(parts.is_a(module, package, "LightningModule") for package in packages)


def _skipped_names(module: torch.nn.Module, is_lightnings: bool) -> Collection[str]:
    """The attributes in which a library keeps its own books."""
    own = vars(module).keys() - _PYTORCHS
    if type(module).__module__.startswith(("torch.", "gpumemd.")):
        skipped = {name for name in own if name.startswith("_")}
    else:
        skipped = {name for name in own if name.startswith(("_gpumemd", "_flat_weight"))}
        skipped |= _LIGHTNINGS if is_lightnings else set()
    for name, _ in module._parameters.items():
        if name.endswith(_SOURCES):
            skipped.add(name.rpartition("_")[0])
    return _PYTORCHS | skipped if skipped else _PYTORCHS


def _changed_keys(holder: _Holder) -> Iterator[Any]:
    items, first, skipped = holder.items, holder.first, holder.skipped
    for key, value in items.items():
        if first.get(key, ABSENT) is not value and key not in skipped:
            yield key
    yield from (key for key in first.keys() - items.keys() if key not in skipped)


def _has_changed(holder: _Holder) -> bool:
    if isinstance(holder.first, dict):
        return any(True for _ in _changed_keys(holder))
    items, first = holder.items, holder.first
    return len(items) != len(first) or not all(map(operator.is_, items, first))


def _is_same_atom(a: object, b: object) -> bool:
    return type(a) in ATOMS and type(a) is type(b) and a == b


def _mark_of(value: Any) -> object:
    """A value that changes with its contents."""
    if isinstance(value, torch.Tensor):
        # A small one may move into the pool, and is stored whether or not it shows a change.
        is_large = value.nbytes > _MOST_TENSOR_BYTES
        is_usable = is_large and attribute_values.is_tensor(value, value.device)
        return version_of(value), is_usable and value.data_ptr()
    if attribute_values.is_array(value):
        is_small = value.size <= _MOST_ARRAY_ITEMS
        return (value if is_small else value.flat[:: value.size // _MOST_ITEMS]).tobytes()
    if len(value) > _MOST_ITEMS or isinstance(value, dict | list):
        return len(value)
    return [each if type(each) in ATOMS else id(each) for each in value]


def _is_record(value: object) -> bool:
    """Whether it is an object that only has attributes, such as a configuration."""
    is_apart = isinstance(value, torch.nn.Module | torch.Tensor | Dataset | Sampler | type)
    is_code = isinstance(value, (*_CODE, types.ModuleType, types.MethodType))
    return not (is_apart or is_code) and containers.is_plain_object(value)


def _is_small_data(root: Any, strictly: bool) -> bool:
    waiting, seen, count = [root], set(), 0
    while waiting:
        value = waiting.pop()
        if type(value) in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        members: Collection[Any] = ()
        if isinstance(value, dict):
            members = value.values()
        elif type(value) in _SEQUENCES:
            members = value
        elif strictly and _is_record(value):
            members = vars(value).values()
        elif strictly and not _is_leaf(value):
            return False
        if (count := count + len(members)) > _MOST_ITEMS:
            return False
        waiting += members
    return True


def _is_leaf(value: object) -> bool:
    is_data = attribute_values.is_array(value) or generators.is_generator(value)
    return is_data or isinstance(value, (torch.Tensor, *_CODE))
