"""Packing gradients into buckets and back, beside the device's copy and PyTorch's foreach copy."""

import statistics
from collections.abc import Callable

import torch
from harness import Bench

import gpumemd

CASTS = (
    (torch.float32, torch.float16),
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float32),
)


def kernel_milliseconds(work: Callable[[], object]) -> tuple[float, float]:
    """The medians of 9 for the pack and for the unpack kernel, of which `work` runs one each."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(9):
            work()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if "PackRanges" in event.name]
    kernels.sort(key=lambda event: event.time_range.start)
    times = [event.time_range.elapsed_us() / 1e3 for event in kernels]
    if len(times) != 18:
        raise RuntimeError(f"the profiler saw {len(times)} launches in 9 calls")
    return statistics.median(times[::2]), statistics.median(times[1::2])


def measure_cast(bench: Bench, copy: float, dtype: torch.dtype, wire: torch.dtype) -> None:
    model = bench.model().to(dtype)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    gradients = [parameter.grad for parameter in model.parameters()]
    each_way = sum(map(torch.numel, gradients)) * (dtype.itemsize + wire.itemsize)
    name = f"{dtype} on a {wire} wire".replace("torch.", "")

    def report(what: str, milliseconds: float, ways: int, note: str = "") -> None:
        share = ways * each_way / milliseconds / 1e6 / copy
        bench.report(f"{name}: {what}", milliseconds, "ms", f"{share:.1%} of copy{note}")

    flat = torch.empty(sum(map(torch.numel, gradients)), dtype=wire, device=bench.device)
    parts = flat.split([gradient.numel() for gradient in gradients])
    views = [part.view(like.shape) for part, like in zip(parts, gradients, strict=True)]
    peer = bench.time(
        lambda: (torch._foreach_copy_(views, gradients), torch._foreach_copy_(gradients, views)), 5
    )
    report("foreach copies", peer, 2)
    with gpumemd.create_communicator(size=1, allreduce_grad_dtype=wire) as comm:
        ours = bench.time(lambda: comm.allreduce_grad(model), 5)
        report("allreduce_grad", ours, 2, f", {peer / ours:.2f}x foreach")
        if bench.device == "cuda":
            pack, unpack = kernel_milliseconds(lambda: comm.allreduce_grad(model))
            report("pack kernel", pack, 1)
            report("unpack kernel", unpack, 1)


def measure(bench: Bench) -> None:
    copy = bench.copy_bandwidth()
    for dtype, wire in CASTS:
        measure_cast(bench, copy, dtype, wire)


SECTIONS = {"pack": measure}
