"""Keeps a trainer's models the same on all its ranks."""

import contextlib
from typing import Any

import torch
from torch.optim import Optimizer

from gpumemd._collectives.averaging import (
    BackwardSync,
    Named,
    broadcast_tensors,
    name_tensors,
    note_replicas,
)
from gpumemd._trainer.config import Config
from gpumemd.communicator import Communicator
from gpumemd.errors import InvalidArgumentError
from gpumemd.parallel import SyncBatchNorm, convert_syncbn_model


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_sharded(optimizer: Optimizer) -> bool:
    """Whether it reduces its own gradients, as DistributedFusedAdam does."""
    return hasattr(optimizer, "no_sync")


class Replicas:
    """All models share one round of averaging, so ranks may differ in which of them they use."""

    def __init__(self, communicator: Communicator, config: Config) -> None:
        self._communicator = communicator
        self._config = config
        self._models: list[torch.nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._sync: BackwardSync | None = None

    def add(self, model: torch.nn.Module, optimizers: list[Optimizer]) -> torch.nn.Module:
        """Collective. Returns the model, which is another only if it was itself a batch norm."""
        size = self._communicator.size
        if size == 1:
            return model
        if any(getattr(each, "process_group_size", size) != size for each in optimizers):
            raise InvalidArgumentError(
                f"a sharded optimizer does not span the trainer's {size} ranks, which would "
                "train apart; give it process_group=trainer.communicator"
            )
        if self._config.sync_batch_norm:
            try:
                model = convert_syncbn_model(model, self._communicator)
            except ValueError as error:
                raise InvalidArgumentError(f"{error}; or set sync_batch_norm to false") from None
        for layer in model.modules():
            if isinstance(layer, SyncBatchNorm) and layer.process_group is None:
                layer.process_group = self._communicator
        self._models.append(model)
        self._optimizers += optimizers
        self._watch(model)
        for optimizer in optimizers:
            note_replicas(optimizer, self._communicator)
        return model

    def _watch(self, newest: torch.nn.Module) -> None:
        models, optimizers = self._models, self._optimizers

        def list_parameters() -> Named:
            named = [pair for model in models for pair in model.named_parameters()]
            stepped = (p for each in optimizers for p in parameters_of(each))
            theirs = {id(p) for each in filter(is_sharded, optimizers) for p in parameters_of(each)}
            return [pair for pair in name_tensors([*named, *stepped]) if id(pair[1]) not in theirs]

        overlap = self._config.overlap
        if overlap is None:
            # A rank that lacks a gradient would send its bucket after a batch norm's collective,
            # where the others send it before.
            layers = (layer for model in models for layer in model.modules())
            overlap = not any(isinstance(layer, SyncBatchNorm) for layer in layers)
        self._sync = None  # Its hooks go first.
        self._sync = BackwardSync(self._communicator, list_parameters, overlap)
        state = [*name_tensors(newest, buffers=True), *self._sync.adopt_parameters()]
        broadcast_tensors(self._communicator, name_tensors(state), 0)

    def no_sync(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._sync is None else self._sync.no_sync()

    def ensure_averaged(self) -> None:
        if self._sync is not None:
            if fresh := self._sync.adopt_parameters():
                broadcast_tensors(self._communicator, fresh, 0)
            self._sync.ensure_averaged()

    def expect_new_gradients(self) -> None:
        if self._sync is not None:
            self._sync.expect_new_gradients()

    def close(self) -> None:
        self._sync = None
