"""The optimizer step, plain and protected, beside PyTorch's and the copy bandwidth."""

from collections.abc import Callable

import torch
from harness import ADAM_BYTES_PER_PARAMETER, Bench, private_daemon

import gpumemd
from gpumemd.optimizers import FusedAdam

IN_A_ROW = 25


def with_gradients(bench: Bench) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    model = bench.model()
    parameters: list[torch.Tensor] = list(model.parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return model, parameters


def check_against_pytorch(bench: Bench) -> None:
    (_, ours), (_, theirs) = with_gradients(bench), with_gradients(bench)
    FusedAdam(ours, weight_decay=0.01).step()
    torch.optim.AdamW(theirs, fused=True).step()
    torch.testing.assert_close(ours, theirs)


def measure(bench: Bench) -> None:
    check_against_pytorch(bench)
    bandwidth = bench.copy_bandwidth()
    model, parameters = with_gradients(bench)
    count = sum(parameter.numel() for parameter in parameters)
    in_a_row = IN_A_ROW if bench.device == "cuda" else 1
    peer: dict[tuple[bool, int], float] = {}

    def time(name: str, step: Callable[[], object], clips: bool, extra_bytes: int = 0) -> None:
        floor = count * (ADAM_BYTES_PER_PARAMETER + extra_bytes) / bandwidth / 1e6
        for calls in sorted({in_a_row, 1}, reverse=True):
            ms = bench.time(step, calls)
            ratio = peer.setdefault((clips, calls), ms) / ms
            label = name if calls == in_a_row else "  one call on an idle device"
            bench.report(label, ms, "ms", f"{floor / ms:.1%} of copy, {ratio:.2f}x PyTorch")

    adamw = torch.optim.AdamW(parameters, fused=True)
    time("torch.optim.AdamW(fused=True)", adamw.step, clips=False)
    clip = torch.nn.utils.clip_grad_norm_
    time("clip_grad_norm_ and AdamW", lambda: (clip(parameters, 1e3), adamw.step()), True, 4)
    adamw.state.clear()

    optimizer = FusedAdam(parameters, weight_decay=0.01)
    time("FusedAdam", optimizer.step, clips=False)
    optimizer.max_grad_norm = 1.0
    time("FusedAdam with clipping", optimizer.step, clips=True, extra_bytes=4)
    optimizer.max_grad_norm = None

    outside = [parameter.grad for parameter in parameters]
    with private_daemon():
        run = gpumemd.resume("bench", model, optimizer)
        inside = [parameter.grad for parameter in parameters]

        def protected(gradients: list[torch.Tensor | None]) -> None:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
            run.commit()

        time("protected step, gradients in the pool", lambda: protected(inside), clips=False)
        time("protected step, gradients copied in", lambda: protected(outside), False)
        optimizer.max_grad_norm = 1.0
        time("protected step with clipping, copied in", lambda: protected(outside), True, 4)
        optimizer.max_grad_norm = None
        log = [name for name in run.pool.names() if name.startswith(("run/log", "run/d"))]
        bench.report("log", sum(run.pool.tensor(name).nbytes for name in log) / 2**20, "MiB")
        run.finish()


SECTIONS = {"step": measure}
