"""A training step in our MemPool beside one in PyTorch's allocator, and the report's cost."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from harness import Bench, private_daemon

import gpumemd
from gpumemd import nccl_allocator


def _trainer(bench: Bench, context: Any) -> Callable[[], None]:
    with context:
        model = bench.model("124M")
        shape = 8, model.positions.num_embeddings + 1
        rows = torch.randint(model.tokens.num_embeddings, shape, device="cuda")
    optimizer = torch.optim.AdamW(model.parameter_groups(), fused=True)

    def step() -> None:
        # Backward stays on this thread, or its tensors would miss the pool.
        with context, torch.autograd.set_multithreading_enabled(False):
            optimizer.zero_grad()
            model.loss(rows).backward()
            optimizer.step()

    return step


def _microseconds_a_call() -> float:
    """Of the host, to queue a small all-reduce on registered memory in a group of one."""
    with gpumemd.create_communicator(size=1) as comm:
        pool = gpumemd.open_pool("calls", "cuda", adopt=True)
        values = pool.tensor("values", 256)
        gpumemd.register_mem_pool(pool, comm)

        def run() -> float:
            start = time.perf_counter()
            for _ in range(1000):
                comm.all_reduce(values)
            took = time.perf_counter() - start
            comm.synchronize()
            return took * 1e3

        return statistics.median(run() for _ in range(9))


def measure(bench: Bench) -> None:
    if bench.device != "cuda":
        print("  skipped: a MemPool needs a GPU")
        return
    with private_daemon():
        pool = nccl_allocator.create_nccl_mem_pool()
        steps = [
            _trainer(bench, each)
            for each in (contextlib.nullcontext(), nccl_allocator.nccl_mem(pool))
        ]
        # In turns, each going first every other time, so that a drift of the clocks reaches both.
        times: list[list[float]] = [[], []]
        for which in [0, 1, 1, 0] * 22:
            times[which].append(bench.once(steps[which]))
        own, ours = (statistics.median(each[4:]) for each in times)
        held = f"{pool.statistics().reserved_bytes / 2**30:.1f} GiB in the pool"
        bench.report("GPT-2 124M step, PyTorch's allocator", own, "ms")
        bench.report("GPT-2 124M step, our MemPool", ours, "ms", f"{ours / own:.3f}x; {held}")
        del steps, pool
        # A process reads NCCL's log for good or never.
        for watch, name in (("0", "without"), ("1", "with")):
            environment = os.environ | {"GPUMEMD_WATCH_NCCL": watch}
            said = subprocess.check_output([sys.executable, __file__], env=environment)
            bench.report(f"queue a collective, {name} the report", float(said.split()[-1]), "us")


SECTIONS = {"mem_pool": measure}

if __name__ == "__main__":
    print(_microseconds_a_call())
