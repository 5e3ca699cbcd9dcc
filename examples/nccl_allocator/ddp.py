"""DistributedDataParallel with its gradients in registered memory.

gpumemctl up
./dev python -m torch.distributed.run --nproc-per-node 2 examples/nccl_allocator/ddp.py
"""

import launch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gpumemd
from gpumemd import nccl_allocator


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda()


def train(model: nn.Module) -> torch.Tensor:
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        batch = torch.randn(64, 1024, device="cuda")
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters())


launch.start()
pool = nccl_allocator.create_nccl_mem_pool(symmetric=True)
module = network()
with nccl_allocator.nccl_mem(pool):
    model = DistributedDataParallel(module, gradient_as_bucket_view=True)
nccl_allocator.allocate_buckets_in(model, pool)

same = torch.allclose(train(model), train(DistributedDataParallel(network())), atol=1e-6)
inside = [bool(gpumemd.registration_report(p.grad)) for p in model.parameters()]
if dist.get_rank() == 0:
    print(f"gradients in the pool: {sum(inside) / len(inside):.0%}")
    print(f"same weights as without the pool: {same}")
    print(gpumemd.registration_report())
dist.destroy_process_group()
