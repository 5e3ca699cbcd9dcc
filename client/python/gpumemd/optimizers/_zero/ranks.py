"""The grid of ranks: shards by replicas."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from gpumemd import _native, _shared, _torch
from gpumemd._agreement import is_same_on_all
from gpumemd._collectives import abi, batch_norms, interleaving
from gpumemd._collectives.group import members_of, native_communicator
from gpumemd._native import library
from gpumemd.errors import InvalidArgumentError


class Grid:
    def __init__(self, everyone: Any, shards: Any, replicas: Any, device: torch.device) -> None:
        self._device = device
        self.groups = [everyone if shards is None else shards]
        self.groups += [] if replicas is None else [replicas]
        self.everyone = native_communicator(everyone, device)
        self.shards = native_communicator(self.groups[0], device)
        self.replicas = None if replicas is None else native_communicator(replicas, device)
        self.replica_count = 1 if self.replicas is None else self.replicas.size
        if self.shards.size * self.replica_count != self.everyone.size:
            raise InvalidArgumentError(
                f"process_group has {self.everyone.size} ranks, which is not the "
                f"{self.shards.size} of distributed_process_group times the {self.replica_count} "
                "of redundant_process_group; make the groups a grid"
            )
        self._members = members_of(everyone)
        self._watch: interleaving.Watch | None = None
        self._has_batch_norms: bool | None = None
        # The sharded optimizers that use this communicator, oldest first.
        self._enrolled = vars(self.everyone).setdefault("sharded", weakref.WeakKeyDictionary())

    def enrol(self, optimizer: Any) -> None:
        """Call it whenever the optimizer has new parameters."""
        self._has_batch_norms = None
        self._enrolled.setdefault(optimizer)
        if self._watch is None:
            self._watch = interleaving.Watch(
                self.everyone, self._members, optimizer._complete_round_early
            )

    def optimizers(self) -> list[Any]:
        """Those that share the group, in the order in which every rank ends their rounds."""
        return list(self._enrolled)[::-1]

    def may_overlap(self, optimizer: Any, parameters: Iterable[torch.Tensor]) -> bool:
        """Whether its buckets may be sent during backward, where no other collective can be."""
        waits = self._watch is not None and self._watch.buckets_wait
        return not waits and self.any_may_overlap(optimizer, parameters)

    def any_may_overlap(self, optimizer: Any, parameters: Iterable[torch.Tensor]) -> bool:
        """The same for any rank. The answer is the same on all."""
        if self._has_batch_norms is None:
            self._has_batch_norms = batch_norms.are_among(parameters)
        groups = (self.everyone, self.shards, self.replicas)
        if self._has_batch_norms or any(map(batch_norms.use, groups)):
            return False
        return self.optimizers()[0] is optimizer

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives every rank the first rank's values of dense tensors."""
        if self.everyone.size == 1:
            return
        byte, stream = _native.dtype_code("uint8"), _torch.current_stream(self._device)
        for tensor in tensors:
            if _shared.source_of(tensor):
                _shared.receive(tensor, lambda received: self.broadcast([received]))
                continue
            at = tensor.data_ptr()
            call = abi.Collective(abi.BROADCAST, byte, at, at, tensor.nbytes, stream=stream)
            library.gpumemd_communicator_run(self.everyone, ctypes.byref(call))

    def largest(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place: each element's largest value on any rank."""
        at, stream = tensor.data_ptr(), _torch.current_stream(self._device)
        code, op = _native.dtype_code(tensor.dtype), abi.OPS.index("max")
        call = abi.Collective(abi.ALL_REDUCE, code, at, at, tensor.numel(), op, stream=stream)
        library.gpumemd_communicator_run(self.everyone, ctypes.byref(call))
        return tensor

    def first_ranks(self, numbers: list[int]) -> list[int]:
        """The first rank's list, which is as long as this one."""
        if self.everyone.size == 1:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self._device)
        self.broadcast([tensor])
        return tensor.tolist()

    def require_same(self, fingerprint: int, what: str) -> None:
        """Raises on every rank unless all have the same number."""
        if self.everyone.size > 1 and not is_same_on_all(fingerprint, self._device, self.largest):
            raise InvalidArgumentError(f"the ranks differ in {what}; give all of them the same")
