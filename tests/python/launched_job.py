"""A DDP script for gpumemd-run, which stops where the tests want to harm it."""

import argparse
import hashlib
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

import gpumemd

STEPS = 120

parser = argparse.ArgumentParser()
parser.add_argument("--plain", action="store_true", help="without gpumemd")
parser.add_argument("--device", default="cpu")
parser.add_argument("--snapshot")
parser.add_argument("--pause", type=float, default=0, help="seconds in each step")
parser.add_argument("--stop", nargs="*", default=[], help="once each, as forward:10 or update:20")
parser.add_argument("--fail", help="the last rank raises there every time, as forward:10 or end")
parser.add_argument("--hang", help="every rank stops there every time")
parser.add_argument("--handler", action="store_true", help="ends by itself after SIGTERM")


def stuck_here():
    time.sleep(3600)


def reach(args, rank, place):
    marker = Path(f"{place}.{rank}")
    if place in args.stop and not marker.exists():
        Path(f"new.{rank}").write_text(str(os.getpid()))
        Path(f"new.{rank}").rename(marker)
        stuck_here()
    if place == args.hang:
        stuck_here()
    if place == args.fail and rank == int(os.environ["WORLD_SIZE"]) - 1:
        raise ArithmeticError(f"a bad batch at {place}")


def main():
    args = parser.parse_args()
    torch.set_num_threads(1)
    rank = int(os.environ["RANK"])
    Path(f"restarts.{rank}").write_text(os.environ["TORCHELASTIC_RESTART_COUNT"])
    told = []
    if args.handler:
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    reach(args, rank, "start")
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(args.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(rank)
    data = torch.randn(4 * STEPS, 8)
    # torchrun signals the whole process group, which would end a worker before the handler's step.
    workers = int(rank == 0 and not args.handler)
    loader = torch.utils.data.DataLoader(data, 4, shuffle=True, num_workers=workers)
    run = None
    if not args.plain:
        run = gpumemd.resume(
            "job", model, optimizer, snapshot=args.snapshot, copy_every=7,
            snapshot_every=args.snapshot and 10**6,
        )  # fmt: skip
    for step, batch in enumerate(run.batches(loader) if run else loader, run.step if run else 0):
        reach(args, rank, f"forward:{step}")
        (model(batch.to(args.device)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        reach(args, rank, f"update:{step}")
        if run:
            run.commit()
        if step == 5:
            Path("training").touch()
        time.sleep(args.pause)
        if told:
            Path("handled").write_text(str(step + 1))
            return
    tensors = [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values())]
    digest = hashlib.sha256(b"".join(t.detach().cpu().numpy().tobytes() for t in tensors))
    Path(f"bits.{rank}").write_text(digest.hexdigest())
    if run:
        run.finish()
    reach(args, rank, "end")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
