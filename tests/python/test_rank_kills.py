"""Whichever ranks are killed and whenever, the job ends bit for bit as an unbroken one."""

import collections
import contextlib
import ctypes
import itertools
import os
import random
import signal
import time
import traceback

import pytest
from processes import Process, first_to_end
from rank_job import Job, join

FOREVER = 10**9
# A GPU's host runs ahead, so its own times say little about when the work is done.
GPU_SECONDS = 0.25


def kill_self_in(seconds):
    """By a timer of the kernel's, which needs no thread to run."""
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL)
    assert libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    delay = (ctypes.c_long * 4)(0, 0, *divmod(int(seconds * 1e9) + 1, 10**9))
    assert libc.timer_settime(timer, 0, delay, None) == 0


def rank_main(pipe, kind, device, rank, size, directory):
    arguments = kind, device, rank, size, join(kind, device, rank, size, directory)
    job = Job(*arguments)
    pipe.send("ready")
    phase, fraction = pipe.recv()
    durations = collections.defaultdict(list)

    @contextlib.contextmanager
    def around(name):
        if name == phase and len(durations[name]) == 2:
            kill_self_in(fraction * (GPU_SECONDS if device == "cuda" else min(durations[name])))
        start = time.monotonic()
        yield
        durations[name].append(time.monotonic() - start)

    if phase == "resume":
        kill_self_in(fraction * GPU_SECONDS)
    try:
        run = job.resume()
        pipe.send((run.step, run.repaired))
        job.train(run, run.step + 2 if phase == "end" else FOREVER, around)
    except RuntimeError:
        pipe.send(traceback.format_exc())
        if device == "cuda":
            time.sleep(3)  # What it had queued runs on, with its collectives aborted.
        os._exit(1)
    kept = job.fingerprint()
    run.finish()
    unbroken = Job(*arguments)
    unbroken.train_without_resume(run.step)
    pipe.send((run.step, kept, unbroken.fingerprint()))
    pipe.recv()


def kill_some(ranks, chance, device):
    """Returns what each rank found, if it got so far."""
    victims = chance.choice([ranks, *[[rank] for rank in ranks] * 2])
    phase = chance.choice(["resume", "step", "step", "commit", "commit", "commit"])
    for rank in ranks:
        rank.send((phase if rank in victims else None, chance.random()))
    ends = [victim.wait() for victim in first_to_end(victims)]
    # As a launcher does, sooner or later: the last is after NCCL has been aborted.
    time.sleep(chance.choice([0, 0.05, 2.5 if device == "cuda" else 0.3]))
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.wait()
    said = [message for rank in ranks for message in rank.unread()]
    assert -signal.SIGKILL in ends, said
    return [message for message in said if isinstance(message, tuple)]


CPU = [("averaged", 3), ("zero", 4), ("ddp", 3), ("fsdp", 2)]
GPU = [("averaged", 2), ("averaged", 3), ("zero", 2), ("zero", 4), ("ddp", 3), ("fsdp", 3)]


@pytest.mark.parametrize(
    ("device", "kind", "size", "kills"),
    [("cpu", *case, 5) for case in CPU]
    + [pytest.param("cuda", *case, 9, marks=pytest.mark.gpu) for case in GPU],
)
def test_kills_of_random_ranks(daemon, tmp_path, device, kind, size, kills):
    # For a machine that is lent by the second: fewer kills, and the same checks.
    deadline = time.monotonic() + float(os.environ.get("GPUMEMD_TEST_KILL_SECONDS", "inf"))
    chance = random.Random(f"{kind} {size}")
    steps, repairs = [], 0
    with contextlib.ExitStack() as stack:

        def start(generation):
            directory = tmp_path / str(generation)
            directory.mkdir()
            given = [(kind, device, rank, size, str(directory)) for rank in range(size)]
            return [stack.enter_context(Process(rank_main, *each)) for each in given]

        generations = map(start, range(kills + 1))
        queue = collections.deque(itertools.islice(generations, 3 if device == "cuda" else 1))
        for kill in range(kills + 1):
            ranks = queue.popleft()
            assert [rank.receive() for rank in ranks] == ["ready"] * size
            if kill == kills or time.monotonic() > deadline:
                break
            found = kill_some(ranks, chance, device)
            assert len({step for step, _ in found}) <= 1
            steps += [step for step, _ in found]
            repairs += any(repaired for _, repaired in found)
            queue.extend(itertools.islice(generations, 1))
        for rank in ranks:
            rank.send(("end", 0))
        found = [rank.receive() for rank in ranks]
        assert all(isinstance(each, tuple) for each in found), found
        repairs += any(repaired for _, repaired in found)
        for rank in ranks:
            end, kept, unbroken = rank.receive()
            assert kept == unbroken
    print(f"{kind}, {size} ranks: {kill} kills in {end} steps, {repairs} in a decided commit")
    assert steps == sorted(steps)
    assert end > 2
