"""A small training job and its reference. As a program it takes a folder with a config."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from collective_cases import draw

import gpumemd

STEPS = 3
RATE = 0.05
MAX_NORM = 0.5


def make_model(seed):
    model = torch.nn.Sequential(
        torch.nn.Linear(5, 6, bias=False), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 2)
    )
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(draw(seed, parameter.shape, torch.float32, number))
    return model


def make_optimizers(model, rate):
    return [torch.optim.SGD(part.parameters(), rate, 0.9) for part in (model[:2], model[2:])]


def batch(rank, number):
    return draw(rank, (4, 5), torch.float32, 50 + number)


def weights_of(model):
    return torch.cat([value.flatten().float() for value in model.state_dict().values()]).tolist()


def train(trainer, make_optimizers=make_optimizers):
    model = make_model(trainer.rank)
    model = trainer.prepare(model, make_optimizers(model, RATE), batch_size=4)

    def backward(number):
        with trainer.autocast():
            loss = model(batch(trainer.rank, number).to(trainer.device)).square().mean()
        trainer.backward(loss)

    for step in range(STEPS):
        with trainer.no_sync():
            backward(2 * step)
        backward(2 * step + 1)
        assert trainer.clip_grad(MAX_NORM) > MAX_NORM
        trainer.step()
    return weights_of(model)


def reference(ranks):
    """Plain PyTorch in float64, on all ranks' batches at once."""
    model = make_model(0).double()
    optimizers = make_optimizers(model, RATE * ranks)
    for step in range(STEPS):
        model.zero_grad()
        for number in (2 * step, 2 * step + 1):
            whole = torch.cat([batch(rank, number) for rank in range(ranks)])
            model(whole.double()).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        for optimizer in optimizers:
            optimizer.step()
    return weights_of(model)


def report(trainer):
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    if restart == "0":
        if trainer.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        trainer.barrier()
    own = {"rank": trainer.rank, "restart": restart, "is_ray": trainer.is_ray}
    own["draw before"] = torch.rand(1).item()
    own["weights"] = train(trainer)
    own["draw after"] = torch.rand(1).item()
    return trainer.communicator.all_gather_object(own)


def give_up(trainer):
    if trainer.rank == 1:
        raise ValueError("rank 1 gives up")
    trainer.barrier()


def main(directory):
    with gpumemd.Trainer(next(directory.glob("trainer.*"))) as trainer:
        reports = trainer.run(report)[0]
        if trainer.is_master:
            (directory / "reports.json").write_text(json.dumps(reports))
        if trainer.is_ray:
            try:
                trainer.run(give_up)
            except ValueError as error:
                (directory / "failure.txt").write_text(str(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
