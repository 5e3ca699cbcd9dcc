"""An all-reduce of PyTorch's own, on registered memory.

gpumemctl up
./dev python -m torch.distributed.run --nproc-per-node 2 examples/nccl_allocator/all_reduce.py
"""

import launch
import torch
import torch.distributed as dist

import gpumemd
from gpumemd import nccl_allocator

launch.start()
pool = nccl_allocator.create_nccl_mem_pool(symmetric=True)
with nccl_allocator.nccl_mem(pool):
    values = torch.full([16 << 20], dist.get_rank() + 1.0, device="cuda")
dist.all_reduce(values)
total = values.mean().item()

if dist.get_rank() == 0:
    print(f"sum of {dist.get_world_size()} ranks: {total}")
    print(gpumemd.registration_report())
dist.destroy_process_group()
