"""Batch normalisation over several ranks, under Apex's names."""

from gpumemd.parallel.sync_batch_norm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

__all__ = ["SyncBatchNorm", "convert_syncbn_model", "create_syncbn_process_group"]
