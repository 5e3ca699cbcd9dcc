"""Remembers a successor's tensors, to undo or to notice what is written before its loop goes on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from gpumemd._resume import abi, cuda_graphs, storages, trees
from gpumemd._resume.attribute_values import have_one_layout
from gpumemd._resume.inventory import Inventory, Leaf

# Buffers and tensors of `extra` are copied, the smallest first, until they take this much.
_MOST_COPIED_BYTES = 256 << 20
_WORD = 8


class _Copy(NamedTuple):
    leaf: Leaf
    values: torch.Tensor


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of the 64-bit words of its memory. It neither copies that nor waits for the GPU.

    A sum of 32-bit words would often stay the same when each value is halved.
    """
    storage, start = tensor.untyped_storage(), storages.offset_of(tensor)
    end = start + storages.extent(tensor.shape, tensor.stride(), tensor.dtype)
    first, last = -(-start // _WORD) * _WORD, end // _WORD * _WORD
    if first >= last:
        return storages.as_bytes(storage, start, end - start).sum()
    total = storages.view(storage, first, torch.int64, [(last - first) // _WORD], [1]).sum()
    for begin, stop in (start, first), (last, end):
        if begin < stop:
            total = total + storages.as_bytes(storage, begin, stop - begin).sum()
    return total


def _checksums(leaves: Sequence[Leaf]) -> dict[str, int]:
    """By name. It waits for the GPU once."""
    sums: dict[str, int] = {}
    for device in {leaf.tensor.device for leaf in leaves}:
        near = [leaf for leaf in leaves if leaf.tensor.device == device]
        values = torch.stack([checksum(leaf.tensor) for leaf in near]).tolist()
        sums.update(zip((leaf.entry.name for leaf in near), values, strict=True))
    return sums


def _followed(inventory: Inventory) -> list[Leaf]:
    """Leaves out shared weights, which cannot be written, and options such as a rate."""
    return [
        leaf
        for leaf in inventory.leaves
        if leaf.entry.shared is None
        if leaf.entry.role != abi.STATE_OPTIMIZER or leaf.owner != leaf.entry.name
    ]


def _smallest(leaves: Iterable[Leaf]) -> Iterable[Leaf]:
    room = _MOST_COPIED_BYTES
    for leaf in sorted(leaves, key=lambda each: each.tensor.nbytes):
        if (room := room - leaf.tensor.nbytes) >= 0:
            yield leaf


class HeldTensors:
    """Of weights and optimizer state it keeps only checksums, since copies would double them."""

    def __init__(self, inventory: Inventory, device: torch.device) -> None:
        leaves = _followed(inventory)
        self._device = device
        self._sums = _checksums(leaves)
        self._shapes = {leaf.entry.name: leaf.entry.shape for leaf in leaves}
        self._states = {x.entry.name for x in leaves if x.entry.role == abi.STATE_OPTIMIZER}
        buffers = _smallest(leaf for leaf in leaves if leaf.entry.role == abi.STATE_BUFFER)
        self._copies = [_Copy(leaf, leaf.tensor.detach().clone()) for leaf in buffers]

    def replacements(self) -> list[torch.Tensor | None]:
        """For `rewind`. Call it before the containers of `extra` are rewound."""
        found = []
        for leaf, _ in self._copies:
            holder, key = leaf.place
            own = holder.get(key) if isinstance(holder, dict) else trees.item_at(holder, key)
            fits = type(own) is type(leaf.tensor) and have_one_layout(own, leaf.tensor)
            found.append(own if fits and own is not leaf.tensor else None)
        return found

    def rewind(self, replacements: Sequence[torch.Tensor | None]) -> None:
        sums = _checksums([each.leaf for each in self._copies])
        for (leaf, values), other in zip(self._copies, replacements, strict=True):
            name, tensor = leaf.entry.name, leaf.tensor
            if other is not None:
                # A CUDA graph that has been captured since will go on using the new one.
                if other.device == tensor.device and cuda_graphs.exist(self._device):
                    tensor = other
                leaf.place[0][leaf.place[1]] = tensor
            elif sums[name] == self._sums[name]:
                continue
            if have_one_layout(tensor, values):
                storages.copy_values(tensor, values)

    def written(self, inventory: Inventory) -> list[str]:
        """The names of those that still differ. One that has another shape is a cache."""
        leaves = _followed(inventory)
        copied = {each.leaf.entry.name for each in self._copies}
        alike = [
            leaf
            for leaf in leaves
            if leaf.entry.name not in copied
            if leaf.entry.shape == self._shapes.get(leaf.entry.name)
        ]
        gone = self._states - {leaf.entry.name for leaf in leaves}
        differing = (name for name, now in _checksums(alike).items() if now != self._sums[name])
        return [*differing, *sorted(gone)]
