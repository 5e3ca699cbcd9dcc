"""Compact AdamW, and AdamW on many small tensors, beside PyTorch's and FlashOptim's."""

import functools
from collections.abc import Callable
from typing import Any

import shapes
import torch
from harness import ADAM_BYTES_PER_PARAMETER, Bench
from peers import Contest, Step, after_backward, in_a_row, optional

from gpumemd import optimizers

# Read: the gradient, 2. Read and written: the weight, 2; the rest of its master, 1; two moments, 1
# each; and their scales, 1/8. A norm reads the gradient again.
COMPACT_BYTES = 12.25
GRADIENT_BYTES = 2

TORCH = "PyTorch's fused float32 AdamW"
FLASH = "FlashAdamW"
CLIPPING = " with clipping"

Kind = Callable[[list[torch.Tensor]], torch.optim.Optimizer]
fused_adamw = functools.partial(torch.optim.AdamW, fused=True)


def stock(kind: Kind, clips: bool = False) -> Callable[[list[torch.Tensor]], Step]:
    def make(parameters: list[torch.Tensor]) -> Step:
        step = kind(parameters).step
        clip = torch.nn.utils.clip_grad_norm_
        return (lambda: (clip(parameters, 1.0), step())) if clips else step

    return make


def adamw(**options: Any) -> Callable[[list[torch.Tensor]], Step]:
    return lambda parameters: optimizers.AdamW(parameters, **options).step


def flash_adamw(bench: Bench) -> Kind | None:
    if bench.device != "cuda":
        print("  flashoptim from PyPI is left out: it needs a GPU")
        return None
    if (flashoptim := optional("flashoptim", "flashoptim")) is None:
        return None
    # This kernel only quantizes the first state, yet would be tuned for a second on each size.
    if quantizer := getattr(flashoptim.optimizers, "_triton_quantize_kernel", None):
        quantizer.configs = quantizer.configs[:1]
    return flashoptim.FlashAdamW


def measure_compact(contest: Contest, flash: Kind | None, has_targets: bool) -> None:
    def target(on_gpu: float | None, on_host: float | None = None) -> float | None:
        if contest.bench.device != "cuda":
            return on_host
        return on_gpu if has_targets else None

    contest.peer(TORCH, stock(fused_adamw))
    contest.peer(TORCH + CLIPPING, stock(fused_adamw, clips=True))
    if flash:
        contest.peer(FLASH, stock(flash), torch.bfloat16)
        contest.peer(FLASH + CLIPPING, stock(flash, clips=True), torch.bfloat16)
    contest.ours("AdamW", adamw(), {TORCH: target(None, 1)}, bytes_each=ADAM_BYTES_PER_PARAMETER)
    contest.ours(
        "Compact AdamW",
        adamw(compact=True),
        {TORCH: target(2.5, 1), FLASH: target(6)},
        torch.bfloat16,
        bytes_each=COMPACT_BYTES,
        copy_target=target(90),
    )
    contest.ours(
        "Compact AdamW" + CLIPPING,
        adamw(compact=True, max_grad_norm=1.0),
        {TORCH + CLIPPING: target(3, 1), FLASH + CLIPPING: None},
        torch.bfloat16,
        bytes_each=COMPACT_BYTES + GRADIENT_BYTES,
    )
    contest.from_cpp("Compact AdamW from C++", "adamw", TORCH)


def measure_small(contest: Contest) -> None:
    """One call starts on an idle device, so there the host's time and the device's add up."""
    target = 3 if contest.bench.device == "cuda" else 1
    for how, timer, goal in (
        ("gradients in place", in_a_row, None),
        ("new gradients", functools.partial(after_backward, calls=4), target),
        ("new gradients, one call", functools.partial(after_backward, calls=1), None),
    ):
        peer = f"PyTorch, {how}"
        contest.peer(peer, stock(fused_adamw), timer=timer)
        contest.ours(f"AdamW, {how}", adamw(), {peer: goal}, timer=timer)
        contest.ours(
            f"Compact AdamW, {how}", adamw(compact=True), {peer: None}, torch.bfloat16, timer
        )


def measure(bench: Bench) -> None:
    contest, flash = Contest(bench), flash_adamw(bench)
    contest.start(f"GPT-2 {bench.size}", shapes.gpt2(bench.size))
    measure_compact(contest, flash, has_targets=True)
    for model, listed in shapes.others(bench, 16 if bench.small else 1).items():
        contest.start(model, listed)
        measure_compact(contest, flash, has_targets=False)
    for model, listed in {
        "Small tensors": 2000 * [(16 if bench.small else 4096,)],
        "LoRA on Llama 8B": shapes.lora(bench),
    }.items():
        contest.start(model, listed)
        measure_small(contest)
    contest.finish()


SECTIONS = {"compact": measure}
