"""Scripts with state that they do not put in `extra`, and a way to kill them."""

import collections
import enum
import os
import random
import types

import lives
import numpy as np
import torch
from loops import bits_of
from torch import nn
from torch.optim import lr_scheduler

import gpumemd

EPOCHS, BATCHES = 3, 4


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Annealer:
    def __init__(self):
        self.value = 1.0

    def step(self):
        self.value *= 0.9


class Forgetful(nn.Module):
    """Each attribute has an effect on the output, and none is a buffer."""

    def __init__(self, scale=1.0, width=4):
        super().__init__()
        self.layer, self.dropout = nn.Linear(4, 4), nn.Dropout(0.1)
        self.scale, self.calls, self.temperature, self.phase = scale, 0, 2.0, Phase.EARLY
        self.mean, self.hidden, self.is_ready = torch.zeros(4), None, False
        self.weights = torch.ones(width) * scale
        self.annealer, self.config = Annealer(), types.SimpleNamespace(gain=1.0, name="a")
        self.history, self.outputs, self.recent = [], [], collections.deque(maxlen=3)
        self.counts, self.seen = {"calls": 0, "inner": {"odd": 0}}, set()
        self.usage, self.draws = np.zeros(4), random.Random(0)
        self.doomed = 1

    def forward(self, x):
        if not self.is_ready:
            self.layer.bias.data.sub_(x.mean())
            self.is_ready = True
            del self.doomed
        self.calls += 1
        self.temperature *= 0.95
        self.annealer.step()
        self.config.gain += 0.1
        self.dropout.p = 0.1 + self.calls / 100
        self.counts["calls"] += 1
        self.counts["inner"]["odd"] += self.calls % 2
        self.seen.add(self.calls % 5)
        self.usage[self.calls % 4] += 1
        self.phase = Phase.LATE if self.calls == 3 else self.phase
        self.mean.data.lerp_(x.mean(0), 0.1)
        y = self.dropout(self.layer(x - self.mean)) * self.scale / self.temperature
        if self.hidden is not None:
            y = y + self.hidden[0].detach() * self.hidden[1]
        self.hidden = y.tanh(), 0.5
        self.history.append(y.sum().item())
        self.outputs.append(y.detach()[: 1 + self.calls % 2])
        self.recent.append(y.detach().mean())
        self.distribution = torch.distributions.Normal(y, 1) if self.calls > 1 else None
        numbers = (
            *(self.annealer.value, self.config.gain, self.phase.value, len(self.seen)),
            *(self.counts["calls"], self.counts["inner"]["odd"], float(self.usage.max())),
            *(self.draws.random(), sum(self.history), hasattr(self, "doomed")),
        )
        return y * (sum(numbers) / 30 + torch.cat(self.outputs).mean() + sum(self.recent)).tanh()


def warm_up(optimizer, step=0):
    return lr_scheduler.LambdaLR(optimizer, lambda done: (done + 1) / 20, last_epoch=step - 1)


def sequence(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3),
        lr_scheduler.CosineAnnealingLR(optimizer, 9),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


SCHEDULERS = {
    "warm-up": warm_up,
    "sequence": sequence,
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, EPOCHS * BATCHES + 1),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(
        optimizer, patience=2, factor=0.5, threshold=0.9
    ),
}


def train(job, dies_at=None, scheduler=None, loop="epochs", at_top=None, **options):
    """Without a job's name it uses no resume. It dies before the commit of step `dies_at`."""
    torch.manual_seed(0)
    model = Forgetful()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    run = job and gpumemd.resume(job, model, optimizer, copy_every=1, **options)
    schedule = SCHEDULERS[scheduler](optimizer) if scheduler else None

    def body(step):
        loss = model(torch.randn(2, 4)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if schedule is not None:
            schedule.step(*[loss.item()] * (scheduler == "plateau"))
        if step == dies_at:
            lives.die()
        if run:
            run.commit()
            run.protect()

    for step in range(run.step if run else 0, EPOCHS * BATCHES) if loop == "steps" else ():
        body(step)
    for epoch in range(run.epoch if run else 0, EPOCHS) if loop == "epochs" else ():
        if at_top == "attributes":
            model.temperature *= 0.5
            model.history.clear()
            model.outputs = []
        elif at_top == "scale":
            model.scale *= 0.5
        elif at_top == "rate":
            optimizer.param_groups[0]["lr"] *= 0.5
        for index in run.batches(range(BATCHES)) if run else range(BATCHES):
            body(epoch * BATCHES + index)
    return bits_of([model.state_dict(), optimizer.state_dict(), model.history, model.outputs])


def _launch(_state, directory, script, arguments, named):
    os.environ["GPUMEMD_DIR"] = directory
    torch.optim.SGD([torch.zeros(1)])  # Its first use imports much, which each fork would repeat.
    results = lives.launch(lambda: script(*arguments, **named))
    return results and results[0]


def launcher(crew, daemon, script=train):
    """Gives a function that runs `script` in a new process, and returns None if that was killed."""
    return lambda *arguments, **named: crew.run(_launch, str(daemon), script, arguments, named)[0]
