"""From the SIGKILL of a GPT-2 (124M) trainer to the start of its successor's first step."""

import contextlib
import logging
import random
import statistics
import subprocess
import sys
import time
from subprocess import PIPE

from harness import Bench, private_daemon
from training import random_rows

import gpumemd
from gpumemd.optimizers import FusedAdam


def train(bench: Bench) -> None:
    """Gets ready, awaits a line, and prints the time as each of its first two steps starts."""
    model, rows = bench.model("124M"), random_rows(bench.device)
    optimizer = FusedAdam(model.parameter_groups(), lr=1e-4, max_grad_norm=1.0)
    print("ready", flush=True)
    input()
    run = gpumemd.resume("bench", model, optimizer, standby=True)
    first = run.step
    while True:
        if run.step < first + 2:
            bench.synchronize()
            print(time.monotonic(), flush=True)
        model.loss(rows).backward()
        optimizer.step()
        run.commit()


class Trainer:
    def __init__(self, bench: Bench, stack: contextlib.ExitStack) -> None:
        command = [sys.executable, __file__, bench.device]
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        )
        stack.callback(self.process.kill)

    def read(self) -> str:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line:
            sys.exit("a trainer failed")
        return line

    def start(self) -> "Trainer":
        self.read()
        print(file=self.process.stdin, flush=True)
        return self

    def kill(self) -> float:
        time.sleep(random.uniform(0.5, 0.6))
        now = time.monotonic()
        self.process.kill()
        return now

    def first_step(self, since: float) -> tuple[float, float]:
        """Milliseconds to its start and to its end."""
        return (float(self.read()) - since) * 1e3, (float(self.read()) - since) * 1e3


def measure(bench: Bench) -> None:
    with private_daemon(), contextlib.ExitStack() as stack:
        writer, *standbys = [Trainer(bench, stack) for _ in range(6)]
        writer.start().first_step(0)
        hot = []
        for standby in standbys:
            standby.start()
            time.sleep(0.5)
            hot.append(standby.first_step(writer.kill()))
            writer = standby
        killed = writer.kill()
        restart = Trainer(bench, stack).start().first_step(killed)
    starts, ends = zip(*hot, strict=True)
    spread = f"({min(starts):.0f} to {max(starts):.0f})"
    bench.report("kill to a standby's first step starting", statistics.median(starts), "ms", spread)
    bench.report("  to its end", statistics.median(ends), "ms")
    bench.report("kill to a cold restart's first step starting", restart[0], "ms")
    bench.report("  to its end", restart[1], "ms")


SECTIONS = {"takeover": measure}

if __name__ == "__main__":
    logging.getLogger("gpumemd").setLevel(logging.ERROR)
    train(Bench(sys.argv[1]))
