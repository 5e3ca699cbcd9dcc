"""Finds out, with one all-reduce, whether the ranks of a group hold the same numbers."""

from collections.abc import Callable

import torch

# Collective. Replaces each element of a tensor by its largest value on any rank.
TakeLargest = Callable[[torch.Tensor], object]


def bounds(values: torch.Tensor, take_largest: TakeLargest) -> tuple[torch.Tensor, torch.Tensor]:
    """Collective. Returns each element's smallest and largest value on any rank."""
    both = torch.stack([-values, values])
    take_largest(both)
    return -both[0], both[1]


def is_same_on_all(number: int, device: torch.device, take_largest: TakeLargest) -> bool:
    """Collective. The answer is the same on every rank. The number must fit in 63 bits."""
    return torch.equal(*bounds(torch.tensor([number], device=device), take_largest))
