"""A DistributedFusedAdam under resume: its shard's place in the pool, and what it has staged."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gpumemd import _abi, _log
from gpumemd._native import Handle, library
from gpumemd._resume.stage import Staging
from gpumemd.errors import Error
from gpumemd.optimizers import DistributedFusedAdam
from gpumemd.optimizers._zero.shards import describe
from gpumemd.pool import Pool


class ShardedStage(Staging):
    def __init__(self, optimizer: DistributedFusedAdam) -> None:
        """Collective."""
        super().__init__()
        self._optimizer = optimizer
        optimizer._stage = None
        optimizer._unshard()
        if optimizer._options.contiguous_parameters:
            optimizer._options.contiguous_parameters = False
            _log.warning("contiguous_param_buffer is off, since the weights lie in the job's pool")
        self._members = optimizer._members()
        self.parameters = list(self._members)
        # In these, `weight` is an index into `parameters`.
        self.fragments = describe(self._members, optimizer._ranks().shards, optimizer._options)
        self._attached = False
        self._pruned = False

    def attach(
        self,
        handle: Handle,
        pool: Pool,
        names: Mapping[int, str],
        first_time: bool,
        on_step: Callable[[bool], None],
    ) -> None:
        """Collective. The parameters are in the pool by now."""
        optimizer = self._optimizer
        if not first_time:
            optimizer._parked, optimizer._masks = {}, {}
            for parameter in self.parameters:
                parameter.grad = None
        optimizer._shard(self._members, handle)
        self._attached = True
        if not first_time:
            self._gather_masks(handle, pool, names)
        self._on_step = on_step
        optimizer._stage = self

    def restart_masters(self) -> None:
        """After a new job's weights were filled in."""
        shards = self._optimizer._sharded()
        for parameter in shards.parameters:
            if shards.has_master(parameter):
                shards.write_state(parameter, {})

    def _gather_masks(self, handle: Handle, pool: Pool, names: Mapping[int, str]) -> None:
        """The optimizer's state_dict has whole masks, and the pool only this rank's parts."""
        optimizer = self._optimizer
        native = (_abi.Parameter * len(self.fragments))()
        library.gpumemd_optimizer_parameters(handle, native, len(native))
        held: dict[int, list[int]] = {}
        for fragment, entry in zip(self.fragments, native, strict=True):
            if entry.masked:
                held.setdefault(fragment.weight, []).append(fragment.fragment_start)
        grid = optimizer._ranks()
        where: dict[str, Any] = {"dtype": torch.uint8, "device": optimizer.device}
        masked = torch.tensor([i in held for i in range(len(self.parameters))], **where)
        for i in grid.largest(masked).nonzero().flatten().tolist():
            parameter = self.parameters[i]
            mask = torch.zeros((parameter.numel() + 7) // 8, **where)
            for start in held.get(i, ()):
                part = pool.tensor(f"masks/{names[id(parameter)]}@{start}")
                mask[start // 8 : start // 8 + len(part)] = part
            optimizer._masks[parameter] = grid.largest(mask).cpu()

    @property
    def pending(self) -> bool:
        return self.stepped or self._pruned

    def mask_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        mask = self._optimizer._masks.get(parameter)
        return None if mask is None else mask.to(parameter.device)

    def has_gradients(self) -> bool:
        shards = self._optimizer._shards
        return self._optimizer._took_gradients or bool(shards and shards.leftovers())

    def check_step(self, grad_scaler: Any) -> None:
        self._require_open()
        self.require_committed("the next optimizer.step()")
        if grad_scaler is not None and grad_scaler.is_enabled():
            raise Error(
                "a sharded step finds an overflow only at run.commit(), too late for a "
                "GradScaler; use gpumemd.optimizers.LossScaler"
            )
        self._on_step("overflow_flag" in vars(self._optimizer))

    def hold_step(self, inputs: object) -> None:
        self.stepped = True
        self._held.append(inputs)
        shards = self._optimizer._sharded()
        for index in shards.leftovers():
            self._held.append(shards.parameters[index].grad)
            shards.parameters[index].grad = None

    def hold_masks(self, masks: object) -> None:
        self._pruned = True
        self._held.append(masks)

    def after_commit(self) -> None:
        if self.pending:
            self._optimizer._sharded().after_update(self.stepped)
        self._discard()

    def release(self) -> None:
        super().release()
        self._optimizer.param_sync()

    def leave_pool(self) -> None:
        """After `release`: gives the optimizer a copy of its shard's state."""
        if self._attached:
            self._attached = False
            self._optimizer._sharded().leave_run()
            self._optimizer._took_gradients = False

    def _discard(self) -> None:
        super()._discard()
        self._pruned = False


def renumbered(fragment: ctypes.Structure, weight: int, optimizer: int) -> _abi.Trained:
    row = _abi.Trained.from_buffer_copy(fragment)
    row.weight, row.optimizer = weight, optimizer
    return row
