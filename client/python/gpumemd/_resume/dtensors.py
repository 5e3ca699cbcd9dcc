"""DTensor parameters, such as FSDP2's, whose local shards are what the pool holds."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import torch

from gpumemd.errors import InvalidArgumentError


def fsdp_records(modules: Iterable[Any]) -> dict[int, Any]:
    """FSDP2's own record of each parameter, by the parameter's id. Leaves the modules sharded."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    records = {}
    sharded: Any = getattr(fsdp, "FSDPModule", ())
    for module in modules:
        if isinstance(module, sharded):
            state = module._get_fsdp_state()
            module.reshard()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                for record in group.fsdp_params:
                    record.reset_sharded_param()  # As its first forward would.
                    records[id(record.sharded_param)] = record
    return records


class Shard:
    """One rank's part of a parameter. FSDP2 gathers from memory padded to the longest part."""

    def __init__(self, name: str, tensor: Any, record: Any) -> None:
        self._tensor, self._record = tensor, record
        self.local_shape: torch.Size = tensor._local_tensor.shape
        if tensor.is_meta:
            raise InvalidArgumentError(
                f"{name!r} is a DTensor on the meta device; call the model's to_empty() first"
            )
        if not tensor._local_tensor.is_contiguous():
            raise InvalidArgumentError(f"the shard of {name!r} is not contiguous; make it so")
        self.shape = self.local_shape if record is None else record.padded_sharded_param_size
        self.padded = self.shape.numel() != self.local_shape.numel()
        cuts = [(dim, p) for dim, p in enumerate(tensor.placements) if not p.is_replicate()]
        self.replicated = not cuts
        # Its first element in the whole tensor, if it is one range of that.
        self.start: int | None = None
        if len(cuts) == 1 and type(cuts[0][1]).__name__ == "Shard" and cuts[0][1].dim == 0:
            mesh, dim, rows = tensor.device_mesh, cuts[0][0], tensor.shape[0]
            first = min(rows, mesh.get_local_rank(dim) * -(-rows // mesh.size(dim)))
            self.start = first * math.prod(tensor.shape[1:])
        self._home: torch.Tensor | None = None

    def _local(self, home: torch.Tensor) -> torch.Tensor:
        return home.view(-1)[: self.local_shape.numel()].view(self.local_shape)

    def move_into(self, home: torch.Tensor, copy: bool) -> None:
        local = self._local(home)
        if copy:
            local.copy_(self._tensor._local_tensor.detach())
        self._tensor._local_tensor, self._home = local, home
        if self._record is not None:
            self._record._sharded_param_data = home.view(-1)

    def move_out(self) -> None:
        if self._home is not None:
            self.move_into(self._home.clone(), copy=False)

    def wrap(self, home: torch.Tensor) -> torch.Tensor:
        """State of the local shard, as a DTensor like the parameter."""
        like = self._tensor
        state: torch.Tensor = type(like).from_local(
            self._local(home),
            like.device_mesh,
            like.placements,
            run_check=False,
            shape=like.shape,
            stride=like.stride(),
        )
        return state
