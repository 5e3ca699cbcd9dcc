"""Fused optimizers with Apex's names, for CUDA and CPU tensors. They need no daemon."""

from gpumemd.optimizers.fused_adam import FusedAdam

__all__ = ["FusedAdam"]
