"""Decides which tensors live in the pool, and keeps the native run's table up to date.

A tensor is *resident* if the script uses it in the pool. Any other stays *outside*, in the
script's own memory, from where each commit copies it into the pool; but a *shared* one stays in
another pool, and is never copied.
"""

import bisect
import collections
import ctypes
import dataclasses
import itertools
import operator
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from gpumemd import _log, _torch, _torch_reader
from gpumemd._native import Handle, library
from gpumemd._resume import abi, cuda_graphs, moves, storages, table, watch
from gpumemd._resume.inventory import Inventory, Leaf
from gpumemd._resume.origins import Origins
from gpumemd._resume.storages import Storage
from gpumemd._resume.table import Entry, Table
from gpumemd.tensor import TensorHandles

_SMALL_BYTES = 1 << 20
_BATCH_BYTES = 512 << 20
_NOTABLE_BYTES = 64 << 20


@dataclasses.dataclass
class _Block:
    """The leaves that share one storage of the table."""

    leaves: list[Leaf]
    name: str = ""
    start: int = 0  # Of the part of the leaves' own storage that the block mirrors.
    size: int = 0
    resident: bool = False
    wants_pool: bool = False

    def entries(self) -> list[Entry]:
        return [
            leaf.entry._replace(
                storage=self.name,
                offset=storages.offset_of(leaf.tensor) - self.start,
                storage_bytes=self.size,
            )
            for leaf in self.leaves
        ]


@dataclasses.dataclass
class _Watched:
    """What a commit needs of a block in order to follow it to another address."""

    places: list[int]
    entries: dict[int, int]  # For each index into the table, one of its places.
    pool_storage: int | None  # Its identity, while the block is resident.
    wants_pool: bool
    is_plain: bool  # It is not shared, and FSDP2 or a sharded optimizer has no record of it.


class Placement:
    def __init__(self, run: Handle, device: torch.device) -> None:
        self._run = run
        self._device = device
        self.table = Table([], {}, b"")
        self.origins = Origins()
        # The names of buffers that have changed their size, which pool memory cannot do.
        self.resized: set[str] = set()
        # The pool's storages that tensors may refer to, and their names, by their identity.
        self._pooled: dict[int, tuple[Storage, str]] = {}
        # Those of them that an earlier table had. The library does not reuse them while held.
        self._retired: set[int] = set()
        self._data = _torch_reader.zeros(0)
        self._layouts: object = None
        self._addresses = _torch_reader.zeros(0)
        self._watched_at: list[_Watched] = []
        # Tensors that want the pool get another try after this many commits without a move.
        self._countdown: int | None = None
        self._patience = 2
        self._warned = False
        # By name, the addresses of the weights that were shared as the run began.
        self.first_shared: dict[str, int] | None = None

    def attach(self, first: Table) -> None:
        """Collective."""
        with table.native(first) as pointer:
            library.gpumemd_run_attach(self._run, pointer, _torch.current_stream(self._device))
        self.table = first

    def attach_stored(self, stored: Table) -> None:
        """Collective. As `attach`, for the table that the run has found."""
        if any(entry.shared for entry in stored.entries):  # Their pools may be others now.
            self.attach(stored)
            return
        pointer = ctypes.byref(table.in_library(self._run))
        library.gpumemd_run_attach(self._run, pointer, _torch.current_stream(self._device))
        self.table = stored

    def _set_table(self, new: Table) -> None:
        if new != self.table:
            with table.native(new) as pointer:
                library.gpumemd_run_set_table(self._run, pointer)
            self.table = new
        names = {entry.storage for entry in new.entries}
        self._retired.update(key for key, (_, name) in self._pooled.items() if name not in names)

    def storages_of(self, indices: Sequence[int]) -> list[Storage]:
        """The pool's storages of those entries. Ask for each storage once."""
        found = self._fetch(library.gpumemd_run_storages, indices)
        return [tensor.untyped_storage() for tensor in found]

    def tensors_of(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """As `storages_of`, but gives the tensors. Each must reach both ends of its storage."""
        return self._fetch(library.gpumemd_run_tensors, indices)

    def _fetch(self, give: Callable[..., None], indices: Sequence[int]) -> list[torch.Tensor]:
        handles = TensorHandles(len(indices))
        give(self._run, (ctypes.c_uint64 * len(indices))(*indices), len(indices), handles)
        found = handles.to_torch_bytes()
        for index, tensor in zip(indices, found, strict=True):
            storages.mark_as_pooled(storage := tensor.untyped_storage())
            self._pooled[storages.identity(storage)] = storage, self.table.entries[index].storage
        return found

    def is_pooled(self, tensor: torch.Tensor) -> bool:
        return storages.identity(tensor.untyped_storage()) in self._pooled

    def require_room_to_leave(self) -> None:
        """A copy that failed half way would leave the GPU full, and so stop the script too."""
        needed = sum(
            each.nbytes() for each, _ in self._pooled.values() if each.device.type != "cpu"
        )
        if needed:
            torch.cuda.empty_cache()
            if needed > (free := torch.cuda.mem_get_info(self._device)[0]):
                raise RuntimeError(f"that takes {needed >> 20} MiB, and {free >> 20} MiB are free")

    def has_residents(self) -> bool:
        self.drop_unused()
        return bool(self._pooled)

    def drop_unused(self) -> None:
        for key, (storage, _) in list(self._pooled.items()):
            if not (storages.users(storage) and storages.is_in_pool(storage)):
                del self._pooled[key]
                self._retired.discard(key)

    def wants_pool(self, entries: Sequence[Entry], size: int) -> bool:
        """Whether a storage with these entries is better off resident."""
        if size == 0 or (self.resized and any(entry.name in self.resized for entry in entries)):
            return False
        # Forward changes small buffers, and the host changes its tensors far ahead of the GPU.
        return size > _SMALL_BYTES or not all(
            entry.role == abi.STATE_BUFFER or entry.on_host for entry in entries
        )

    def _note_resized(self, leaves: Iterable[Leaf]) -> None:
        shapes = {e.name: e.shape for e in self.table.entries if e.role == abi.STATE_BUFFER}
        for entry in (leaf.entry for leaf in leaves):
            if shapes.get(entry.name, entry.shape) != entry.shape:
                self.resized.add(entry.name)

    def _copy_later_shared(self, leaves: Iterable[Leaf]) -> None:
        """A successor's script loads only what this one had loaded before the run began."""
        shared = [leaf for leaf in leaves if leaf.entry.shared]
        if self.first_shared is None:
            self.first_shared = {leaf.entry.name: leaf.tensor.data_ptr() for leaf in shared}
        for leaf in shared:
            if self.first_shared.get(leaf.entry.name) != leaf.tensor.data_ptr():
                leaf.entry = leaf.entry._replace(shared=None)

    def _plan(self, inventory: Inventory) -> list[_Block]:
        self.drop_unused()
        self._copy_later_shared(inventory.leaves)
        self._note_resized(inventory.leaves)
        blocks = []
        for key, leaves in inventory.sharing().items():
            if key in self._pooled and key not in self._retired:
                storage, name = self._pooled[key]
                blocks.append(_Block(leaves, name, 0, storage.nbytes(), True, True))
                continue
            for part in _split(leaves):
                start, size = moves.span(part)
                wanted = self.wants_pool([leaf.entry for leaf in part], size)
                parked = part[0].is_slice and part[0].entry.on_host
                stays = parked or part[0].entry.shared is not None
                blocks.append(_Block(part, "", start, size, False, wanted and not stays))
        self._name(blocks)
        return blocks

    def _name(self, blocks: list[_Block]) -> None:
        """A block keeps its last name, and so its memory, unless a tensor still uses that."""
        taken = {name for _, name in self._pooled.values()}
        before = {entry.name: entry.storage for entry in self.table.entries}
        for block in blocks:
            if not block.resident:
                own = block.leaves[0].entry.name
                numbered = (f"{own}#{number}" for number in itertools.count(2))
                names = itertools.chain((before.get(own, own), own), numbered)
                block.name = next(name for name in names if name not in taken)
                taken.add(block.name)

    def _can_move(self, block: _Block, is_new: Callable[[Leaf], bool]) -> bool:
        leaves = block.leaves
        if not leaves[0].is_slice and not moves.are_only_users(leaves):
            return False
        return all(map(is_new, leaves)) or not cuda_graphs.exist(leaves[0].tensor.device)

    def move_in(self, inventory: Inventory, is_new: Callable[[Leaf], bool]) -> bool:
        """Makes resident whatever can be moved unnoticed, and returns whether there was any.

        `is_new` tells the leaves that were made so recently that no CUDA graph has them.
        """
        self.origins.start(inventory)
        blocks = self._plan(inventory)
        moving = [
            b for b in blocks if b.wants_pool and not b.resident and self._can_move(b, is_new)
        ]
        if not moving:
            return False
        library.gpumemd_run_before_update(self._run, _torch.current_stream(self._device))
        large = sum(block.size for block in moving) >= _NOTABLE_BYTES
        waiting = {block.name for block in moving} - {e.storage for e in self.table.entries}
        entries = [entry for block in blocks for entry in block.entries()]
        try:
            for batch in _batches(moving):
                self._empty_cache(large)
                waiting -= {block.name for block in batch}
                listed = [entry for entry in entries if entry.storage not in waiting]
                self._set_table(self.table._replace(entries=listed))
                self._move(batch)
        finally:
            moves.tell_optimizers(inventory)
            cuda_graphs.retire_stale(self._device)
        self._empty_cache(large)
        return True

    def _empty_cache(self, large: bool) -> None:
        if large and self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _move(self, batch: list[_Block]) -> None:
        index_of = {entry.storage: index for index, entry in enumerate(self.table.entries)}
        homes = self.storages_of([index_of[block.name] for block in batch])
        # Other streams may still use the old memory, or be given it as soon as it is freed.
        self._synchronize()
        for block, home in zip(batch, homes, strict=True):
            old = block.leaves[0].tensor.untyped_storage()
            source = storages.as_bytes(old, block.start, block.size)
            storages.as_bytes(home, 0, block.size).copy_(source)
        self._synchronize()
        for block, home in zip(batch, homes, strict=True):
            unmoved = self.origins.unmoved(block.leaves)
            moves.repoint_all(block.leaves, home, block.start)
            self.origins.note_moves(unmoved)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def publish(
        self, inventory: Inventory, facts: Mapping[str, str], describe: Callable[[], bytes]
    ) -> None:
        """Gives the run the table of a scan, and starts to follow its tensors."""
        blocks = self._plan(inventory)
        index_of = {id(leaf): index for index, leaf in enumerate(inventory.leaves)}
        entries: list[Any] = [None] * len(index_of)
        watched_of: list[Any] = [None] * len(index_of)
        self._data = _torch_reader.zeros(len(entries))
        for block in blocks:
            first = block.leaves[0]
            key = storages.identity(first.tensor.untyped_storage()) if block.resident else None
            plain = not any(
                leaf.is_slice or leaf.fsdp or leaf.entry.shared for leaf in block.leaves
            )
            watched = _Watched([], {}, key, block.wants_pool, plain)
            for leaf, entry in zip(block.leaves, block.entries(), strict=True):
                index = index_of[id(leaf)]
                entries[index], watched_of[index] = entry, watched
                self._data[index] = 0 if block.resident else leaf.tensor.data_ptr()
        self._set_table(Table(entries, facts, describe()))
        self._send_data()
        self.origins.note_scan(inventory)
        self._watched_at = [watched_of[index] for index in inventory.leaf_at]
        for place, index in enumerate(inventory.leaf_at):
            watched_of[index].places.append(place)
            watched_of[index].entries[index] = place
        self._layouts, self._addresses = watch.layouts_and_addresses(inventory.watch.tensors.read())
        self._note_outside([block for block in blocks if not block.resident])

    def _send_data(self) -> None:
        library.gpumemd_run_set_data(self._run, self._data.buffer_info()[0], len(self._data))

    def _note_outside(self, blocks: list[_Block]) -> None:
        wanting = sum(block.size for block in blocks if block.wants_pool)
        self._countdown = self._patience if wanting > _SMALL_BYTES else None
        if wanting >= _NOTABLE_BYTES and not self._warned:
            self._warned = True
            largest = max((block for block in blocks if block.wants_pool), key=lambda b: b.size)
            _log.warning(
                f"{wanting / 2**20:,.0f} MiB of tensors, such as {largest.leaves[0].entry.name!r}, "
                "take their memory twice and are copied by each commit, since another tensor, a "
                "file or a CUDA graph may refer to that memory; call gpumemd.resume before you "
                "make such aliases"
            )

    def follow(self, tensors: list[Any]) -> bool:
        """Takes the watch's tensors before a commit. Returns False if it needs a new scan."""
        layouts, addresses = watch.layouts_and_addresses(tensors)
        if layouts is None or layouts != self._layouts:
            return False
        return addresses == self._addresses or self._follow_replaced(tensors, addresses)

    def count_commit(self) -> bool:
        """Returns whether the tensors that want the pool are due for another try."""
        if self._countdown is None:
            return False
        self._countdown -= 1
        if self._countdown < 0:
            self._patience *= 2
        return self._countdown < 0

    def _follow_replaced(self, tensors: list[Any], addresses: "array[int]") -> bool:
        """Points the table at blocks that now lie elsewhere, if they share memory as before."""
        moved = itertools.compress(self._watched_at, map(operator.ne, addresses, self._addresses))
        blocks = list({id(block): block for block in moved}.values())
        ordered = sorted(addresses)
        if not all(self._has_moved_whole(each, tensors, addresses, ordered) for each in blocks):
            return False
        for block in blocks:
            if block.pool_storage is not None:
                del self._pooled[block.pool_storage]
                block.pool_storage = None
            if block.wants_pool:
                self._countdown = self._patience
            for index, place in block.entries.items():
                self._data[index] = addresses[place]
                self.origins.note(self.table.entries[index].name, tensors[place])
        self._addresses = addresses
        self._send_data()
        return True

    def _has_moved_whole(
        self, block: _Watched, tensors: list[Any], addresses: "array[int]", ordered: list[int]
    ) -> bool:
        if not block.is_plain or len({addresses[i] - self._addresses[i] for i in block.places}) > 1:
            return False
        if block.pool_storage is not None and storages.users(self._pooled[block.pool_storage][0]):
            return False
        index, place = next(iter(block.entries.items()))
        storage = tensors[place].untyped_storage()
        shift = storages.offset_of(tensors[place]) - self.table.entries[index].offset
        start = storage.data_ptr()
        end = start + storage.nbytes()
        inside = bisect.bisect_left(ordered, end) - bisect.bisect_left(ordered, start)
        alone = inside == len(block.places) and storages.identity(storage) not in self._pooled
        return alone and shift % storages.ALIGNMENT == 0

    def release(self) -> None:
        self._pooled.clear()


def _split(leaves: list[Leaf]) -> list[list[Leaf]]:
    """Of one storage's leaves, those that must stay together. The rest get a block each."""
    if len(leaves) == 1:
        return [leaves]
    parts: dict[int, list[Leaf]] = collections.defaultdict(list)
    for leaf in leaves:
        parts[id(leaf) if leaf.is_slice or not leaf.tensor.numel() else 0].append(leaf)
    return list(parts.values())


def _batches(blocks: list[_Block]) -> list[list[_Block]]:
    """Slices go in one batch, since their buffer is freed only once all have left it."""
    batches = [[block for block in blocks if block.leaves[0].is_slice]]
    size = _BATCH_BYTES
    for block in blocks:
        if not block.leaves[0].is_slice:
            if size + block.size > _BATCH_BYTES:
                batches.append([])
                size = 0
            batches[-1].append(block)
            size += block.size
    return [batch for batch in batches if batch]
