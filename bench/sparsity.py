"""2:4 sparsity: masks, the masked step, the channel search and the sparse Linear."""

import itertools
import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from harness import Bench
from torch import nn

from gpumemd.optimizers import FusedAdam, LossScaler
from gpumemd.sparsity import ASP, SparseLinear, create_mask, packed_mask, search_channel_order


def kernel_time(bench: Bench, work: Callable[[], object], name: str) -> float:
    """Median milliseconds of the GPU kernel with `name` in its name; wall time on the host."""
    if bench.device != "cuda":
        return bench.time(work)
    work()
    on_gpu = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=on_gpu, acc_events=True) as profile:
        for _ in range(21):
            work()
    return statistics.median(e.device_time for e in profile.events() if name in e.name) / 1e3


def measure_masks(bench: Bench) -> None:
    bandwidth = bench.copy_bandwidth()
    size = 8192 if bench.device == "cuda" else 2048
    pairs = [[i in pair for i in range(4)] for pair in itertools.combinations(range(4), 2)]
    patterns = torch.tensor(pairs, dtype=torch.float32, device=bench.device)

    def six_patterns(weight: torch.Tensor) -> torch.Tensor:
        best = (weight.float().abs().view(-1, 4) @ patterns.t()).argmax(1)
        return patterns[best].view_as(weight).bool()

    for dtype in (torch.bfloat16, torch.float32):
        # Taken in turn, so that none is found in the cache.
        weights = torch.randn(4, size, size, device=bench.device, dtype=dtype)
        turns, weight = itertools.cycle(weights), weights[0]
        ours, theirs = (weight.double().abs() * f(weight) for f in (create_mask, six_patterns))
        torch.testing.assert_close(ours.sum(1), theirs.sum(1))
        peer = bench.time(lambda turns=turns: six_patterns(next(turns)))
        ms = kernel_time(bench, lambda turns=turns: packed_mask(next(turns)), "MaskAdjacent")
        floor = (weight.nbytes + weight.numel() / 8) / bandwidth / 1e6
        bench.report(f"six-pattern product in PyTorch, {size}² {dtype}", peer * 1e3, "µs")
        note = f"{floor / ms:.1%} of copy, {peer / ms:.0f}x PyTorch"
        bench.report("  packed m4n2_1d mask, kernel time", ms * 1e3, "µs", note)
        for pattern in ("m4n2_1d", "m4n2_2d_best", "m4n2_2d_greedy"):
            ms = bench.time(lambda weight=weight, pattern=pattern: packed_mask(weight, pattern))
            bench.report(f"  packed {pattern} mask, wall time", ms * 1e3, "µs")


def measure_step(bench: Bench) -> None:
    in_a_row = 10 if bench.device == "cuda" else 1

    def time(name: str, step: Callable[[], object], **peers: float) -> float:
        ms = bench.time(step, in_a_row)
        notes = [f"{peer / ms:.3f}x {key.replace('_', ' ')}" for key, peer in peers.items()]
        bench.report(name, ms, "ms", ", ".join(notes))
        return ms

    model = bench.model()
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    masks = {weight: create_mask(weight) for weight in model.prunable()}
    adamw = torch.optim.AdamW(parameters, fused=True)
    fused = FusedAdam(parameters, weight_decay=0.01)
    # The gradients must keep their size from step to step. At a scale of exactly 1, our step would
    # not write them back.
    theirs = torch.amp.GradScaler(bench.device, init_scale=1.0001, growth_interval=10**9)
    ours = LossScaler(init_scale=1.0001, growth_interval=10**9)
    for scaler in (theirs, ours):
        scaler.scale(torch.ones((), device=bench.device))

    @torch.no_grad()
    def multiplying(clips: bool, scales: bool) -> None:
        if scales:
            theirs.unscale_(adamw)
        if clips:
            nn.utils.clip_grad_norm_(parameters, 1e9)
        for weight, mask in masks.items():
            weight.grad.mul_(mask)
        if scales:
            theirs.step(adamw)
            theirs.update()
        else:
            adamw.step()
        for weight, mask in masks.items():
            weight.mul_(mask)

    def stepping(clips: bool, scales: bool) -> None:
        fused.max_grad_norm = 1e9 if clips else None
        if scales:
            ours.step(fused)
            ours.update()
        else:
            fused.step()

    kinds = {
        "": (False, False),
        ", clipping": (True, False),
        ", clipping, loss scale": (True, True),
    }
    dense = {k: time(f"FusedAdam, dense{k}", partial(stepping, *v)) for k, v in kinds.items()}
    peer = {
        k: time(f"AdamW, mask multiplies{k}", partial(multiplying, *v)) for k, v in kinds.items()
    }
    ASP.prune_trained_model(model, fused, allow_permutation=False)
    for parameter in parameters:
        parameter.grad.normal_()
    for k, v in kinds.items():
        time(f"FusedAdam under ASP{k}", partial(stepping, *v), dense=dense[k], PyTorch=peer[k])
    assert not fused.last_step_skipped
    assert all(weight.count_nonzero() * 2 <= weight.numel() for weight in masks)
    ASP.init_optimizer_for_pruning(adamw)
    time("AdamW under ASP", adamw.step, with_multiplies=peer[""])


def measure_search(bench: Bench) -> None:
    def kept(matrix: np.ndarray) -> float:
        return float(np.sort(np.abs(matrix).reshape(len(matrix), -1, 4))[..., 2:].sum())

    def search(label: str, matrix: np.ndarray, *budgets: float | None) -> None:
        plain = kept(matrix)
        gap = np.sort(np.abs(matrix))[:, matrix.shape[1] // 2 :].sum() - plain
        for seconds in budgets:
            found = []
            ms = bench.once(
                lambda found=found, seconds=seconds: found.append(
                    search_channel_order(matrix, seconds=seconds, device=bench.device)
                )
            )
            total = kept(matrix[:, found[0].order])
            name = f"{label}, {'default effort' if seconds is None else f'given {seconds} s'}"
            note = f"kept {total:.3f} in {ms / 1e3:.3f} s"
            bench.report(name, 100 * (total - plain) / gap, "% efficacy", note)

    search_channel_order(torch.randn(512, 512), effort=0.01, device=bench.device)
    random = np.random.RandomState
    search("rand(128, 64)", random(1).rand(128, 64), None, 0.1)
    search("randn(768, 768)", random(1).randn(768, 768), None, 0.4, 5)
    search("randn(4096, 4096)", random(1).randn(4096, 4096), None, 10)
    uneven = random(2).randn(512, 2048) * random(3).lognormal(0, 0.5, 2048)
    search("uneven columns, 512 x 2048", uneven, None)


@torch.no_grad()
def measure_linear(bench: Bench) -> None:
    if bench.device != "cuda":
        print("  needs a GPU")
        return
    for rows, inputs, outputs in [
        (8192,) * 3,
        (4096, 4096, 14336),
        (64, 8192, 8192),
        (512, 768, 768),
    ]:
        dense = nn.Linear(inputs, outputs, bias=False, device="cuda", dtype=torch.bfloat16)
        dense.weight.normal_()
        unpruned = dense.weight.clone()
        dense.weight.mul_(create_mask(dense.weight))
        sparse, x = SparseLinear(dense), unpruned.new_empty(rows, inputs).normal_()
        tuning = bench.once(lambda sparse=sparse, x=x: sparse(x))
        assert (sparse(x) - dense(x)).float().norm() < 1e-2 * dense(x).float().norm()
        works = (lambda x=x, w=unpruned: nn.functional.linear(x, w), lambda x=x, f=dense: f(x))
        before, zeros = (bench.time(work, 10) for work in works)
        ms = bench.time(lambda sparse=sparse, x=x: sparse(x), 10)
        bench.report(f"dense Linear, {rows} rows, {inputs} to {outputs}, bf16", before * 1e3, "µs")
        bench.report("  dense Linear on the pruned weight", zeros * 1e3, "µs")
        note = f"{before / ms:.2f}x and {zeros / ms:.2f}x; {sparse.path}; tuned in {tuning:.0f} ms"
        bench.report("  SparseLinear", ms * 1e3, "µs", note)


@torch.no_grad()
def measure_lengths(bench: Bench) -> None:
    if bench.device != "cuda":
        print("  needs a GPU")
        return
    dense = nn.Linear(4096, 14336, bias=False, device="cuda", dtype=torch.bfloat16)
    dense.weight.normal_()
    dense.weight.mul_(create_mask(dense.weight))
    sparse, x = SparseLinear(dense), dense.weight.new_empty(8192, 4096).normal_()
    random, paths = np.random.RandomState(0), []

    def serve(layer: nn.Module, lengths: list[int]) -> None:
        for length in lengths:
            layer(x[:length])
            paths.append(getattr(layer, "path", ""))

    # Every turn draws new lengths, so whatever a new number of rows costs is counted.
    first, *turns = random.randint(1024, 8193, (6, 200)).tolist()
    tuning = bench.once(partial(serve, sparse, first))
    serve(dense, first)
    paths.clear()
    times = [[bench.once(partial(serve, f, turn)) for f in (dense, sparse)] for turn in turns]
    theirs, ours = np.sum(times, 0) / np.size(turns)
    for length in turns[0][:10]:
        expected = dense(x[:length]).float()
        assert (sparse(x[:length]) - expected).norm() < 1e-2 * expected.norm()
    bench.report("dense Linear, pruned, 1024 to 8192 rows, 4096 to 14336", theirs * 1e3, "µs")
    share = paths.count("sparse") / np.size(turns)
    note = f"{theirs / ours:.2f}x; {share:.0%} sparse; the first 200 calls took {tuning:.0f} ms"
    bench.report("  SparseLinear", ours * 1e3, "µs", note)


SECTIONS = {
    "mask": measure_masks,
    "masked-step": measure_step,
    "permutation": measure_search,
    "sparse-linear": measure_linear,
    "sparse-lengths": measure_lengths,
}
