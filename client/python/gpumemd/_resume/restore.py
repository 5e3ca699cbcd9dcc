"""Gives the script's objects the state that a job has stored."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gpumemd import _shards, _shared
from gpumemd._resume import (
    abi,
    cuda_graphs,
    dtensors,
    gradients,
    modules,
    moves,
    optimizers,
    schedules,
    storages,
    table,
    trees,
)
from gpumemd._resume.dtensors import Shard
from gpumemd._resume.extras import Extras
from gpumemd._resume.inventory import (
    BUFFERS,
    OPTIMIZER,
    PARAMETERS,
    STATES,
    TREES,
    Inventory,
    Leaf,
    is_models,
    mask_entry,
    short_name,
)
from gpumemd._resume.origins import Origin
from gpumemd._resume.overrides import Override
from gpumemd._resume.placement import Placement
from gpumemd._resume.storages import Storage
from gpumemd._resume.stored_job import MismatchError, StoredJob
from gpumemd._resume.table import Entry, Table
from gpumemd._slices import StateSlice
from gpumemd.errors import Error

_USUAL_DTYPES = frozenset((torch.float32, torch.float16, torch.bfloat16, torch.int64))
_SPECIAL_FORMS = frozenset(("copy", "dtype", "placements"))


class Restorer:
    """Call `plan`, attach its result, and call `restore`. The constructor changes nothing.

    With `relocate`, the model's tensors go to the job's device wherever they are. `same_objects`
    says that they have been in this job before, and so are no longer as the script built them.
    """

    def __init__(
        self,
        stored: StoredJob,
        inventory: Inventory,
        all_optimizers: Mapping[str, Any],
        device: torch.device,
        relocate: bool,
        same_objects: bool,
    ) -> None:
        self._stored, self._description = stored, stored.description
        self._inventory, self._optimizers = inventory, all_optimizers
        self._device, self._relocate = device, relocate
        self._values: Sequence[Any] = stored.record["values"]
        self._origins: dict[str, Origin] = dict(stored.record["origins"])
        for name, origin in self._origins.items() if same_objects else ():
            self._origins[name] = origin and (name, origin[1])
        # By name: the script's tensors that get the stored values; those that an object has only
        # shown, or that the job has replaced; the plain tensors that have been filled; and the
        # finished ones.
        self._found: dict[str, Any] = {}
        self._shown: dict[str, Any] = {}
        self._filled: dict[str, torch.Tensor] = {}
        self._finished: dict[str, torch.Tensor] = {}
        self._used: set[int] = set()
        self._shapes = {entry.name: entry.shape for entry in stored.table.entries}
        self._slices: dict[str, tuple[list[StateSlice], list[Entry]]] = {}
        self._find()

    def _form(self, name: str) -> Mapping[str, Any]:
        return self._description.forms.get(name, {})

    def _find(self) -> None:
        for name, tensor in self._stored.found.items():
            self._note(name, tensor)
        first = {leaf.entry.name: leaf.tensor for leaf in self._inventory.leaves}
        for name, origin in self._origins.items():
            if origin and origin[0] != name and origin[0] in first and self._is_plain(name):
                self._note(name, first[origin[0]])
        for label, members in self._description.skeletons.items():
            holder = self._inventory.holders.get(label)
            if holder is None and members:
                raise MismatchError(f"the holder of {label[1]}{min(members)}", "present", None)
            for key, skeleton in members.items():
                for name, tensor in trees.match(skeleton, holder.get(key), self._found.get):  # type: ignore[union-attr]
                    if label[0] == STATES or self._was_replaced(name):
                        self._shown.setdefault(name, tensor)
                    else:
                        self._note(name, tensor)
        for name in self._description.parameters:
            if name.startswith("weights/optimizer") and name not in self._found:
                raise Error(
                    f"the job trains {short_name(name)!r}, which is in neither the model nor "
                    "`extra`; add its group to the optimizer before gpumemd.resume"
                )

    def _is_plain(self, name: str) -> bool:
        """Whether it is neither a DTensor nor a module's parameter, which its place identifies."""
        form = self._form(name)
        return "placements" not in form and not (form.get("parameter") and is_models(name))

    def _was_replaced(self, name: str) -> bool:
        """Whether the job had another object there. Optimizers hold on to their parameters."""
        origin = self._origins.get(name, (name, True))
        return (origin is None or origin[0] != name) and not self._form(name).get("parameter")

    def _has_first_memory(self, name: str) -> bool:
        """If not, the memory of the script's tensor is no longer the job's to overwrite."""
        origin = self._origins.get(name, (name, True))
        return origin is not None and origin[1]

    def _note(self, name: str, tensor: Any) -> None:
        """An object serves one name, and only if it is the same kind of tensor."""
        local, inner = _shards.local(tensor), self._form(name).get("inner")
        if name in self._found or id(tensor) in self._used or not tensor.is_leaf:
            return
        if trees.is_wrapper(local) != (inner is not None):
            return
        if inner is None and self._inventory.leaf_of(local) is None:
            return
        if _shards.is_sharded(tensor) != (self._shard(name, tensor) is not None):
            return
        self._found[name] = tensor
        self._used.add(id(tensor))
        for key, part in (inner or {}).items():
            if trees.fits_table(value := getattr(local, key, None)) and not self._was_replaced(
                part
            ):
                self._note(part, value)

    def _shard(self, name: str, candidate: Any = None) -> Shard | None:
        """This rank's part of a tensor that is to be a DTensor, on the script's present mesh."""
        if not self._inventory.has_dtensors:
            return None
        form, own = self._form(name), self._found.get(name, candidate)
        own = self._shown.get(name) if own is None else own
        if own is not None and (form.get("parameter") or "placements" in form):
            return Shard.of(own) if _shards.is_sharded(own) else None
        if form.get("mask"):
            return None
        shape = form.get("shape", self._shapes.get(name))
        # A snapshot may be of another mesh, so it follows a tensor that it was sharded like.
        for other in (form.get("owner", name), form.get("mesh_of", name)):
            shard = None if other == name else self._shard(other)
            alike = form.get("placements") == self._form(other).get("placements")
            if shard is not None and alike and shape == shard.whole_shape:
                return shard
        if shard is None:
            return None
        return shard.of_another(shape, dtensors.decode_placements(form["placements"]))

    def plan(self, overrides: list[Override]) -> Table:
        """Restores what the optimizers' state depends on, and returns this rank's table.

        Appends to `overrides` what must be removed when the run ends.
        """
        flags = self._stored.record["requires_grad"]
        for name, flag in zip(self._description.parameters, flags, strict=True):
            if name in self._found and self._found[name].requires_grad != flag:
                self._found[name].requires_grad_(bool(flag))
        for label, optimizer in self._optimizers.items():
            self._add_groups(label, optimizer, overrides)
        for label, masked in self._stored.to_shard.items():
            parameters = [self._found[name] for name in masked]
            self._description.layouts[label] = self._optimizers[label]._layout_for(parameters)
        names = {id(tensor): short_name(name) for name, tensor in self._found.items()}
        for label, layout in self._description.layouts.items():
            optimizer = self._optimizers[label]
            slices = optimizer._plan_slices(layout)
            parked = optimizers.parked_parameters(optimizer, layout)
            entries = [
                self._placed(entry, id(each.parameter) in parked)
                for each in slices
                for entry, _ in optimizers.slice_entries(optimizer, each, names[id(each.parameter)])
            ]
            self._slices[label] = slices, entries
        stored = self._stored.table
        planned = [entry for _, entries in self._slices.values() for entry in entries]
        if not self._stored.from_snapshot:
            _check_slices(planned, stored.entries)
            return stored._replace(entries=list(map(self._shared_anew, stored.entries)))
        kept = [self._fitted(entry) for entry in stored.entries if not _is_slice(entry)]
        return stored._replace(entries=[*map(self._shared_anew, kept), *planned])

    def _shared_anew(self, entry: Entry) -> Entry:
        """A shared weight comes from the script's pool, whose values the library checks."""
        if entry.shared is None:
            return entry
        leaf = self._leaf(entry.name)
        is_host = entry.on_host or self._device.type == "cpu"
        if leaf is not None and leaf.entry.shared and leaf.tensor.is_cpu == is_host:
            return entry._replace(shared=leaf.entry.shared)
        if self._stored.from_snapshot:
            return entry._replace(shared=None)
        raise Error(
            f"the job has no copy of {short_name(entry.name)!r}, which it shared through pool "
            f"{entry.shared[0]!r}; load the model on the job's device as before, with "
            "gpumemd.huggingface.from_pretrained or gpumemd.load. Its state is untouched"
        )

    def _add_groups(self, label: str, optimizer: Any, overrides: list[Override]) -> None:
        skeleton = self._description.skeletons.get((OPTIMIZER, label), {}).get("param_groups")
        added = []
        for _, _, members in skeleton[2][len(optimizer.param_groups) :] if skeleton else ():
            group = {key[1]: self._values[i[1]] for key, i in members if i[0] == trees.VALUE}
            for key, item in members:
                if key[1] == "params" and item[0] != trees.VALUE:
                    group["params"] = [self._found[each[1]] for each in item[2]]
            group.pop("param_names", None)
            if names := optimizer.param_groups[0].get("param_names"):
                group["params"] = [(names[0], each) for each in group["params"]]  # Restored later.
            optimizer.add_param_group(group)
            added.append({id(parameter) for parameter in optimizer.param_groups[-1]["params"]})
        if added:
            add = functools.partial(_add_unless_restored, added)
            overrides.append(Override(optimizer, "add_param_group", add))

    def _placed(self, entry: Entry, on_host: bool) -> Entry:
        on_host &= self._device.type == "cuda"
        flags = entry.flags & ~abi.STATE_ON_HOST | abi.STATE_ON_HOST * on_host
        return entry._replace(flags=flags, storage=entry.storage or entry.name)

    def _belongs_on_host(self, entry: Entry) -> bool:
        form = self._form(entry.name)
        own = self._found.get(entry.name, self._shown.get(entry.name))
        if self._description.on_gpu:
            return entry.on_host
        if own is None and not form.get("host"):
            own = self._found.get(form.get("owner", ""))
        moves_with_model = self._relocate and is_models(form.get("owner", entry.name))
        return bool(form.get("host") or (own is not None and own.is_cpu and not moves_with_model))

    def _fitted(self, entry: Entry) -> Entry:
        """A snapshot's entry, for this rank of the present mesh."""
        form, shard = self._form(entry.name), self._shard(entry.name)
        on_host = self._belongs_on_host(entry)
        if form.get("mask"):
            return self._placed(mask_entry(entry.name, self._found[form["owner"]]), on_host)
        if shard is not None or "placements" in form:
            shape = form["shape"] if shard is None else shard.shape
            flags = entry.flags & ~abi.STATE_PER_RANK
            strides = entry.strides if shape == entry.shape else table.row_major(shape)
            entry = Entry(entry.name, entry.dtype, shape, strides, entry.role, flags)
        if shard is not None:
            entry = shard.describe(entry, entry.strides == table.row_major(entry.shape))
            if (leaf := self._leaf(entry.name)) is not None and leaf.fsdp is not None:
                entry = entry._replace(storage_bytes=moves.span([leaf])[1])
        return self._placed(entry, on_host)

    def _leaf(self, name: str) -> Leaf | None:
        own = self._found.get(name)
        return None if own is None else self._inventory.leaf_of(_shards.local(own))

    def restore(
        self, placement: Placement, extras: Extras, orders: Mapping[str, Sequence[int]]
    ) -> None:
        """Collective if an optimizer is sharded.

        `orders` has the names of the schedulers whose groups the script has in another order.
        """
        placement.origins.start(self._inventory)
        loaded = filter(None, map(self._leaf, filter(self._has_first_memory, self._found)))
        unmoved = placement.origins.unmoved(loaded)
        with modules.swapping_tensors(self._inventory.all_modules):
            self._bind_all(placement)
        placement.origins.note_moves(unmoved)
        for which, (slices, entries) in self._slices.items():
            tensors = optimizers.paired(slices, (self._filled[entry.name] for entry in entries))
            self._optimizers[which]._load_slices(self._description.layouts[which], tensors)
        skeletons = self._description.skeletons.items()
        for label, members in skeletons:
            if label[0] == TREES:
                stored = {
                    name: trees.fill(skeleton, None, self._tensor, self._values)
                    for name, skeleton in members.items()
                }
                extras.containers.load(stored, self._stored.record["replaced_containers"])
            elif label[0] != OPTIMIZER:
                self._fill(label, members)
        for name in self._description.skeletons[STATES, ""]:
            state = extras.states[name]
            extras.access[name].write(
                schedules.reordered(state, orders[name]) if name in orders else state
            )
        for label, members in skeletons:  # Last, since loading a scheduler may set the rates.
            if label[0] == OPTIMIZER:
                self._fill(label, members)
        for prefix, key in self._description.scratch_buffers:
            self._inventory.modules[prefix]._non_persistent_buffers_set.add(key)
        record = self._stored.record
        for name, present in zip(self._description.trained, record["gradients"], strict=True):
            if (held := record["held_gradients"].get(name)) is not None:
                self._tensor(name).grad = self._tensor(held)
            # What backward left before the job began, the script has made again.
            elif not (present and record["is_first"]):
                gradients.restore(self._tensor(name), bool(present))

    def _bind_all(self, placement: Placement) -> None:
        entries = placement.table.entries
        by_storage: dict[str, list[int]] = {}
        for index, entry in enumerate(entries):
            if entry.shared is None:
                by_storage.setdefault(entry.storage, []).append(index)
        found = (entry.name for entry in entries if entry.name in self._found)
        leaves = {name: leaf for name in found if (leaf := self._leaf(name))}
        placement.first_shared = {
            entry.name: leaves[entry.name].tensor.data_ptr() for entry in entries if entry.shared
        }
        pinned = self._pinned_leaves()
        if self._inventory.sharded and cuda_graphs.exist(self._device):
            slices = (leaf for leaf in self._inventory.leaves if _is_slice(leaf.entry))
            leaves |= {leaf.entry.name: leaf for leaf in slices}
        alone = (indices[0] for indices in by_storage.values() if len(indices) == 1)
        usual = [i for i in alone if self._is_usual(entries[i], leaves, pinned, placement)]
        for index, tensor in zip(usual, placement.tensors_of(usual), strict=True):
            self._bind(entries[index].name, tensor, leaves)
            del by_storage[entries[index].storage]
        claimed: set[int] = set()
        homes = placement.storages_of([indices[0] for indices in by_storage.values()])
        for indices, home in zip(by_storage.values(), homes, strict=True):
            members = [self._as_used(entries[index]) for index in indices]
            own = [(entry, leaves[entry.name]) for entry in members if entry.name in leaves]
            # Such tensors are listed last, so a storage that starts with one has no others.
            is_copy = "copy" in self._form(members[0].name)
            wants_pool = not is_copy and placement.wants_pool(members, home.nbytes())
            if own and own[0][1].fsdp is not None:
                wants_pool &= moves.span([own[0][1]])[1] <= home.nbytes()
            own = [(entry, leaf) for entry, leaf in own if self._has_first_memory(entry.name)]
            own = [(entry, leaf) for entry, leaf in own if not _shared.source_of(leaf.tensor)]
            stays = own and (not wants_pool or id(own[0][1]) in pinned)
            if stays and (place := _own_place(members, own, home, claimed)) is not None:
                if not own[0][1].is_slice:
                    claimed.add(storages.identity(place[0]))
                self._copy_in_place(members, leaves, home, *place)
                continue
            storage = home if wants_pool else storages.copied(home, 0, home.nbytes(), home.device)
            for entry in members:
                self._bind(entry.name, _view(entry, storage), leaves)
        # So that autograd, and caches such as ASP's, see the change.
        torch.autograd.graph.increment_version(
            [leaf.tensor for leaf in leaves.values() if not leaf.tensor.is_inference()]
        )

    def _is_usual(
        self, entry: Entry, leaves: Mapping[str, Leaf], pinned: set[int], placement: Placement
    ) -> bool:
        """Whether the script can use the library's own tensor, which saves making a view."""
        leaf, size = leaves.get(entry.name), entry.storage_bytes
        return (
            entry.dtype in _USUAL_DTYPES
            and size == storages.extent(entry.shape, entry.strides, entry.dtype)
            and _SPECIAL_FORMS.isdisjoint(self._form(entry.name))
            and (leaf is None or (id(leaf) not in pinned and leaf.fsdp is None))
            and placement.wants_pool([entry], size)
        )

    def _bind(self, name: str, home: torch.Tensor, leaves: Mapping[str, Leaf]) -> None:
        if (leaf := leaves.get(name)) is not None:
            moves.repoint(leaf, home)
        self._filled[name] = home if leaf is None else leaf.tensor

    def _pinned_leaves(self) -> set[int]:
        """The ids of the script's leaves that cannot leave their memory unnoticed."""
        return {
            id(leaf)
            for leaves in self._inventory.sharing().values()
            if not leaves[0].tensor.is_meta
            and (
                cuda_graphs.exist(leaves[0].tensor.device)
                or not (leaves[0].is_slice or moves.are_only_users(leaves))
            )
            for leaf in leaves
        }

    def _as_used(self, entry: Entry) -> Entry:
        """With the dtype and the shape of the script's tensor, where the table has others."""
        if (form := self._description.forms.get(entry.name)) is None:
            return entry
        if "dtype" in form:
            entry = entry._replace(dtype=form["dtype"])
        if (
            "placements" in form
            and (shard := self._shard(entry.name))
            and shard.shape != entry.shape
        ):
            entry = entry._replace(shape=shard.shape, strides=table.row_major(shard.shape))
        return entry

    def _copy_in_place(
        self,
        members: list[Entry],
        leaves: Mapping[str, Leaf],
        home: Storage,
        storage: Storage,
        shift: int,
    ) -> None:
        for entry in members:
            leaf = leaves.get(entry.name)
            if leaf is not None and not self._has_first_memory(entry.name):
                moves.repoint(leaf, _view(entry, storage, shift))
            tensor = _view(entry, storage, shift) if leaf is None else leaf.tensor
            storages.copy_values(tensor, _view(entry, home))
            self._filled[entry.name] = tensor

    def _tensor(self, name: str) -> torch.Tensor:
        if name not in self._finished:
            self._finished[name] = self._build(name)
        return self._finished[name]

    def _build(self, name: str) -> torch.Tensor:
        form, own = self._form(name), self._found.get(name)
        parts = form.get("inner")
        inner = {key: self._tensor(part) for key, part in parts.items()} if parts else {}
        if own is not None:
            for key, part in inner.items():
                if getattr(_shards.local(own), key, None) is not part:
                    setattr(_shards.local(own), key, part)
            return own  # type: ignore[no-any-return]
        if "inner" not in form:
            tensor = self._filled[name]
        elif form["recipe"] is None:
            raise Error(f"{name!r} is a tensor subclass that cannot be pickled; build it first")
        else:
            kind, context, shape, strides = self._stored.loads(form["recipe"])
            tensor = kind.__tensor_unflatten__(inner, context, torch.Size(shape), strides)
        if (shard := self._shard(name)) is not None:
            tensor = shard.wrap(tensor)
        if form.get("parameter"):
            flag = self._stored.record["requires_grad"][self._description.parameters.index(name)]
            return torch.nn.Parameter(tensor, bool(flag))
        return tensor.requires_grad_() if form.get("requires_grad") else tensor

    def _fill(self, label: tuple[str, str], members: Mapping[str, trees.Skeleton]) -> None:
        kind, holder = label[0], self._inventory.holders.get(label)
        if holder is None:
            return
        for key in [key for key in holder if key not in members] if kind == BUFFERS else ():
            del holder[key]
        for key, skeleton in members.items():
            old = None if kind == STATES else holder.get(key)
            new = trees.fill(skeleton, old, self._tensor, self._values)
            if kind == OPTIMIZER and _are_alike(old, new):
                trees.refill(old, new)  # Others refer to it.
            elif kind != PARAMETERS or not _shards.is_sharded(new):
                holder[key] = new


def _are_alike(a: object, b: object) -> bool:
    return any(isinstance(a, kind) and isinstance(b, kind) for kind in (dict, list, set, deque))


def _is_slice(entry: Entry) -> bool:
    """Whether it is a sharded optimizer's."""
    is_state = entry.role == abi.STATE_OPTIMIZER
    return is_state and (bool(entry.whole) or entry.name.startswith("scales/"))


def _check_slices(planned: list[Entry], stored: list[Entry]) -> None:
    def texts(entries: list[Entry]) -> Iterator[tuple[str, str]]:
        for entry in filter(_is_slice, entries):
            yield entry.name, f"{str(entry.dtype).removeprefix('torch.')} {list(entry.shape)}"

    was, now = dict(texts(stored)), dict(texts(planned))
    for name in was | now:
        if was.get(name) != now.get(name):
            raise MismatchError(name, was.get(name), now.get(name))


def _view(entry: Entry, storage: Storage, shift: int = 0) -> torch.Tensor:
    return storages.view(storage, entry.offset + shift, entry.dtype, entry.shape, entry.strides)


def _own_place(
    members: list[Entry], own: list[tuple[Entry, Leaf]], home: Storage, claimed: set[int]
) -> tuple[Storage, int] | None:
    """The script's storage that can take a stored one as it is laid out, and the offset there."""
    places = set()
    for entry, leaf in own:
        tensor = leaf.tensor
        alike = (tensor.dtype, tensor.shape, tensor.device) == (
            entry.dtype,
            entry.shape,
            home.device,
        )
        strides = zip(entry.shape, entry.strides, tensor.stride(), strict=False)
        if not alike or any(size > 1 and a != b for size, a, b in strides):
            return None
        shift = storages.offset_of(tensor) - entry.offset
        places.add((storages.identity(tensor.untyped_storage()), shift))
    if len(places) != 1 or (place := places.pop())[0] in claimed:
        return None
    storage, shift = own[0][1].tensor.untyped_storage(), place[1]
    for entry in members:
        start = entry.offset + shift
        size = storages.extent(entry.shape, entry.strides, entry.dtype)
        if size and not 0 <= start <= storage.nbytes() - size:
            return None
    return storage, shift


def _add_unless_restored(
    restored: list[set[int]], add: Callable[[Any], None], param_group: Any
) -> None:
    """Stands in for add_param_group, for a script that adds a group that resume has restored."""
    given = param_group["params"]
    listed = [given] if isinstance(given, torch.Tensor) else list(given)
    ids = {id(each[1] if isinstance(each, tuple) else each) for each in listed}
    if ids in restored:
        restored.remove(ids)
        return
    param_group["params"] = listed
    add(param_group)
