"""A job whose every number says which step it is of, and ways to look at it from outside."""

import json
import logging.handlers
import os
import select
import signal
import subprocess
import tempfile
from typing import NamedTuple

import rank_job
import torch
from ranks import Crew
from safetensors import safe_open
from torch import nn

import gpumemd
from gpumemd._native import library
from gpumemd.optimizers import FusedSGD

SIZE = 1 << 20
# It is no step, and no part of one.
DAMAGE = -12345.0
# For gpumemd_private_disable_checks.
DIGESTS, CONFIRMATION = 1, 2


class Start(NamedTuple):
    step: int
    source: str | None
    steps_lost: int = 0


class Counter:
    def __init__(self, device="cpu", size=SIZE, flavor="stock"):
        self.model = nn.Module()
        self.model.weight = nn.Parameter(torch.zeros(size, device=device))
        self.model.register_buffer("count", torch.zeros((), dtype=torch.int64, device=device))
        rule = {"stock": torch.optim.SGD, "fused": FusedSGD}[flavor]
        self.optimizer = rule(self.model.parameters(), lr=1.0)

    def resume(self, name="counter", **options):
        return gpumemd.resume(name, self.model, self.optimizer, **options)

    def update(self, by=1.0):
        self.model.count += 1
        self.model.weight.grad = torch.full_like(self.model.weight, -by)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, run, steps, by=1.0):
        while run.step < steps:
            self.update(by)
            run.commit()

    def values(self):
        """The set of all its numbers."""
        extremes = torch.aminmax(self.model.weight.detach())
        return {self.model.count.item(), *(each.item() for each in extremes)}


class CounterRank:
    """A Counter with its run and its log, in a process of `Counters`."""

    def __init__(self, device, rank, ranks, directory, disabled):
        library.gpumemd_private_disable_checks(disabled)
        self.device, self.is_last = device, rank == ranks - 1
        if ranks > 1:
            rank_job.join_gloo(rank, ranks, directory)  # NCCL would take seconds to start.
        self._log = logging.handlers.BufferingHandler(1000)
        logging.getLogger("gpumemd").addHandler(self._log)
        logging.getLogger("gpumemd").setLevel(logging.INFO)

    def resume(self, size=SIZE, flavor="stock", **options):
        self.job = Counter(self.device, size, flavor)
        self.run = self.job.resume(**options)
        return Start(self.run.step, self.run.source, self.run.steps_lost)

    def resume_whole(self, **options):
        """Checks that the state is that of the step."""
        start = self.resume(**options)
        assert self.values() == {start.step}, (start, self.values())
        return start

    def values(self):
        return self.job.values()

    def train(self, steps, by=1.0):
        self.job.train(self.run, steps, by)

    def update(self, by=1.0):
        """Changes the weights, and does not commit."""
        self.job.update(by)
        self.values()  # Waits for the GPU.

    def settle(self):
        """Waits for the queued commits, and returns `diverged_at`."""
        return self.run.diverged_at

    def protect(self):
        self.run.protect()

    def copied_step(self):
        return self.run.copied_step

    def snapshot(self, path):
        self.run.snapshot(path).wait()

    def logged(self, level=logging.INFO):
        return "\n".join(each.getMessage() for each in self._log.buffer if each.levelno >= level)


def _make_rank(state, device, *arguments):
    state["self"] = CounterRank(device, state["rank"], *arguments)


def _call_rank(state, method, arguments, options):
    return method(state["self"], *arguments, **options)


class Counters(Crew):
    """The ranks of a Counter job, which are killed at the end of a with block."""

    def __init__(self, device="cpu", ranks=1, disabled=0):
        super().__init__(ranks)
        self._folder = tempfile.TemporaryDirectory()
        self._arguments = device, ranks, self._folder.name, disabled

    def __enter__(self):
        try:
            self.run(_make_rank, *self._arguments)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        super().__exit__()
        self._folder.cleanup()

    def each(self, method, *arguments, ranks=None, **options):
        """The results of method(a CounterRank, ...), by rank."""
        return self.run(_call_rank, method, arguments, options, ranks=ranks)

    def all(self, method, *arguments, **options):
        """The result that all ranks have."""
        first, *others = results = self.each(method, *arguments, **options)
        assert all(other == first for other in others), results
        return first

    def begin(self, copied, step, **options):
        """Trains a new job up to `step`. Its only host copies are of the steps `copied`."""
        self.all(CounterRank.resume, **{"copy_every": 1000} | options)
        for each in copied:
            self.all(CounterRank.train, each)
            self.all(CounterRank.protect)
        self.all(CounterRank.train, step)
        self.all(CounterRank.settle)


def count_for_ever(pipe, device, options, size=SIZE):
    """Says its first step, and its next whenever it is asked."""
    job = Counter(device, size)
    run = job.resume(**options)
    pipe.send(run.step)
    while True:
        asked = pipe.poll() and pipe.recv()
        job.train(run, run.step + 1)
        if asked:
            pipe.send(run.step)


def assert_whole_step(path):
    """Returns the step of a Counter's snapshot, as the safetensors library reads it."""
    with safe_open(path, "pt") as file:
        step = int(file.metadata()["gpumemd.step"])
        counts = [name for name in file.keys() if name.endswith("/count")]  # noqa: SIM118
        assert all((file.get_tensor(name) == step).all() for name in ["weight", "count", *counts])
    return step


def replace_in_host_copies(pool, step, old, new):
    """Changes one weight in each host copy of `step`, which it knows by their values."""
    changed = 0
    with gpumemd.open_pool(f"{pool}.copies", "host", durable=True, wait=60) as opened:
        for tensor in opened.tensors().values():
            if tensor.nbytes >= 4 * SIZE:
                values = tensor.view(-1).view(torch.uint8)[: tensor.nbytes // 4 * 4]
                values = values.view(torch.float32)
                places = ((values == step) | (values == old)).nonzero().flatten()
                for place in places[SIZE // 2 :: SIZE]:
                    changed += int(values[place] == old)
                    values[place] = new
    return changed


def damage_host_copy(step, pool="counter"):
    assert replace_in_host_copies(pool, step, old=step, new=DAMAGE) == 1


def control(*arguments, status=0):
    """What gpumemctl printed: its errors, if it is to fail."""
    done = subprocess.run(["gpumemctl", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def pools():
    listed = json.loads(control("pools", "--json"))["pools"]
    return {pool["name"].split("/", 3)[3]: pool for pool in listed if not pool["deleted"]}


def pool_names():
    return sorted(pools())


def live_pool_names():
    """Without the pools that hold a job's copies, or its CPU tensors."""
    return sorted(name for name, pool in pools().items() if "part" not in pool["labels"])


def safe_step(job):
    """What the daemon shows as sure to survive, or None."""
    step = pools().get(job, {}).get("safeStep")
    return None if step is None else int(step["step"])


def signal_daemon(number, wait=False):
    """Returns the daemon's id; with `wait`, once it has ended."""
    pid = json.loads(control("status", "--json"))["node"]["pid"]
    process = os.pidfd_open(pid)
    signal.pidfd_send_signal(process, number)
    assert not wait or select.select([process], [], [], 60)[0]
    os.close(process)
    return pid
