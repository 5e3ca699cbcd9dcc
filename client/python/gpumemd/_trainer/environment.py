"""What the Trainer makes of the machine: its device, precision and seeds."""

import contextlib
import os
import random

import torch

from gpumemd._trainer.config import Config
from gpumemd.errors import Error


def choose_device(config: Config, local_rank: int, bound: torch.device | None) -> torch.device:
    """Makes a GPU the current one. `bound` is the only one that the process group takes, if any."""
    gpus = torch.cuda.device_count()
    if config.device == "cpu" or (config.device == "auto" and gpus == 0 and not config.gpu_ids):
        return torch.device("cpu")
    if config.gpu_ids:
        if local_rank >= len(config.gpu_ids):
            raise Error(
                f"local rank {local_rank} has no entry in gpu_ids {list(config.gpu_ids)}; list a "
                "GPU for each rank of a node"
            )
        index = config.gpu_ids[local_rank]
        if bound is not None and bound.index != index:
            raise Error(
                f"gpu_ids gives local rank {local_rank} GPU {index}, and PyTorch has bound its "
                f"process group to {bound}; give that GPU to init_process_group as device_id, or "
                "choose the GPUs with CUDA_VISIBLE_DEVICES"
            )
    elif bound is not None:
        index = bound.index
    else:
        # Slurm and Ray show each rank its own GPU alone.
        index = 0 if gpus == 1 and "CUDA_VISIBLE_DEVICES" in os.environ else local_rank
    if index >= gpus:
        raise Error(
            f"local rank {local_rank} needs GPU {index}, and PyTorch sees {gpus}; check nvidia-smi "
            'and gpu_ids, start fewer ranks, or set device to "cpu"',
            "NOT_FOUND",
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_precision(config: Config, device: torch.device) -> torch.dtype | None:
    if not config.mixed_precision:
        return None
    has_bfloat16 = device.type == "cpu" or torch.cuda.get_device_capability(device)[0] >= 8
    if config.precision == "float16" or (config.precision == "auto" and not has_bfloat16):
        return torch.float16
    return torch.bfloat16


def seed_generators(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    with contextlib.suppress(ImportError):
        import numpy  # noqa: PLC0415

        numpy.random.seed(seed % 2**32)
