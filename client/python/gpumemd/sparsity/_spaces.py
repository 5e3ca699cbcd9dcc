"""Sets of channels that must be permuted together, and the tensors that they index."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch


class Space:
    """Channels that share one order. Those found to be the same are merged, as in union-find."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Channels may move only within runs of this many.
        self.block = size
        # Why they may not move at all.
        self.pinned = ""
        self._parent = self

    @property
    def root(self) -> "Space":
        space = self
        while space._parent is not space:
            space._parent = space._parent._parent
            space = space._parent
        return space

    def pin(self, reason: str) -> None:
        self.root.pinned = self.root.pinned or reason

    def confine(self, block: int) -> None:
        self.root.block = math.gcd(self.root.block, block)

    def merge(self, other: "Space") -> None:
        self.confine(other.root.block)
        self.pin(other.root.pinned)
        other.root._parent = self.root


# What lies along one dimension, end to end: spaces, each channel of which takes so many places.
Layout = tuple[tuple[Space, int], ...]


def fresh(size: int) -> Layout:
    return ((Space(size), 1),)


def width(layout: Layout) -> int:
    return sum(space.size * repeat for space, repeat in layout)


def stretched(layout: Layout, factor: int) -> Layout:
    return tuple((space, repeat * factor) for space, repeat in layout)


def pin(layout: Layout, reason: str) -> None:
    for space, _ in layout:
        space.pin(reason)


def unify(first: Layout, second: Layout) -> None:
    """Requires the two to keep the same order."""
    if [(s.size, repeat) for s, repeat in first] != [(s.size, repeat) for s, repeat in second]:
        pin(first + second, "they meet channels that are divided otherwise")
        return
    for (one, _), (other, _) in zip(first, second, strict=True):
        one.merge(other)


def split_into_groups(layout: Layout, groups: int) -> None:
    """Keeps each channel within its group."""
    size, start = width(layout) // groups, 0
    for space, repeat in layout:
        # Within this space, the boundaries between groups.
        for boundary in range(-start % size, space.size * repeat, size):
            space.confine(boundary // repeat if boundary % repeat == 0 else 1)
        start += space.size * repeat


@dataclass
class Binding:
    """A dimension of a tensor that follows a layout.

    A grouped convolution's weight has only one group's inputs along `dim`: the layout covers
    `groups` of those, one for each run of output channels.
    """

    tensor: torch.Tensor
    dim: int
    layout: Layout
    groups: int = 1

    def parts(self) -> Iterator[tuple[Space, int, int]]:
        """Each space's root, its repeat and where it starts."""
        start = 0
        for space, repeat in self.layout:
            yield space.root, repeat, start
            start += space.size * repeat

    def columns(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as a matrix, with a column for each place of the layout."""
        moved = (
            torch.unflatten(tensor, 0, (self.groups, -1)).movedim(self.dim + 1, -1).movedim(0, -2)
        )
        return moved.reshape(-1, width(self.layout))

    def index(self, orders: dict[Space, torch.Tensor]) -> torch.Tensor | None:
        """The order of the layout's places; None if it stays as it is."""
        if not any(space in orders for space, _, _ in self.parts()):
            return None
        index = torch.arange(width(self.layout), device="cpu")
        for space, repeat, start in self.parts():
            if space in orders:
                places = index[start : start + space.size * repeat].view(-1, repeat)
                places.copy_(places[orders[space]])
        return index

    def permute(self, tensor: torch.Tensor, index: torch.Tensor) -> None:
        """In place; also for a moment, which may be reduced along any dimension."""
        if tensor.shape[self.dim] == 1:
            return
        index = index.to(tensor.device)
        if self.groups == 1:
            tensor.copy_(tensor.index_select(self.dim, index))
            return
        local = index.view(self.groups, -1) % tensor.shape[self.dim]
        for part, order in zip(tensor.chunk(self.groups), local, strict=False):
            part.copy_(part.index_select(self.dim, order))


class Bindings:
    """Every tensor that a model's spaces index."""

    def __init__(self, saved: Collection[torch.Tensor]) -> None:
        """Only the `saved` tensors may move: any other would come back in its old order."""
        self._saved = saved
        self.of: dict[torch.Tensor, dict[int, Binding]] = {}
        self._pinned: dict[torch.Tensor, str] = {}

    def bind(self, tensor: torch.Tensor | None, dim: int, layout: Layout, groups: int = 1) -> None:
        if tensor is None:
            return
        if tensor not in self._saved:
            self.pin(tensor, "they meet a tensor that no checkpoint holds")
        if tensor.shape[dim] * groups != width(layout):
            self.pin(tensor, "their number does not match a weight's")
            pin(layout, "their number does not match a weight's")
            return
        known = self.of.setdefault(tensor, {}).setdefault(dim, Binding(tensor, dim, layout, groups))
        unify(known.layout, layout)
        pin(layout, self._pinned.get(tensor, ""))

    def pin(self, tensor: torch.Tensor, reason: str) -> None:
        """Nothing may move this tensor's elements, whatever is bound to it later."""
        self._pinned.setdefault(tensor, reason)
        for binding in self.of.get(tensor, {}).values():
            pin(binding.layout, reason)

    def fix_except(self, tensor: torch.Tensor, free: int) -> None:
        """For a use of the tensor that relies on the order of all its dimensions but one."""
        for dim, size in enumerate(tensor.shape):
            if dim != free:
                layout = fresh(size)
                pin(layout, "a weight is also used in another way")
                self.bind(tensor, dim, layout)

    def why_pinned(self, tensor: torch.Tensor) -> str:
        return self._pinned.get(tensor, "")

    def pin_all(self, tensors: Sequence[torch.Tensor], reason: str) -> None:
        for tensor in tensors:
            self.pin(tensor, reason)
