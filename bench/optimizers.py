"""Each fused optimizer and mixed-precision step, beside PyTorch's and the copy bandwidth."""

import functools
import time
import warnings
from collections.abc import Callable, Sequence

import torch
from harness import Bench

from gpumemd import optimizers
from gpumemd.clip_grad import clip_grad_norm_

# The fewest bytes for each float32 element: a rule reads the gradient, and reads and writes the
# weight and its moments. A norm reads the gradient again, and LAMB then reads all but it again.
RULES: dict[str, tuple[Callable[..., torch.optim.Optimizer], int]] = {
    "FusedAdam": (optimizers.FusedAdam, 28),
    "FusedSGD with momentum": (functools.partial(optimizers.FusedSGD, momentum=0.9), 20),
    "FusedSGD": (optimizers.FusedSGD, 12),
    "FusedLAMB": (optimizers.FusedLAMB, 44),
    "FusedNovoGrad": (optimizers.FusedNovoGrad, 24),
    "FusedAdagrad": (optimizers.FusedAdagrad, 20),
}
PEERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "FusedAdam": functools.partial(torch.optim.AdamW, fused=True),
    "FusedSGD with momentum": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
    "FusedSGD": functools.partial(torch.optim.SGD, fused=True),
    "FusedAdagrad": functools.partial(torch.optim.Adagrad, foreach=True),
}


def tensors(
    bench: Bench, shapes: Sequence[Sequence[int]], dtype: torch.dtype = torch.float32
) -> list[torch.Tensor]:
    made: list[torch.Tensor] = [
        torch.nn.Parameter(torch.randn(shape, dtype=dtype, device=bench.device)) for shape in shapes
    ]
    for parameter in made:
        parameter.grad = torch.randn_like(parameter)
    return made


class Comparison:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.bandwidth = bench.copy_bandwidth()
        self.shapes = [parameter.shape for parameter in bench.model(device="meta").parameters()]
        self.elements = sum(shape.numel() for shape in self.shapes)
        self.peer_ms: float | None = None

    def peer(self, name: str, work: Callable[[], object]) -> None:
        self.peer_ms = self.bench.time(work)
        self.bench.report(name, self.peer_ms, "ms")

    def ours(self, name: str, work: Callable[[], object], bytes_each: int = 0) -> None:
        ms = self.bench.time(work)
        notes = [f"{self.peer_ms / ms:.2f}x PyTorch"] if self.peer_ms else []
        if bytes_each:
            floor = self.elements * bytes_each / self.bandwidth / 1e6
            in_a_row = self.bench.time(work, in_a_row=5)
            notes.append(
                f"{floor / ms:.1%} of copy at {bytes_each} B, {floor / in_a_row:.1%} in a row"
            )
        self.bench.report(name, ms, "ms", "; ".join(notes))


def measure_rules(compare: Comparison) -> None:
    parameters = tensors(compare.bench, compare.shapes)
    for name, (kind, bytes_each) in RULES.items():
        compare.peer_ms = None
        if name in PEERS:
            compare.peer(f"PyTorch's counterpart of {name}", PEERS[name](parameters).step)
        compare.ours(name, kind(parameters, weight_decay=0.01).step, bytes_each)
    # Each call clips, since the limit keeps falling.
    limits = (1e3 * 0.9**call for call in range(1000))
    clip = torch.nn.utils.clip_grad_norm_
    compare.peer("PyTorch's clip_grad_norm_", lambda: clip(parameters, next(limits)))
    compare.ours("clip_grad_norm_", lambda: clip_grad_norm_(parameters, next(limits)), 12)


def measure_scaled(compare: Comparison) -> None:
    parameters = tensors(compare.bench, compare.shapes)
    adamw = torch.optim.AdamW(parameters, fused=True)
    # Unscaling again and again must leave the gradients near their size. At exactly 1, our step
    # would not write them back.
    scale = 1.0001
    theirs = torch.amp.GradScaler(compare.bench.device, init_scale=scale)
    theirs.scale(parameters[0].sum())

    def stock() -> None:
        theirs.unscale_(adamw)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        theirs.step(adamw)
        theirs.update()

    compare.peer("GradScaler, clip_grad_norm_ and AdamW", stock)
    adamw.state.clear()
    adam = optimizers.FusedAdam(parameters, weight_decay=0.01, max_grad_norm=1.0)
    ours = optimizers.LossScaler(scale)
    compare.ours("LossScaler and FusedAdam, clipping", lambda: (ours.step(adam), ours.update()), 36)
    compare.ours("GradScaler and FusedAdam, clipping", lambda: (theirs.step(adam), theirs.update()))


def measure_masters(compare: Comparison) -> None:
    narrow = tensors(compare.bench, compare.shapes, torch.bfloat16)
    masters = tensors(compare.bench, compare.shapes)
    narrow_gradients, wide_gradients = ([p.grad for p in each] for each in (narrow, masters))
    adamw = torch.optim.AdamW(masters, fused=True)

    @torch.no_grad()
    def stock() -> None:
        torch._foreach_copy_(wide_gradients, narrow_gradients)
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        adamw.step()
        torch._foreach_copy_(narrow, masters)

    compare.peer("bf16: copy, clip_grad_norm_, AdamW, copy back", stock)
    adamw.state.clear()
    adam = optimizers.FusedAdam(narrow, weight_decay=0.01, master_weights=True, max_grad_norm=1.0)
    compare.ours("bf16: FusedAdam with masters, clipping", adam.step, 32)
    adam.store_param_remainders = True
    compare.ours("bf16: FusedAdam with remainders, clipping", adam.step, 28)
    compare.peer_ms = None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compare.ours("bf16: FusedAdam without masters", optimizers.FusedAdam(narrow).step, 22)


def measure_small(compare: Comparison) -> None:
    bench = compare.bench
    # A capture empties the cache, and the driver goes on clearing what was freed.
    torch.cuda.empty_cache()
    time.sleep(1)
    parameters = tensors(bench, [(4096,)] * 2000)
    compare.peer("2,000 x 4,096: AdamW", torch.optim.AdamW(parameters, fused=True).step)
    adam = optimizers.FusedAdam(parameters, weight_decay=0.01)
    compare.ours("2,000 x 4,096: FusedAdam, gradients in place", adam.step)

    def with_new_gradients() -> float:
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        return bench.once(adam.step)

    ms = sorted(with_new_gradients() for _ in range(9))[4]
    note = f"{(compare.peer_ms or 0) / ms:.2f}x PyTorch"
    bench.report("2,000 x 4,096: FusedAdam, gradients that move", ms, "ms", note)
    if bench.device == "cuda":
        adam.capturable = True
        adam.step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            adam.step()
        compare.ours("2,000 x 4,096: FusedAdam, replayed from a CUDA graph", graph.replay)


def measure(bench: Bench) -> None:
    compare = Comparison(bench)
    for part in (measure_rules, measure_scaled, measure_masters, measure_small):
        part(compare)


SECTIONS = {"optimizers": measure}
