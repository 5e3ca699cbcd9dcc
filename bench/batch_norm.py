"""SyncBatchNorm on one rank, beside the kernels of PyTorch's, on ResNet-50's 53 layers."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from harness import Bench

from gpumemd.parallel import SyncBatchNorm

# (channels, height and width): how many layers have that input.
RESNET50 = {
    (64, 112): 1,
    (64, 56): 6,
    (256, 56): 4,
    (128, 56): 1,
    (128, 28): 7,
    (512, 28): 5,
    (256, 28): 1,
    (256, 14): 11,
    (1024, 14): 7,
    (512, 14): 1,
    (512, 7): 5,
    (2048, 7): 4,
}
# Forward reads x twice and writes y. Backward reads x and dy twice and writes dx.
TENSOR_PASSES = 8
ROUNDS = 9


class PyTorchKernels(torch.autograd.Function):
    """The five kernels of torch.nn.SyncBatchNorm, with none of its collectives or copies."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, layer: Any) -> Any:
        mean, inverse = torch.batch_norm_stats(x, layer.eps)
        running = (layer.running_mean, layer.running_var, layer.momentum, layer.eps)
        mean, inverse = torch.batch_norm_gather_stats_with_counts(
            x, mean[None], inverse[None], *running, layer.counts[0]
        )
        ctx.save_for_backward(x, mean, inverse, weight)
        ctx.count = layer.counts[1]
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse, layer.eps)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        saved = ctx.saved_tensors
        *sums, d_weight, d_bias = torch.batch_norm_backward_reduce(dy, *saved, True, True, True)
        return torch.batch_norm_backward_elemt(dy, *saved, *sums, ctx.count), d_weight, d_bias, None


class PyTorchSyncBatchNorm(torch.nn.BatchNorm2d):
    counts: tuple[torch.Tensor, torch.Tensor] | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.counts is None:
            count = torch.tensor([x.numel() // x.shape[1]], device=x.device)
            self.counts = (count.float(), count.int())
        return PyTorchKernels.apply(x, self.weight, self.bias, self)


def both_ways(kind: type, inputs: list[Any], gradients: list[Any]) -> Callable[[], Any]:
    layers = [kind(x.shape[1], device=x.device) for x in inputs]
    leaves = [*inputs, *(p for layer in layers for p in layer.parameters())]
    return lambda: torch.autograd.grad(
        [layer(x) for layer, x in zip(layers, inputs, strict=True)], leaves, gradients
    )


def kernel_time(bench: Bench, work: Callable[[], Any]) -> float:
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also collect garbage and empty the cache, which takes longer.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        work()
        graph.capture_end()
    return bench.time(graph.replay)


def measure(bench: Bench) -> None:
    on_gpu = bench.device == "cuda"
    bandwidth = bench.copy_bandwidth()
    # PyTorch's SyncBatchNorm has no CPU kernels.
    peer = PyTorchSyncBatchNorm if on_gpu else torch.nn.BatchNorm2d
    formats = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
    batches = (4, 64) if on_gpu else (4,)
    for batch, dtype, layout in itertools.product(batches, ("float32", "bfloat16"), formats):
        inputs = [
            torch.randn(batch, channels, side, side, device=bench.device)
            .to(getattr(torch, dtype), memory_format=formats[layout])
            .requires_grad_()
            for (channels, side), layers in RESNET50.items()
            for _ in range(layers)
        ]
        gradients = [torch.randn_like(x) for x in inputs]
        ours, theirs = (both_ways(kind, inputs, gradients) for kind in (SyncBatchNorm, peer))
        for mine, reference in zip(ours(), theirs(), strict=True):
            assert (mine - reference).float().norm() < 0.02 * reference.float().norm()
        name = f"batch {batch}, {dtype}, {layout}"
        contenders = [ours, theirs, both_ways(torch.nn.BatchNorm2d, inputs, gradients)]
        contenders[2]()
        # In turns, since the host's speed drifts.
        rounds = [[bench.once(work) for work in contenders] for _ in range(ROUNDS)]
        wall, peer_wall, plain = map(statistics.median, zip(*rounds, strict=True))
        note = f"{peer_wall / wall:.2f}x PyTorch's {peer_wall:.2f}; BatchNorm2d {plain:.2f}"
        bench.report(f"{name}: wall time", wall, "ms", note)
        if on_gpu:
            ms, peer_ms, plain = (kernel_time(bench, work) for work in contenders)
            floor = TENSOR_PASSES * sum(x.nbytes for x in inputs) / bandwidth / 1e6
            note = f"{peer_ms / ms:.2f}x PyTorch's {peer_ms:.2f}; BatchNorm2d {plain:.2f}"
            bench.report(f"{name}: in a CUDA graph", ms, "ms", f"{note}; {floor / ms:.0%} of copy")


SECTIONS = {"batch-norm": measure}
