"""Starts a rank under torchrun, also where there are more ranks than GPUs."""

import ctypes
import os

import torch
import torch.distributed as dist

from gpumemd import nccl_allocator


def start() -> None:
    gpus = torch.cuda.device_count()
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        version = ctypes.c_int()
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
        if version.value >= 23003:
            os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        else:
            # An older NCCL shares a GPU only between what it takes for separate nodes.
            os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    nccl_allocator.init()
    dist.init_process_group("nccl")
