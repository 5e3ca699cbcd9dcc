"""Muon, beside PyTorch's and gram-newton-schulz's, on the matrices of several models."""

from collections.abc import Callable
from typing import Any

import shapes
import torch
from harness import Bench
from peers import Contest, Step, optional

from gpumemd import optimizers

TORCH = "torch.optim.Muon"

Make = Callable[[list[torch.Tensor]], Step]


def flattened(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Matrices that share the memory of these parameters and gradients, for the peers."""
    matrices: list[torch.Tensor] = [torch.nn.Parameter(p.detach().flatten(1)) for p in parameters]
    for matrix, parameter in zip(matrices, parameters, strict=True):
        matrix.grad = parameter.grad.flatten(1)
    return matrices


def muon(**options: Any) -> Make:
    return lambda parameters: optimizers.Muon(parameters, **options).step


def gram_peer(bench: Bench) -> tuple[str, Make] | None:
    """Its name says what runs. With its kernels, the first steps compile for minutes."""
    if bench.device != "cuda":
        print("  gram-newton-schulz from PyPI is left out: it needs a GPU")
        return None
    if (package := optional("gram_newton_schulz", "gram-newton-schulz")) is None:
        return None
    has_kernels = optional("quack.gemm_interface", "quack-kernels") is not None

    def make(parameters: list[torch.Tensor]) -> Step:
        optimizer = package.Muon(
            flattened(parameters),
            ns_use_kernels=has_kernels,
            gram_newton_schulz_restart_iterations=[2],
        )
        if not has_kernels:
            return torch.compiler.set_stance("force_eager")(optimizer.step)
        # It compiles for each shape, and a function may be compiled only a few times.
        torch.compiler.reset()
        return optimizer.step

    return "gram-newton-schulz" + ("" if has_kernels else ", eager and without its kernels"), make


def models(bench: Bench) -> list[tuple[str, shapes.Shapes, float | None]]:
    """Each with its target against PyTorch."""
    if bench.full_size:
        return [
            ("GPT-2", shapes.gpt2("124M", blocks_only=True), 6),
            ("GPT-2 large", shapes.gpt2("large", blocks_only=True), 3),
            ("Four layers of Llama 8B", shapes.llama_8b(4), 2),
            *[(model, listed, None) for model, listed in shapes.others(bench, 1).items()],
        ]
    # PyTorch multiplies in bfloat16, at about a GFLOP/s on a CPU that lacks the instructions.
    width, shrink = (32, 32) if bench.small else (256, 16)
    listed = {f"A block of width {width}": shapes.blocks(1, width), **shapes.others(bench, shrink)}
    return [(model, each, 1) for model, each in listed.items()]


def measure(bench: Bench) -> None:
    contest, gram = Contest(bench), gram_peer(bench)
    for model, listed, target in models(bench):
        contest.start(model, [shape for shape in listed if len(shape) > 1])
        against = {TORCH: target}
        contest.peer(TORCH, lambda parameters: torch.optim.Muon(flattened(parameters)).step)
        if gram:
            contest.peer(*gram)
            against[gram[0]] = 1 if target else None
        contest.ours("Muon", muon(), against)
        contest.ours("Compact Muon", muon(compact=True), {TORCH: None}, torch.bfloat16)
        contest.from_cpp("Muon from C++", "muon", TORCH)
    contest.finish()


SECTIONS = {"muon": measure}
