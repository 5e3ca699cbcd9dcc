"""Whole training steps of GPT-2 (124M), with resume and in plain PyTorch."""

import statistics
from collections.abc import Callable

import torch
from harness import GPT2, Bench, private_daemon

import gpumemd
from gpumemd.optimizers import FusedAdam

ROUNDS = 9


def random_rows(device: str) -> torch.Tensor:
    return torch.randint(50257, (8, 1025) if device == "cuda" else (1, 33), device=device)


def compare(bench: Bench, max_grad_norm: float | None) -> None:
    rows = random_rows(bench.device)
    steps = 10 if bench.device == "cuda" else 1
    plain, kept = bench.model("124M"), bench.model("124M")
    adamw = torch.optim.AdamW(plain.parameter_groups(), lr=1e-4, fused=True)
    fused = FusedAdam(kept.parameter_groups(), lr=1e-4, max_grad_norm=max_grad_norm)
    run = gpumemd.resume("bench", kept, fused)

    def plain_update() -> None:
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), max_grad_norm)
        adamw.step()
        adamw.zero_grad()

    def kept_update() -> None:
        fused.step()
        fused.zero_grad()
        run.commit()

    def tokens_per_second(model: GPT2, update: Callable[[], None]) -> float:
        def train() -> None:
            for _ in range(steps):
                model.loss(rows).backward()
                update()

        return steps * rows[:, 1:].numel() / bench.once(train) * 1e3

    # They take turns, so that the clock's drift touches both alike. The first round warms up.
    rounds = [
        (tokens_per_second(plain, plain_update), tokens_per_second(kept, kept_update))
        for _ in range(1 + ROUNDS)
    ][1:]
    run.finish()
    theirs, ours = (statistics.median(column) for column in zip(*rounds, strict=True))
    ratios = sorted(b / a for a, b in rounds)
    clipping = "with clipping" if max_grad_norm else "without clipping"
    bench.report(f"PyTorch with fused AdamW, {clipping}", theirs, "tokens/s")
    spread = f"{ours / theirs:.3f}x PyTorch (rounds: {ratios[0]:.3f} to {ratios[-1]:.3f})"
    bench.report(f"FusedAdam under resume, {clipping}", ours, "tokens/s", spread)


def measure(bench: Bench) -> None:
    with private_daemon():
        for max_grad_norm in (1.0, None):
            compare(bench, max_grad_norm)


SECTIONS = {"training": measure}
