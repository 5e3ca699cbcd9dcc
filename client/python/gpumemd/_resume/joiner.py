"""Makes one tensor of a list that gains one with each batch, such as an epoch's predictions.

Each tensor of a job takes a commit some time, and a commit at which a tensor is added or changes
its shape is slow. So the items are copied into one tensor, which has room to grow.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from gpumemd._resume import trees

Shapes = Sequence[tuple[int, ...]]

_LEAST_ROOM = 256
# A list that has stopped growing may be state that is written through `.data` or by a CUDA graph,
# which leaves no sign. So it is copied anew each time, if it has no more items than this.
_MOST_RECOPIED = 256


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write in place. PyTorch keeps no count for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


class Joiner:
    """Follows one list."""

    def __init__(self) -> None:
        self._items: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._shapes: list[tuple[int, ...]] = []
        self._joined: torch.Tensor | None = None
        self._used = 0

    def join(self, items: list[Any]) -> tuple[torch.Tensor, Shapes] | None:
        """None unless it has tensors, and all are dense and of one dtype and device."""
        is_continued = (
            (len(items) > len(self._items) or len(items) == len(self._items) > _MOST_RECOPIED)
            and all(map(operator.is_, items, self._items))
            and list(map(version_of, self._items)) == self._versions
        )
        if not is_continued:
            self._items, self._versions, self._shapes, self._used = [], [], [], 0
        if new := items[len(self._items) :]:
            if not all(type(each) is torch.Tensor and trees.fits_table(each) for each in new):
                return None
            if len({(each.dtype, each.device) for each in (items[0], *new)}) > 1:
                return None
            self._append(new)
        return (self._joined, tuple(self._shapes)) if items and self._joined is not None else None

    def _append(self, new: list[torch.Tensor]) -> None:
        start, old = self._used, self._joined
        self._used += sum(each.numel() for each in new)
        is_alike = old is not None and (old.dtype, old.device) == (new[0].dtype, new[0].device)
        with torch.inference_mode(False), torch.no_grad():
            if old is None or not is_alike or len(old) < self._used:
                room = max(2 * start, self._used, _LEAST_ROOM)
                self._joined = torch.zeros(room, dtype=new[0].dtype, device=new[0].device)
                if old is not None and start:
                    self._joined[:start] = old[:start]
            assert self._joined is not None
            self._joined[start : self._used] = torch.cat([each.flatten() for each in new])
        self._items += new
        self._versions += map(version_of, new)
        self._shapes += (tuple(each.shape) for each in new)


def split(joined: torch.Tensor, shapes: Shapes) -> list[torch.Tensor]:
    """Copies of the items that `Joiner.join` was given."""
    sizes = [math.prod(shape) for shape in shapes]
    pieces = torch.split(joined[: sum(sizes)], sizes)
    return [piece.reshape(shape).clone() for piece, shape in zip(pieces, shapes, strict=True)]
