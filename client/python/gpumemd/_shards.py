"""DTensors, such as FSDP2's parameters: their local shards, and the ranks that hold the rest."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import torch

from gpumemd.errors import InvalidArgumentError


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """The tensor itself, or this rank's shard of it."""
    shard = tensor._local_tensor if is_sharded(tensor) else tensor
    return shard.wait() if hasattr(shard, "trigger_wait") else shard  # type: ignore[no-any-return]


def placed_like(tensor: Any, model: Any) -> Any:
    """`tensor`, sharded as `model` is. Partial sums are reduced."""
    if is_sharded(tensor) and is_sharded(model) and tensor.placements != model.placements:
        return tensor.redistribute(placements=model.placements)
    return tensor


def whole(tensor: Any) -> torch.Tensor:
    """Collective. All of a DTensor."""
    return local(tensor.full_tensor())


def split_like(tensor: torch.Tensor, model: Any) -> torch.Tensor:
    """This rank's part of a tensor that all ranks have, as a DTensor like `model`."""
    mesh = model.device_mesh
    copies = [sys.modules["torch.distributed.tensor"].Replicate()] * mesh.ndim
    part: torch.Tensor = placed_like(type(model).from_local(tensor, mesh, copies), model)
    return part


def widest_mesh(tensors: Iterable[Any]) -> Any:
    """The mesh that covers those of all the DTensors; None if there are none."""
    meshes = {tensor.device_mesh for tensor in tensors if is_sharded(tensor)}
    widest = max(meshes, key=lambda mesh: (mesh.size(), mesh.ndim, repr(mesh)), default=None)
    if widest is not None and len(meshes) > 1:
        ranks = set(widest.mesh.flatten().tolist())
        if not all(ranks.issuperset(mesh.mesh.flatten().tolist()) for mesh in meshes):
            raise InvalidArgumentError(
                "no one device mesh covers all these DTensors, so they have no common norm; "
                "pass those of each mesh on their own"
            )
    return widest


def groups_of(mesh: Any) -> list[Any]:
    """The process groups over which a sum, taken in turn, covers the mesh."""
    return [] if mesh is None else [mesh.get_group(dim) for dim in range(mesh.ndim)]


def all_reduce(values: torch.Tensor, mesh: Any, largest: bool) -> None:
    """In place: the sum over the mesh, or the largest."""
    op = torch.distributed.ReduceOp
    for group in groups_of(mesh):
        torch.distributed.all_reduce(values, op.MAX if largest else op.SUM, group)


def replicas(tensor: Any, mesh: Any) -> int:
    """How many ranks of `mesh` hold the same shard. A plain tensor is on all of them."""
    if mesh is None:
        return 1
    shards = 1
    if is_sharded(tensor):
        if any(placement.is_partial() for placement in tensor.placements):
            raise InvalidArgumentError("a DTensor holds partial sums; redistribute it first")
        pairs = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        shards = math.prod(size for size, placement in pairs if not placement.is_replicate())
    return int(mesh.size()) // shards
