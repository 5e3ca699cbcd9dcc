"""Whatever ends a trainer and whenever, the job ends bit for bit as an unbroken one."""

import collections
import contextlib
import ctypes
import random
import signal
import time

import pytest
import torch
from kill_job import LONG_UPDATE, Job, finisher, unbroken, warm_up
from processes import Process

import gpumemd
from gpumemd.optimizers import FusedAdam

FOREVER = 10**9


def check_against_unbroken(device, workers=0):
    """Has a successor go on for a few steps. Returns the step that it found."""
    with Process(finisher, device, 5, workers) as successor:
        _, found, ended = (successor.receive() for _ in range(3))
    with Process(unbroken, device, found + 5, workers) as reference:
        assert ended == reference.receive()
    return found


def victim(pipe, device, workers):
    warm_up(device)
    job = Job(device, workers)
    pipe.send("ready")
    announces = pipe.recv()
    run = job.resume()
    if device == "cuda":
        torch.cuda._sleep(60_000_000)  # About 30 ms, for the host to get ahead.
    pipe.send((run.step, run.repaired))
    job.train(run, FOREVER, before_commit=lambda: announces and pipe.send("committing"))


@pytest.mark.parametrize(
    ("device", "kills", "workers"),
    [
        ("cpu", 36, 0),
        ("cpu", 8, 2),
        pytest.param("cuda", 200, 0, marks=pytest.mark.gpu),
        pytest.param("cuda", 12, 2, marks=pytest.mark.gpu),
    ],
)
def test_kills_at_random_instants(daemon, device, kills, workers):
    chance = random.Random(kills)
    found, unfinished_resumes = [], 0
    with contextlib.ExitStack() as stack:
        ahead = 10 if device == "cuda" else 1
        started = (stack.enter_context(Process(victim, device, workers)) for _ in range(kills))
        queue = collections.deque(next(started) for _ in range(ahead))
        while queue:
            process = queue.popleft()
            assert process.receive() == "ready"
            # Some die while they create the job or recover it, the others while they train. The
            # host spends little of its time in updates, so there some kills are aimed at one.
            fate = chance.random()
            aimed = device == "cpu" and fate > 0.6
            process.send(aimed)
            if fate < 0.25:
                time.sleep(chance.uniform(0, 0.03))
                process.kill()
                process.wait()
                said = process.unread()
                found += said
                unfinished_resumes += not said
            else:
                found.append(process.receive())
                # Workers can take longer to start than a victim lives, so wait for a whole step.
                for _ in range(aimed * (2 if workers else 1)):
                    process.receive()
                time.sleep(chance.uniform(0, 0.025 if aimed else 0.2))
                process.kill()
            assert process.wait() == -signal.SIGKILL
            queue.extend(process for process in [next(started, None)] if process)
    steps = check_against_unbroken(device, workers)
    repairs = sum(repaired for _, repaired in found)
    print(f"{kills} kills in {steps} steps: {repairs} in an update, {unfinished_resumes} in resume")
    assert [step for step, _ in found] == sorted(step for step, _ in found)
    assert steps > 0
    if workers == 0:
        assert repairs >= (kills // 20 if device == "cuda" else 1)


def self_destruct(pipe, device, where, how):
    def die(*_):
        if run.step != 5:
            return
        if how == "segfault":
            ctypes.string_at(1)
        if how == "cuda fault":
            torch.zeros(1, device=device)[torch.tensor([9], device=device)] = 1
            return
        raise ZeroDivisionError

    job = Job(device)
    run = job.resume()
    if where == "forward":
        job.model.twin.register_forward_hook(die)
    if where == "backward":
        job.model.body[0].weight.register_hook(die)
    job.train(run, 50, before_commit=die if where == "before commit" else lambda: None)
    job.fingerprint()


@pytest.mark.parametrize(
    ("where", "how"),
    [
        ("forward", "exception"),
        ("backward", "segfault"),
        ("before commit", "exception"),
        ("before commit", "cuda fault"),
    ],
)
def test_a_crash_loses_only_the_steps_in_flight(daemon, device, where, how):
    if how == "cuda fault" and device == "cpu":
        pytest.skip("the host has no CUDA faults")
    with Process(self_destruct, device, where, how) as process:
        # After a CUDA fault, PyTorch may abort as it frees a tensor.
        ends = {"segfault": [-signal.SIGSEGV], "cuda fault": [1, -signal.SIGABRT], "exception": [1]}
        assert process.wait() in ends[how]
    # On a GPU, the commits that were still queued go with the process.
    assert check_against_unbroken(device) in ([5] if device == "cpu" else range(6))


def constant_steps(pipe, device, protected):
    """All elements are alike, so after any whole step they are all equal."""
    size = LONG_UPDATE[device]
    model = torch.nn.ParameterList([torch.zeros(size, device=device)])
    weight = model[0]
    optimizer = FusedAdam([weight], lr=0.1)
    if protected:
        run = gpumemd.resume("constant", model, optimizer)
        gradient = run.pool.tensor("gradients/0")
    else:
        pool = gpumemd.open_pool("constant", device, durable=True)
        weight.data, gradient = pool.tensor("weight", size), pool.tensor("gradient", size)
    pipe.send((weight.min().item(), weight.max().item()))
    gradient.fill_(1)
    for step in range(FOREVER):
        weight.grad = gradient
        optimizer.step()
        if protected:
            run.commit()
        if step == 2:
            pipe.send("stepping")


@pytest.mark.parametrize("protected", [True, False])
def test_the_same_kills_tear_an_unprotected_step(daemon, device, protected):
    chance = random.Random(0)
    torn = []
    for _ in range(7):
        with Process(constant_steps, device, protected) as process:
            lowest, highest = process.receive()
            torn.append(lowest != highest)
            process.receive()
            time.sleep(chance.uniform(0.02, 0.1))
        if torn[-1]:
            break
    assert any(torn) != protected
