"""Scans the script's objects for all their state, and names it."""

import contextlib
import dataclasses
import pickle
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from gpumemd import _shards, _shared, _torch, _torch_reader
from gpumemd._resume import abi, dtensors, modules, optimizers, storages, table, trees
from gpumemd._resume.dtensors import Shard
from gpumemd._resume.extras import Extras
from gpumemd._resume.table import Entry
from gpumemd._resume.trees import Skeleton
from gpumemd._resume.watch import Attributes, Watch
from gpumemd._slices import StateSlice
from gpumemd.errors import InvalidArgumentError

# A holder is a dict of the script's that every process has, such as one module's parameters.
# Its label is its kind and its name.
HolderLabel = tuple[str, str]
PARAMETERS, BUFFERS, OPTIMIZER = "parameters", "buffers", "optimizer"
TREES, STATES, SCALER = "trees", "states", "scaler"
_BY_KEY = (("state",), ("param_groups",))
# The parameters of an optimizer's group. Each has a text that identifies it wherever it stands in
# the group, and its name in the table.
Group = list[tuple[str, str]]


class Label(NamedTuple):
    """What a tensor is to be called, and what it is for."""

    name: str
    role: int
    owner: str | None = None  # The table's name of the parameter whose state it is.
    prefix: str = ""  # Goes before the name if that is taken.
    is_mask: bool = False
    stays_on_host: bool = False
    is_copy: bool = False  # An object gave it, and takes it back, through a method.


@dataclasses.dataclass
class Leaf:
    """A plain tensor, which is one entry of the table."""

    entry: Entry  # Without its storage.
    tensor: torch.Tensor
    owner: str  # The name of the parameter or buffer that it is, or is a part or the state of.
    place: tuple[Any, Any]
    # FSDP2's record, which has a padded alias of the tensor.
    fsdp: Any = None
    # It is cut from a sharded optimizer's buffer, and the optimizer can be told of a move.
    is_slice: bool = False


class Sharded(NamedTuple):
    optimizer: Any
    layout: dict[str, Any]
    slices: list[StateSlice]
    tensors: list[torch.Tensor]  # Of the slices and their scales.


def short_name(name: str) -> str:
    """A weight's or a buffer's name without its folder."""
    return name.partition("/")[2]


def is_models(name: str) -> bool:
    """Whether the table's tensor is a weight or a buffer, and not one of `extra`."""
    return name.startswith(("weights/", "buffers/")) and not short_name(name).startswith("extra/")


class Inventory:
    """The result of one scan.

    Attributes:
        leaves: The table's tensors.
        leaf_at: For each of the watch's places of tensors, its index in `leaves`.
        holders, skeletons: By label, each holder and the skeletons of its members.
        forms: By name, what else it takes to build a tensor that is not a plain one.
        signature: The facts that a successor's script must share, in words.
        parameters: By name, all parameters, whether or not they are trained.
        trained: The optimizers' parameters, each once.
        groups: By label, each optimizer's groups.
        aliases: The other names of tied parameters and buffers.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        all_optimizers: Mapping[str, Any],
        extras: Extras,
    ) -> None:
        self.watch = Watch()
        self.leaves: list[Leaf] = []
        self.leaf_at: list[int] = []
        self.holders: dict[HolderLabel, Any] = {}
        self.skeletons: dict[HolderLabel, dict[str, Skeleton]] = {}
        self.forms: dict[str, dict[str, Any]] = {}
        self.signature: dict[str, str] = {}
        self.modules: dict[str, torch.nn.Module] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        self.groups: dict[str, list[Group]] = {}
        self.aliases: dict[str, str] = {}
        self.scratch_buffers: list[tuple[str, str]] = []
        self.sharded: dict[str, Sharded] = {}
        self.fsdp: dict[int, Any] = {}  # By the id of a parameter.
        self.names: dict[int, str] = {}  # By the id of a tensor.
        self._leaf_of: dict[int, int] = {}
        self._loose: set[int] = set()  # The ids of the parameters that are no module's.
        self._taken: set[str] = set()
        self._walked: set[int] = set()
        self._meshes: dict[Any, str] = {}
        self.all_modules: list[torch.nn.Module] = []  # With the wrappers.

        listed = (p for each in all_optimizers.values() for p in optimizers.parameters_of(each))
        self.trained = list({id(parameter): parameter for parameter in listed}.values())
        self._scan_modules(model, extras)
        for label, optimizer in all_optimizers.items():
            self._scan_members(label, optimizer)
        for label, optimizer in all_optimizers.items():
            if optimizers.is_sharded(optimizer):
                self._scan_slices(label, optimizer)
        for label, optimizer in all_optimizers.items():
            self._scan_optimizer(label, optimizer)
        self._scan_extras(extras)
        if _shared.in_use():
            self._note_shared()
        self._listed_parameters = list(self.parameters.values())
        self._attributes = [vars(module) for module in self.modules.values()]

    def requires_grad(self) -> bytes:
        """That flag of each parameter, as it is now."""
        read = _torch_reader.read_flags(self._listed_parameters, "requires_grad")
        return read or bytes(each.requires_grad for each in self._listed_parameters)

    def training(self) -> bytes:
        """That flag of each module, as it is now."""
        read = _torch_reader.read_flags(self._attributes, "training")
        return read or bytes(bool(each.training) for each in self.modules.values())

    def _scan_modules(self, model: torch.nn.Module, extras: Extras) -> None:
        found = modules.of_job(model, extras.modules)
        self.all_modules = [module for _, module in found]
        records = dtensors.fsdp_records(self.all_modules)
        for prefix, module in found:
            children = modules.members(module._modules)
            self.watch.count(children)
            for key in children:
                self.watch.fix(children, key)
            if prefix is not None:
                self.modules[prefix] = module
                self._scan_parameters(prefix, module, records)
        for prefix, module in self.modules.items():
            self._scan_buffers(prefix, module)

    def _note_shared(self) -> None:
        """The job refers to a parameter that is a whole tensor of a shared pool.

        It copies any other, since a successor may have no such tensor to check.
        """
        parameters = set(map(id, self.parameters.values()))
        for leaf, *aliases in self.sharing().values():
            tensor, entry = leaf.tensor, leaf.entry
            source = _shared.source_of(tensor)
            if source is None or source.owner or aliases or entry.slice or entry.flags:
                continue
            size = storages.extent(entry.shape, entry.strides, entry.dtype)
            if id(tensor) in parameters and size == tensor.untyped_storage().nbytes():
                leaf.entry = entry._replace(shared=(source.pool, source.name))

    def _holder(self, label: HolderLabel, holder: Any) -> dict[str, Skeleton]:
        self.holders[label] = holder
        return self.skeletons.setdefault(label, {})

    def _scan_parameters(self, prefix: str, module: Any, records: Mapping[Any, Any]) -> None:
        holder = modules.members(module._parameters)
        self.watch.count(holder)
        members = self._holder((PARAMETERS, prefix), holder)
        for key in holder:
            record = records.get((id(module), key))
            place = (holder, key) if record is None else (vars(record), "sharded_param")
            self.watch.fix(*place)
            if (parameter := place[0][place[1]]) is not None:
                if record is not None:
                    self.fsdp[id(parameter)] = record
                members[key] = trees.TENSOR, self._parameter(prefix + key, parameter)
                self._sign("weight", prefix + key, parameter)

    def _parameter(self, name: str, parameter: torch.Tensor) -> str:
        if id(parameter) not in self.names:
            if not trees.is_wrapper(parameter) or not trees.fits_table(parameter):
                _torch.require_plain(parameter, repr(name))
            if _shards.is_sharded(parameter) and parameter.is_meta:
                raise InvalidArgumentError(
                    f"{name!r} is a DTensor on the meta device; call the model's to_empty() first"
                )
            listed = self._tensor([parameter], 0, Label(f"weights/{name}", abi.STATE_WEIGHT))
            self.parameters[listed] = parameter
            self.forms.setdefault(listed, {})["parameter"] = True
        return self.names[id(parameter)]

    def _sign(self, kind: str, name: str, tensor: torch.Tensor) -> None:
        first = self.names[id(tensor)]
        if short_name(first) != name:
            self.aliases[name] = first
            self.signature[f"{kind} {name}"] = f"tied to {short_name(first)}"
        else:
            self.signature[f"{kind} {name}"] = layout_text(tensor)

    def _scan_buffers(self, prefix: str, module: Any) -> None:
        holder = modules.members(module._buffers)
        self.watch.count(holder)
        members = self._holder((BUFFERS, prefix), holder)
        for key, buffer in holder.items():
            if torch.nn.parameter.is_lazy(buffer):  # type: ignore[no-untyped-call, unused-ignore]
                _torch.require_plain(buffer, repr(prefix + key))
            members[key] = self._walk(holder, key, _as_buffers(prefix + key))
            if members[key][0] == trees.TENSOR:
                self._sign("buffer", prefix + key, buffer)
            if key in module._non_persistent_buffers_set:
                self.scratch_buffers.append((prefix, key))

    def _scan_members(self, label: str, optimizer: Any) -> None:
        """Lists its groups, and names the parameters that are no module's."""
        self.signature[f"optimizer {label}"] = optimizers.kind_of(optimizer)
        self.groups[label] = []
        for number, group in enumerate(optimizer.param_groups):
            members, counts = [], Counter[str]()
            for position, parameter in enumerate(group["params"]):
                if id(parameter) not in self.names:
                    self._loose.add(id(parameter))
                name = self._parameter(f"optimizer{label}.{number}.{position}", parameter)
                self.parameters.setdefault(name, parameter)
                member = short_name(name)
                if id(parameter) in self._loose:
                    counts[layout := layout_text(parameter)] += 1
                    member = f"number {counts[layout]} of {layout}"
                members.append((member, name))
            self.groups[label].append(members)

    def _scan_slices(self, label: str, optimizer: Any) -> None:
        layout, slices = optimizer._list_slices()
        self.sharded[label] = sharded = Sharded(optimizer, layout, slices, [])
        for each in slices:
            owner = self.names[id(each.parameter)]
            for entry, tensor in optimizers.slice_entries(optimizer, each, short_name(owner)):
                self._taken.update((entry.name, entry.whole))
                sharded.tensors.append(tensor)
                place = sharded.tensors, len(sharded.tensors) - 1
                self._add(Leaf(entry, tensor, owner, place, is_slice=True))
        # With contiguous_param_buffer, the weights are cut from one buffer too. Each has a storage
        # of its own, and one that has an alias must stay.
        buffer = optimizer._shards and optimizer._shards.buffers.tensors.get("weights")
        for parameter in optimizers.parameters_of(optimizer) if buffer is not None else ():
            is_inside = 0 <= parameter.data_ptr() - buffer.data_ptr() < buffer.nbytes
            if is_inside and storages.users(parameter.untyped_storage()) == 1:
                self.leaves[self._leaf_of[id(parameter)]].is_slice = True

    def _scan_optimizer(self, label: str, optimizer: Any) -> None:
        attributes = vars(optimizer)
        self.watch.count(attributes)
        members = self._holder((OPTIMIZER, label), attributes)
        own, prefix = optimizers.is_own(optimizer), f"optimizer{label}/"
        counts_on_host = optimizers.keeps_count_on_host(optimizer)

        def label_of(path: tuple[Any, ...]) -> Label:
            if path[0] == "state" and len(path) > 1 and id(path[1]) in self.names:
                owner, (key, *rest) = self.names[id(path[1])], path[2:] or ("state",)
                folder = optimizers.folder_of(optimizer, key)
                name = self._joined((folder, short_name(owner), *rest))
                on_host = counts_on_host and key == "step"
                return Label(
                    name, abi.STATE_OPTIMIZER, owner, prefix, own and key == "mask", on_host
                )
            return Label(prefix + self._joined(path), abi.STATE_OPTIMIZER)

        for key in ("param_groups", "state", *optimizers.state_attributes(optimizer)):
            # A wrapper often shares these two with the optimizer that it wraps.
            if key in attributes and id(attributes[key]) not in self._walked:
                members[key] = self._walk(attributes, key, label_of, (key,))
                if key == "state":
                    self._walked.add(id(attributes[key]))

    def _joined(self, path: tuple[Any, ...]) -> str:
        parts = (short_name(self.names[id(p)]) if id(p) in self.names else str(p) for p in path)
        return "/".join(parts)

    def _scan_extras(self, extras: Extras) -> None:
        self.signature["`extra`"] = str(sorted(map(str, extras.given)))

        def under(name: str, is_copy: bool = False) -> Callable[[tuple[Any, ...]], Label]:
            return lambda path: Label(
                self._joined(("buffers/extra", name, *path)), abi.STATE_BUFFER, is_copy=is_copy
            )

        for name, (attributes, keys) in extras.scalers.items():
            members = self._holder((SCALER, name), attributes)
            for key in keys:
                members[key] = self._walk(attributes, key, under(name), (key[1:],))
        extras.start_reading(self.modules.items())
        for kind, holder in ((TREES, extras.trees), (STATES, extras.states)):
            members = self._holder((kind, ""), holder)
            for name in holder:
                members[name] = self._walk(holder, name, under(name, kind == STATES))

    def _walk(
        self,
        container: Any,
        key: Any,
        label_of: Callable[[tuple[Any, ...]], Label],
        path: tuple[Any, ...] = (),
    ) -> Skeleton:
        value = container[key]
        if trees.fits_table(value):
            return trees.TENSOR, self._tensor(container, key, label_of(path))
        if not trees.holds_tensor(value):
            return trees.VALUE, self.watch.values.add(container, key)
        self.watch.fix(container, key)
        self.watch.count(value)
        self._walked.add(id(value))
        # The script's own container is filled in place, so its class does not matter.
        shell = None if path == ("state",) else trees.shell_of(value)
        if isinstance(value, dict):
            # An optimizer looks these up by key, and checking thousands would slow each commit.
            if path[:1] not in _BY_KEY or label_of(path[:1]).role != abi.STATE_OPTIMIZER:
                self.watch.keep_order(value)
            items = [
                (self._key(each, label_of, path), self._walk(value, each, label_of, (*path, each)))
                for each in value
            ]
            return trees.DICT, shell, items
        kind = trees.LIST if isinstance(value, list | deque) else trees.TUPLE
        return kind, shell, [self._walk(value, i, label_of, (*path, i)) for i in range(len(value))]

    def _key(
        self, key: Any, label_of: Callable[[tuple[Any, ...]], Label], path: tuple[Any, ...]
    ) -> Skeleton:
        if not trees.fits_table(key):
            return trees.KEY, key
        name = self.names.get(id(key)) or self._tensor([key], 0, label_of((*path, "key")))
        return trees.TENSOR, name

    def _unique(self, label: Label) -> str:
        name, number = label.name, 1
        if name in self._taken:
            name = label.prefix + name
        while name in self._taken:
            number += 1
            name = f"{label.prefix}{label.name}#{number}"
        self._taken.add(name)
        return name

    def _tensor(self, container: Any, key: Any, label: Label, part_of: Shard | None = None) -> str:
        """Lists a tensor unless it is known, and returns its name.

        `part_of` is given for an inner tensor of a subclass that is a DTensor's shard.
        """
        tensor = container[key]
        if (name := self.names.get(id(tensor))) is not None:
            if name in self.parameters or id(tensor) not in self._leaf_of:
                self.watch.fix(container, key)
            else:
                self.watch.tensors.add(container, key)
                self.leaf_at.append(self._leaf_of[id(tensor)])
            return name
        name = self.names[id(tensor)] = self._unique(label)
        form = self._form(name, tensor, label)
        local, place, shard = tensor, (container, key), None
        if _shards.is_sharded(tensor):
            self.watch.fix(*place)
            shard, place = Shard.of(tensor), (Attributes(tensor), "_local_tensor")
            local = tensor._local_tensor
        if trees.is_wrapper(local):
            self.watch.fix(*place)
            form |= self._inner_tensors(local, label._replace(name=name), shard or part_of)
        else:
            # Unlike a buffer, which is each rank's own, a shard is a part of one tensor.
            is_part = label.role == abi.STATE_BUFFER and (shard or part_of) is not None
            entry = entry_of(name, local, abi.STATE_WEIGHT if is_part else label.role)
            if shard is not None:
                entry = shard.describe(entry, local.is_contiguous())
            elif part_of is not None:
                entry = part_of.describe(entry, is_range=False)
            if label.is_mask and label.owner is not None:
                entry, form["mask"] = mask_entry(name, self.parameters[label.owner]), True
            if entry.dtype != local.dtype:
                form["dtype"] = local.dtype
            self._leaf_of[id(local)] = len(self.leaves)
            self._add(Leaf(entry, local, label.owner or name, place, self.fsdp.get(id(tensor))))
        if form:
            self.forms[name] = form
        return name

    def _add(self, leaf: Leaf) -> None:
        self.watch.tensors.add(*leaf.place)
        self.leaf_at.append(len(self.leaves))
        self.leaves.append(leaf)

    def _form(self, name: str, tensor: Any, label: Label) -> dict[str, Any]:
        form: dict[str, Any] = {}
        if label.owner is not None:
            form["owner"] = label.owner
        if label.stays_on_host:
            form["host"] = True
        if label.is_copy:
            form["copy"] = True
        if label.role != abi.STATE_WEIGHT and tensor.requires_grad and tensor.is_leaf:
            form["requires_grad"] = True
        if _shards.is_sharded(tensor):
            form["shape"] = tuple(tensor.shape)
            form["placements"] = dtensors.encode_placements(tensor)
            # A successor shards it as the first tensor that is alike, or on the same mesh.
            on_mesh = self._meshes.setdefault(tensor.device_mesh, name)
            alike = self._meshes.setdefault(
                (tensor.device_mesh, tensor.placements, tensor.shape), name
            )
            form["mesh_of"] = on_mesh if alike == name else alike
        return form

    def _inner_tensors(self, tensor: Any, label: Label, shard: Shard | None) -> dict[str, Any]:
        keys, context = tensor.__tensor_flatten__()
        place, inner = Attributes(tensor), {}
        for key in keys:
            own = label._replace(name=f"{label.name}.{key}", owner=label.owner or label.name)
            inner[key] = self._tensor(place, key, own, shard)
        # Only a successor that lacks the tensor needs this, and only then is it unpickled.
        recipe = None
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            recipe = pickle.dumps((type(tensor), context, tuple(tensor.shape), tensor.stride()))
        return {"inner": inner, "recipe": recipe}

    @property
    def has_dtensors(self) -> bool:
        return bool(self._meshes)

    def leaf_of(self, tensor: torch.Tensor) -> Leaf | None:
        index = self._leaf_of.get(id(tensor))
        return None if index is None else self.leaves[index]

    def sharing(self) -> dict[int, list[Leaf]]:
        """The leaves by the identity of their storage."""
        groups: dict[int, list[Leaf]] = {}
        for leaf in self.leaves:
            groups.setdefault(storages.identity(leaf.tensor.untyped_storage()), []).append(leaf)
        return groups


def _as_buffers(name: str) -> Callable[[tuple[Any, ...]], Label]:
    return lambda _: Label(f"buffers/{name}", abi.STATE_BUFFER)


def entry_of(name: str, tensor: torch.Tensor, role: int) -> Entry:
    return Entry(name, table.carrier(tensor.dtype), tuple(tensor.shape), tensor.stride(), role)


def mask_entry(name: str, parameter: torch.Tensor) -> Entry:
    """The entry of a fused optimizer's mask, which has a bit for each local element."""
    local = _shards.local(parameter)
    size = local.numel()
    entry = Entry(name, torch.uint8, ((size + 7) // 8,), (1,), abi.STATE_OPTIMIZER, abi.STATE_BITS)
    entry = entry._replace(slice=optimizers.range_of(local, 0, size))
    if _shards.is_sharded(parameter):
        return Shard.of(parameter).describe(entry, local.is_contiguous())
    return entry


def layout_text(tensor: torch.Tensor) -> str:
    """Its dtype, shape and order in memory. For a DTensor they are those of the whole."""
    text = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    local = _shards.local(tensor)
    if trees.is_wrapper(local):
        return f"{text} as a {type(local).__name__}"
    permuted = not local.is_contiguous() and _torch.is_dense(local)
    return f"{text} with strides {list(tensor.stride())}" if permuted else text
