"""Switches to the daemon's memory for a block of code, or with --all for the whole process.

gpumemctl up
./dev python examples/nccl_allocator/switch_allocator.py [--all]
"""

import sys

import torch

from gpumemd import nccl_allocator


def for_a_block() -> None:
    pool = nccl_allocator.create_nccl_mem_pool()
    with nccl_allocator.nccl_mem(pool):
        inside = torch.ones(4 << 20, device="cuda")
    ours = pool.statistics().allocations
    outside = torch.ones_like(inside)
    more = pool.statistics().allocations - ours
    print(f"from the daemon, inside the context: {ours} of 1; outside: {more} of 1")
    print(f"their sum: {(inside + outside).mean().item()}")


def for_the_process() -> None:
    # PyTorch allows this only before its first use of the GPU.
    allocator = nccl_allocator.Allocator()
    torch.cuda.change_current_allocator(allocator)
    model = torch.nn.Linear(256, 256, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=10)
    losses = []
    for _ in range(20):
        batch = torch.randn(512, 256, device="cuda")
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    verb = "fell" if losses[-1] < losses[0] / 2 else "went"
    print(f"as the only allocator: the loss {verb} from {losses[0]:.3f} to {losses[-1]:.3f}")
    print(allocator.statistics())


for_the_process() if "--all" in sys.argv else for_a_block()
