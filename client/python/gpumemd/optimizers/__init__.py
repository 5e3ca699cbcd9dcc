"""Fused optimizers with Apex's and PyTorch's names, for CUDA and CPU tensors. They need no daemon."""

from gpumemd.optimizers.base import FusedOptimizer
from gpumemd.optimizers.distributed_fused_adam import DistributedFusedAdam
from gpumemd.optimizers.loss_scaler import LossScaler
from gpumemd.optimizers.muon import Muon
from gpumemd.optimizers.rules import AdamW, FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD

__all__ = [
    "AdamW",
    "DistributedFusedAdam",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedNovoGrad",
    "FusedOptimizer",
    "FusedSGD",
    "LossScaler",
    "Muon",
]
