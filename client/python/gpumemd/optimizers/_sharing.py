"""Finds the ranks among which Muon can share out its matrices."""

import gc
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gpumemd import _shards
from gpumemd._agreement import is_same_on_all
from gpumemd.errors import InvalidArgumentError

# Other communication hooks may leave the ranks with different gradients.
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")


def _divided(matrix: Any) -> list[tuple[int, Any]]:
    """Each dimension of its mesh that has several ranks, with the placement there."""
    if not _shards.is_sharded(matrix):
        return []
    return [each for each in enumerate(matrix.placements) if matrix.device_mesh.size(each[0]) > 1]


def row_dimension(matrix: Any) -> int | None:
    """The dimension of its mesh along which its rows are divided, if they are."""
    shards = [(i, placement) for i, placement in _divided(matrix) if not placement.is_replicate()]
    if not shards:
        return None
    (dimension, placement), *others = shards
    if others or type(placement).__name__ != "Shard" or placement.dim != 0:
        raise InvalidArgumentError(
            f"Muon takes a matrix that is divided by rows along one dimension of its mesh, as "
            f'FSDP2 does, not as {matrix.placements}; put it in a group with "use_muon": False'
        )
    return dimension


def groups_of_mesh(matrices: list[Any]) -> tuple[Any, Any]:
    """The process groups of the ranks with the other rows, and with copies. Each may be None."""
    shards, replicas = set(), set()
    for matrix in matrices:
        if (dimension := row_dimension(matrix)) is not None:
            shards.add(matrix.device_mesh.get_group(dimension))
        copies = [i for i, placement in _divided(matrix) if placement.is_replicate()]
        replicas.add(matrix.device_mesh.get_group(copies[0]) if copies else None)
    if len(shards) > 1:
        raise InvalidArgumentError(
            "these matrices are divided among different groups of ranks; give those of each "
            "device mesh a Muon of their own"
        )
    return next(iter(shards), None), replicas.pop() if len(replicas) == 1 else None


class Ddp:
    """The DistributedDataParallel that averages an optimizer's gradients.

    Nothing leads from a parameter to it, so it is looked for among all objects.
    """

    def __init__(self) -> None:
        self._found: weakref.ref[Any] | None = None
        self._has_diverged = False

    def is_replicating(self) -> bool:
        """Whether the one that was found gives all ranks the same gradients and steps."""
        ddp = None if self._found is None else self._found()
        # This flag is off after a forward pass under no_sync. The momenta then differ for good.
        self._has_diverged |= ddp is not None and not ddp.require_forward_param_sync
        if ddp is None or ddp._join_config.enable or self._has_diverged:
            return False
        modules = (getattr(hook, "__module__", "") for hook, _ in ddp._comm_hooks)
        return all(module.endswith(_AVERAGING_HOOKS) for module in modules)

    def group_for(self, matrices: list[torch.Tensor], optimizer: object) -> Any:
        """Collective, if there is one. Its group, if all ranks step these same matrices."""
        self._found = None
        distributed = torch.distributed
        is_running = distributed.is_available() and distributed.is_initialized()
        if not matrices or not is_running or distributed.get_world_size() == 1:
            return None
        # By their types, since isinstance would wake lazy proxies.
        kinds = DistributedDataParallel, torch.optim.Optimizer
        candidates = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        # ZeroRedundancyOptimizer has already given each rank its own parameters.
        if any(vars(each).get("optim") is optimizer for each in candidates):
            return None
        for ddp in candidates:
            numbers = {id(p): i for i, p in enumerate(vars(ddp).get("_module_parameters", ()))}
            if all(id(matrix) in numbers for matrix in matrices):
                self._found = weakref.ref(ddp)
                if self.is_replicating() and _all_same(ddp, [numbers[id(m)] for m in matrices]):
                    return ddp.process_group
                break
        return None


def _all_same(ddp: Any, numbers: list[int]) -> bool:
    device = ddp._module_parameters[numbers[0]].device
    largest = torch.distributed.ReduceOp.MAX
    return is_same_on_all(
        hash(tuple(numbers)) >> 2,
        device,
        lambda values: torch.distributed.all_reduce(values, largest, ddp.process_group),
    )
