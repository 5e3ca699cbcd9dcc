"""A standby takes over when the writer's work has really ended, and no sooner."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from kill_job import Job, differences, unbroken
from processes import Process
from snapshot_jobs import Counter, CounterRank, Counters, damage_host_copy

import gpumemd


def primary(pipe, device):
    job = Job(device, "stock")
    run = job.resume(copy_every=1000)
    job.train(run, 3)
    run.protect()
    job.train(run, 4)
    assert run.diverged_at is None  # It waits for the queued commits.
    pipe.send("training")
    if pipe.recv() == "start an update":
        job.model.twin.bias.data.add_(1).sum().item()
        pipe.send("updating")
        pipe.recv()
    job.train(run, 6)
    run.finish()
    pipe.send("finished")


def patient(pipe, device):
    job = Job(device, "stock")
    pipe.send("ready")
    try:
        job.resume(standby=True)
    except (gpumemd.Error, KeyboardInterrupt) as error:
        pipe.send(type(error).__name__)


def stand_by(pipe, device):
    job = Job(device, "stock")
    pipe.send("ready")
    run = job.resume(standby=True)
    pipe.send((run.step, run.source))
    job.train(run, 7)
    pipe.send(job.fingerprint())


def maps_a_pool_to_read(process):
    maps = Path(f"/proc/{process}/maps").read_text().splitlines()
    return any(" r--s " in line and "memfd:" in line for line in maps)


def await_its_view(standby):
    deadline = time.monotonic() + 60
    while not maps_a_pool_to_read(standby.pid):
        assert time.monotonic() < deadline and not standby.has_message(0.1)
    assert not standby.has_message(1)


@pytest.mark.parametrize("start", [(4, "live"), (3, "host")])
def test_a_standby_waits_and_takes_over(daemon, device, start):
    with Process(primary, device) as first, Process(unbroken, device, "stock", 7) as reference:
        assert first.receive() == "training"
        with Process(stand_by, device) as standby:
            assert standby.receive() == "ready"
            await_its_view(standby)
            if start[1] == "host":
                first.send("start an update")
                assert first.receive() == "updating"
            first.kill()
            assert standby.receive() == start
            assert differences(standby.receive(), reference.receive()) == []


def stand_by_a_counter(pipe, device):
    job = Counter(device)
    run = job.resume(standby=True)
    pipe.send((run.step, run.source, job.values()))


def damage(_, step):
    damage_host_copy(step)


def test_a_standby_passes_over_a_damaged_host_copy(daemon, device):
    with Counters(device) as crew:
        crew.begin([2, 3], 5)
        crew.all(damage, 3)
        crew.all(CounterRank.update)
        with Process(stand_by_a_counter, device) as standby:
            await_its_view(standby)
            crew.processes[0].kill()
            assert standby.receive() == (2, "host", {2})


def test_a_second_live_writer_is_refused(daemon, device):
    with Process(primary, device) as first:
        assert first.receive() == "training"
        with pytest.raises(gpumemd.Error, match="writ") as failure:
            Job(device, "stock").resume()
        assert failure.value.code == "FAILED_PRECONDITION"
        first.send("finish")
        assert first.receive() == "finished"


@pytest.mark.parametrize("outcome", ["RunFinishedError", "KeyboardInterrupt"])
def test_a_standby_ends_with_the_job_or_on_ctrl_c(daemon, outcome):
    with Process(primary, "cpu") as first:
        assert first.receive() == "training"
        with Process(patient, "cpu") as standby:
            assert standby.receive() == "ready"
            assert not standby.has_message(2)
            if outcome == "KeyboardInterrupt":
                os.kill(standby.pid, signal.SIGINT)
            else:
                first.send("finish")
            assert standby.receive() == outcome


# Forks a DataLoader's workers, then queues seconds of writes to the pool.
FORKING_TRAINER = """
import sys, time, torch
from torch.utils.data import DataLoader
device, order = sys.argv[1:]
torch.zeros(1, device=device)
if order == "library first":
    import gpumemd
batches = iter(DataLoader(range(99), num_workers=2, multiprocessing_context="fork"))
next(batches), next(batches)
import gpumemd
model = torch.nn.Linear(1, 1, device=device)
run = gpumemd.resume("forks", model)
run.commit()
late = iter(DataLoader(range(99), num_workers=1, multiprocessing_context="fork"))
next(late)
counter = run.pool.tensor("counter", 1).add_(1)
for _ in range(300 if device == "cuda" else 0):
    torch.cuda._sleep(20_000_000)
    counter.add_(1)
print(*(worker.pid for worker in [*batches._workers, *late._workers]), flush=True)
time.sleep(600)
"""


def alive(pid):
    with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize("order", ["library first", "workers first"])
def test_no_kernel_of_a_dead_trainer_runs_under_its_successor(daemon, device, order):
    model = torch.nn.Linear(1, 1, device=device)
    command = [sys.executable, "-c", FORKING_TRAINER, device, order]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        workers = [int(pid) for pid in trainer.stdout.readline().split()]
        trainer.kill()
        try:
            with gpumemd.resume("forks", model) as run:
                survivors = [alive(pid) for pid in workers]
                counter = run.pool.tensor("counter")
                seen = counter.item()
                time.sleep(0.3)
                assert counter.item() == seen >= 1
        finally:
            for pid in filter(alive, workers):
                os.kill(pid, signal.SIGKILL)
    # Only workers that the fork handler missed hold the GPU, and so are waited for.
    awaited = device == "cuda" and order == "workers first"
    assert survivors[:2] == [not awaited] * 2
