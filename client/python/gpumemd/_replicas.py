"""Checks that plain tensors beside DTensors are the same on all ranks, as norms take them to be.

Nothing says which ranks share a plain tensor that differs, such as a local expert's gradient, so
no norm can count it rightly.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import torch

from gpumemd import _agreement, _shards, _torch
from gpumemd.errors import InvalidArgumentError

_PERIOD = 64  # Calls. The powers of two below it are checked too.
_TOLERANCE = 0.01  # Of the norm. Replicas may have been rounded differently.
# Of the largest norm. A gradient that is zero but for rounding, as a key's bias has, is all noise.
_NOISE = 0.001

_calls: collections.Counter[Any] = collections.Counter()


def require_alike(owners: Sequence[torch.Tensor], mesh: Any, gradients: bool = False) -> None:
    """Collective. Compares those plain tensors, or their gradients. A check waits for the GPU."""
    if not owners or mesh.size() == 1 or _torch.is_capturing(owners[0].device):
        return
    key = hash(mesh), gradients, *(each.shape for each in owners)
    _calls[key] += 1
    if _PERIOD % _calls[key] and _calls[key] % _PERIOD:
        return
    tensors = [each.grad if gradients else each.detach() for each in owners]
    own = torch.stack([_signature(each).to(mesh.device_type) for each in tensors])

    def take_largest(values: torch.Tensor) -> None:
        # A value that is not finite on any rank has infinite bounds, and so is not compared.
        _shards.all_reduce(values.nan_to_num_(math.inf, math.inf, math.inf), mesh, largest=True)

    low, high = _agreement.bounds(own, take_largest)
    norms = high[:, 0]
    differs = (high - low).amax(1) > (_TOLERANCE * norms).clamp(min=_NOISE * norms.max())
    for index in differs.nonzero().flatten().tolist():
        raise InvalidArgumentError(
            f"a plain {list(owners[index].shape)} gradient or tensor beside DTensors differs "
            "between ranks, so they have no common norm; average it if it is a replica, and "
            "otherwise make it a DTensor with DTensor.from_local, or pass it on its own"
        )


def _signature(tensor: torch.Tensor | None) -> torch.Tensor:
    """Unrelated large tensors have nearly the same norm, but not the same sum."""
    if tensor is None:
        return torch.zeros(2, dtype=torch.float32)
    norm = torch.linalg.vector_norm(tensor, dtype=torch.float32)
    return torch.stack([norm, tensor.sum(dtype=torch.float32)])
