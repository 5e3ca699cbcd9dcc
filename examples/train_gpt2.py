"""Trains GPT-2 (124M) in a pool, kills the trainer, and has its successor go on.

    ./dev python examples/train_gpt2.py [TEXT_FILE] [--compare]

The trainer starts dense, is killed at a random instant, and its successor prunes the model to 2:4
and fine-tunes it. `train` is the part to copy; the rest starts a private daemon and does the
killing. --compare then repeats the run with torch.optim.AdamW and checks that the losses agree.
"""

import argparse
import collections
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from gpt2 import GPT2, SIZES, VOCABULARY
from torch.utils.data import DataLoader

import gpumemd
from gpumemd.optimizers import FusedAdam
from gpumemd.sparsity import packed_mask

ADAM: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.95)}
MAX_GRAD_NORM = 1.0
# The largest difference from torch.optim.AdamW's loss at any step, relative to that loss.
TOLERANCE = 0.02


def train(args: argparse.Namespace) -> Iterator[tuple[int, float]]:
    model, loader = prepare(args)
    optimizer = FusedAdam(model.parameter_groups(), **ADAM, max_grad_norm=MAX_GRAD_NORM)
    scheduler = schedule(optimizer, args.steps)

    run = gpumemd.resume("gpt2", model, optimizer, extra={"scheduler": scheduler})
    for batch in run.batches(loader, steps=args.steps):
        loss = model.loss(batch.to(args.device))
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if run.step + 1 == dense_steps(args):
            optimizer.set_masks({w: packed_mask(w) for w in model.prunable()})
        yield run.step, loss.item()
        run.commit()
    run.finish()
    zeros = sum(int((weight == 0).sum()) for weight in model.prunable())
    print(f"{zeros / sum(w.numel() for w in model.prunable()):.1%} of the blocks' weights are zero")


def train_reference(args: argparse.Namespace) -> list[float]:
    """The same run in plain PyTorch."""
    model, loader = prepare(args)
    optimizer = torch.optim.AdamW(model.parameter_groups(), **ADAM)
    scheduler = schedule(optimizer, args.steps)
    losses: list[float] = []
    masks: dict[torch.Tensor, torch.Tensor] = {}
    while True:
        for batch in loader:
            loss = model.loss(batch.to(args.device))
            loss.backward()
            for weight, mask in masks.items():
                weight.grad *= mask
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
            losses.append(loss.item())
            if len(losses) == dense_steps(args):
                masks = {weight: two_of_four(weight.detach()) for weight in model.prunable()}
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            for weight, mask in masks.items():
                weight.data *= mask
            if len(losses) == args.steps:
                return losses


def two_of_four(weight: torch.Tensor) -> torch.Tensor:
    fours = weight.abs().view(-1, 4)
    return torch.zeros_like(fours).scatter_(1, fours.topk(2).indices, 1).view_as(weight)


def dense_steps(args: argparse.Namespace) -> int:
    return int(args.steps * 2 // 3)


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    def factor(step: int) -> float:
        return min((step + 1) / (steps / 5), 0.55 + 0.45 * math.cos(math.pi * step / steps))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def prepare(args: argparse.Namespace) -> tuple[GPT2, DataLoader[Any]]:
    torch.manual_seed(args.seed)
    with torch.device(args.device):
        model = GPT2(SIZES[args.size])
    return model, DataLoader(read_rows(args), args.batch, shuffle=True, drop_last=True)


def read_rows(args: argparse.Namespace) -> torch.Tensor:
    """The text as rows of tokens: its commonest words, and the bytes of all others."""
    try:
        text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    except OSError as error:
        sys.exit(f"cannot read {str(args.text)!r}: {error.strerror}; name another text file")
    words = re.findall(rb" ?\w+|\s+|.", text)
    common = collections.Counter(words).most_common(VOCABULARY - 256)
    ids = {word: [256 + rank] for rank, (word, _) in enumerate(common)}
    tokens = torch.tensor([token for word in words for token in ids.get(word, word)])
    width = args.context + 1
    if len(tokens) < width * args.batch:
        sys.exit(
            f"the text has {len(tokens)} tokens, and one batch needs {width * args.batch}; "
            "use a longer text, or a smaller --batch or --context"
        )
    return tokens[: len(tokens) // width * width].view(-1, width)


def watch(args: argparse.Namespace, losses: dict[int, float], kill_at: int | None) -> None:
    """Runs one trainer process, and kills it somewhere in the step after `kill_at`."""
    command = [sys.executable, "-u", __file__, *sys.argv[1:], "--trainer"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout is not None
        previous = time.monotonic()
        for line in trainer.stdout:
            if not line.startswith("["):
                print(line, end="")
                continue
            step, loss = json.loads(line)
            losses[step] = loss
            if step % max(args.steps // 15, 1) == 0 or step + 1 == args.steps:
                phase = "dense" if step < dense_steps(args) else "2:4"
                print(f"step {step:4}  {phase:5}  loss {loss:.4f}", flush=True)
            if step == kill_at:
                time.sleep(random.uniform(0, time.monotonic() - previous))
                trainer.kill()
                print(f"SIGKILL at a random instant after step {step}", flush=True)
            # Reading goes on after the kill, since the trainer may have got further.
            previous = time.monotonic()
    if trainer.returncode != (0 if kill_at is None else -signal.SIGKILL):
        sys.exit("the trainer failed")


def tell_story(args: argparse.Namespace) -> list[float]:
    losses: dict[int, float] = {}
    with tempfile.TemporaryDirectory(prefix="gpumemd-gpt2-", dir="/tmp") as directory:
        os.environ["GPUMEMD_DIR"] = directory
        subprocess.run(["gpumemctl", "up"], check=True)
        try:
            watch(args, losses, kill_at=random.randrange(args.steps // 3, args.steps // 2))
            subprocess.run(["gpumemctl", "pools"], check=True)
            watch(args, losses, kill_at=None)
        finally:
            subprocess.run(["gpumemctl", "down", "--force"], check=True)
    return [losses[step] for step in range(args.steps)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "text", nargs="?", type=Path, help="by default, Python's language reference"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", choices=SIZES, default="124M")
    parser.add_argument("--steps", type=int, help="150 on a GPU, 12 on the CPU")
    parser.add_argument("--batch", type=int, help="8 on a GPU, 2 on the CPU")
    parser.add_argument("--context", type=int, help="1024 on a GPU, 64 on the CPU")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compare", action="store_true", help="check against torch.optim.AdamW")
    parser.add_argument("--trainer", action="store_true", help="only train, on a running daemon")
    on_cpu = parser.parse_args().device == "cpu"
    steps, batch, context = (12, 2, 64) if on_cpu else (150, 8, 1024)
    parser.set_defaults(steps=steps, batch=batch, context=context)
    args = parser.parse_args()
    if args.steps < 12 or args.batch < 1 or not 1 <= args.context <= 1024:
        parser.error("give 12 or more steps, a batch of 1 or more, and a context of 1 to 1024")
    return args


def main() -> None:
    args = parse_arguments()
    if args.trainer:
        for progress in train(args):
            print(json.dumps(progress))
        return
    losses = tell_story(args)
    if args.compare:
        reference = train_reference(args)
        gap = max(abs(a - b) / b for a, b in zip(losses, reference, strict=True))
        print(f"final loss {losses[-1]:.4f}, and {reference[-1]:.4f} with torch.optim.AdamW")
        print(f"largest relative difference {gap:.2e}, tolerance {TOLERANCE}")
        if not gap <= TOLERANCE or not all(map(math.isfinite, losses)):
            sys.exit("the losses differ")


if __name__ == "__main__":
    main()
