"""A job whose every number says which step it is of, and what the snapshot tests share."""

import json
import subprocess

import torch
from safetensors import safe_open
from torch import nn

import gpumemd
from gpumemd.optimizers import FusedSGD


class Counter:
    def __init__(self, device="cpu", size=1 << 20):
        self.model = nn.Module()
        self.model.weight = nn.Parameter(torch.zeros(size, device=device))
        self.model.register_buffer("count", torch.zeros((), dtype=torch.int64, device=device))
        self.optimizer = FusedSGD(self.model.parameters(), lr=1.0)
        self.gradient = torch.full((size,), -1.0, device=device)

    def resume(self, name="counter", **options):
        return gpumemd.resume(name, self.model, self.optimizer, **options)

    def stage(self):
        self.model.count += 1
        self.model.weight.grad = self.gradient
        self.optimizer.step()

    def train(self, run, steps):
        while run.step < steps:
            self.stage()
            run.commit()


def count_for_ever(pipe, device, options, size=1 << 20):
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
        assert (file.get_tensor("weight") == step).all() and file.get_tensor("count") == step
    return step


def control(*arguments, status=0):
    """What gpumemctl printed: its errors, if it is to fail."""
    done = subprocess.run(["gpumemctl", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def pool_names():
    pools = json.loads(control("pools", "--json"))["pools"]
    return sorted(pool["name"].split("/", 3)[3] for pool in pools if not pool["deleted"])
