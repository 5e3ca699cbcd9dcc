"""Whichever ranks are killed and whenever, the job ends bit for bit as an unbroken one."""

import collections
import contextlib
import ctypes
import itertools
import json
import os
import random
import signal
import subprocess
import time
import traceback

import pytest
import torch
from processes import Process, first_to_end
from rank_job import NAME, Job, around_each_gather, join, join_gloo

import gpumemd

FOREVER = 10**9
# A GPU's host runs ahead, so its own times say little about when the work is done.
GPU_SECONDS = 0.25
# Each kill costs a start of all ranks. These make that cheaper, and change no code path of ours.
QUICK_START = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "2",
    "NCCL_MAX_NCHANNELS": "1",
    "NCCL_BUFFSIZE": str(2**20),
    "NCCL_RAS_ENABLE": "0",
}
PREPARED, DECIDED = 1, 2  # Words of run/control.


def kill_self_in(seconds):
    """By a timer of the kernel's, which needs no thread to run."""
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL)
    assert libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    delay = (ctypes.c_long * 4)(0, 0, *divmod(int(seconds * 1e9) + 1, 10**9))
    assert libc.timer_settime(timer, 0, delay, None) == 0


def die_in_the_vote(pipe, run, rank, device):
    """Once a peer has decided a commit, and before this rank has."""
    peer = gpumemd.open_pool(NAME if rank else f"{NAME}.rank1", device, read_only=True)
    own, theirs = (pool.tensor("run/control").view(torch.int64) for pool in (run.pool, peer))

    def check(_, gather):
        gather()
        words = own.tolist()
        if words[PREPARED] > words[DECIDED]:
            while theirs.tolist()[DECIDED] < words[PREPARED]:
                time.sleep(0.001)
            pipe.send(("whole", run.step + 1))
            os.kill(os.getpid(), signal.SIGKILL)

    around_each_gather(check)


def rehearse(job):
    """How long a new job's resume takes, and its finish."""
    start = time.monotonic()
    run = job.resume("rehearsal")
    begun = time.monotonic()
    run.finish()
    return {"begin": begun - start, "resume": begun - start, "finish": time.monotonic() - begun}


def train(pipe, job, run, steps, phase, fraction):
    """Says which step each commit leads to, and which steps are sure to be whole."""
    on_gpu = job.device == "cuda"
    durations = collections.defaultdict(list)
    drained = run.step

    @contextlib.contextmanager
    def around(name):
        nonlocal drained
        pipe.send((name, run.step + 1))
        if name == phase and len(durations[name]) == (1 if on_gpu else 2):
            kill_self_in(fraction * (GPU_SECONDS if on_gpu else min(durations[name])))
        start = time.monotonic()
        yield
        durations[name].append(time.monotonic() - start)
        if name == "commit":
            # This commit would have raised if one that has drained had failed.
            pipe.send(("whole", drained if on_gpu else run.step))
            if on_gpu and len(durations[name]) == 1:
                torch.cuda.synchronize()
                drained = run.step

    job.train(run, steps, around)


def rank_main(pipe, kind, device, rank, size, directory, phase, first):
    arguments = kind, device, rank, size, join(kind, device, rank, size, directory)
    # Only a process group's calls pass through Python, where a rank can be held.
    voters = join_gloo(rank, size, directory) if phase == "vote" and arguments[-1] else None
    times = [rehearse(Job(*arguments)) for _ in range(first * (1 if device == "cuda" else 2))]
    job = Job(*arguments)
    pipe.send(times[-1] if times else {})
    victim, fraction, seconds = pipe.recv()
    try:
        pipe.send(("resume", None))
        if victim and phase in ("begin", "resume"):
            kill_self_in(fraction * seconds)
        start = time.monotonic()
        run = job.resume(group=voters)
        pipe.send(("found", (run.step, run.resumed, run.repaired, time.monotonic() - start)))
        if victim and phase == "vote":
            die_in_the_vote(pipe, run, rank, device)
        last = phase in ("finish", "end")
        train(pipe, job, run, run.step + 1 if last else FOREVER, victim and phase, fraction)
        kept = job.fingerprint()
        unbroken = Job(*arguments)
        unbroken.train_without_resume(run.step)
        expected = unbroken.fingerprint()
        pipe.send(("differs", [name for name in expected if kept[name] != expected[name]]))
        pipe.send(("whole", run.step))
        pipe.recv()
        pipe.send(("finish", None))
        if victim:
            kill_self_in(fraction * seconds)
        run.finish()
        pipe.send(("finished", None))
    except RuntimeError:
        pipe.send(("error", traceback.format_exc()))
        if device == "cuda":
            time.sleep(3)  # What it had queued runs on, with its collectives aborted.
        os._exit(1)
    pipe.recv()


def receive_until(rank, tag):
    said = [rank.receive()]
    while said[-1][0] != tag:
        assert said[-1][0] != "error", said[-1][1]
        said.append(rank.receive())
    return said


class Referee:
    """Knows from what the ranks said which steps their successors may find."""

    def __init__(self):
        self.lowest = self.highest = self.repairs = 0
        self.may_be_new = True
        self.must_repair = None
        self.seconds = {}

    def hear(self, said):
        """Takes each rank's messages."""
        latest = [dict(messages) for messages in said]
        found = {rank: each["found"] for rank, each in enumerate(latest) if "found" in each}
        if found:
            ((step, resumed),) = {each[:2] for each in found.values()}
            assert self.lowest <= step <= self.highest if resumed else self.may_be_new
            if self.must_repair is not None:
                assert found[self.must_repair][2]
            self.repairs += any(each[2] for each in found.values())
            if resumed:
                self.seconds["resume"] = min(each[3] for each in found.values())
            self.lowest = self.highest = step
            self.must_repair = None
        whole = [each["whole"] for each in latest if "whole" in each]
        self.lowest = max([self.lowest, *whole])
        self.highest = max(self.highest, min(each.get("commit", 0) for each in latest))
        self.may_be_new = (self.may_be_new and self.lowest == 0) or all(
            "finish" in each for each in latest
        )


def plan(kills, chance):
    """Where each generation is killed. The one after the vote's lives long enough to report."""
    phases = ["vote", "commit", "step", "resume", *itertools.repeat("commit", kills)][: kills - 2]
    phases[4:] = [chance.choice(["resume", "step", "commit", "commit"]) for _ in phases[4:]]
    return ["begin", *phases, "finish", "end"]


def run_generation(ranks, phase, referee, chance, linger):
    """Returns where the first victim was when it died."""
    choices = [[rank] for rank in ranks] * 2
    victims = chance.choice(choices if phase == "vote" else [ranks, *choices])
    victims = [] if phase == "end" else victims
    for rank in ranks:
        rank.send((rank in victims, chance.random(), referee.seconds.get(phase)))
    said = [[] for _ in ranks]
    if phase in ("finish", "end"):
        said = [receive_until(rank, "differs") for rank in ranks]
        assert [messages[-1][1] for messages in said] == [[]] * len(ranks)
        for rank in ranks:
            rank.send("finish")
    if victims:
        ended = first_to_end(victims)
        ends = [victim.wait() for victim in ended]
        time.sleep(linger)  # A launcher ends the others, sooner or later.
    else:
        said = [
            own + receive_until(rank, "finished") for own, rank in zip(said, ranks, strict=True)
        ]
    for rank in ranks:
        rank.kill()
    for messages, rank in zip(said, ranks, strict=True):
        rank.wait()
        messages.extend(rank.unread())
    assert not victims or -signal.SIGKILL in ends, said
    referee.hear(said)
    if phase == "vote":
        referee.must_repair = ranks.index(victims[0])
    if not victims:
        return None
    places = "resume", "step", "commit", "finish", "finished"
    return [tag for tag, _ in said[ranks.index(ended[0])] if tag in places][-1]


CPU = [("averaged", 3, 6), ("zero", 4, 6), ("ddp", 3, 6), ("fsdp", 2, 6)]
GPU = [("averaged", 2, 12), ("zero", 2, 12), ("fsdp", 2, 11), ("ddp", 2, 10)]
GPU += [("ddp", 3, 6), ("zero", 4, 5)]


@pytest.mark.parametrize(
    ("device", "kind", "size", "kills"),
    [("cpu", *case) for case in CPU]
    + [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in GPU],
)
def test_kills_of_random_ranks(daemon, bin_dir, monkeypatch, tmp_path, device, kind, size, kills):
    for name, value in QUICK_START.items():
        monkeypatch.setenv(name, value)
    chance = random.Random(f"{kind} {size}")
    phases, referee, landed = plan(kills, chance), Referee(), collections.Counter()
    on_gpu = device == "cuda"
    with contextlib.ExitStack() as stack:

        def start(number, phase):
            directory = tmp_path / str(number)
            directory.mkdir()
            given = size, str(directory), phase, number == 0
            ranks = [Process(rank_main, kind, device, rank, *given) for rank in range(size)]
            return list(map(stack.enter_context, ranks))

        generations = itertools.starmap(start, enumerate(phases))
        ahead = collections.deque(itertools.islice(generations, 2 if on_gpu else 0))
        for number, phase in enumerate(phases):
            ahead.extend(itertools.islice(generations, 1))
            ranks, called = ahead.popleft(), time.monotonic()
            for rank in ranks:
                referee.seconds |= rank.receive()
            ready = time.monotonic()
            linger = chance.choice([0, 0.05] if on_gpu else [0, 0.05, 0.3])
            if on_gpu and number == 2 and kind in ("averaged", "zero"):
                linger = 2.5  # Until our watchdog has aborted NCCL.
            place = run_generation(ranks, phase, referee, chance, linger)
            landed[place] += 1
            print(
                f"{phase}: died in {place}; {ready - called:.1f} s to start, "
                f"{time.monotonic() - ready:.1f} s to run, {referee.seconds['resume']:.1f} s to "
                f"resume; step {referee.lowest} to {referee.highest}"
            )
    del landed[None]
    print(
        f"{kind}, {size} ranks: {landed.total()} kills, {referee.repairs} repairs, {dict(landed)}"
    )
    assert landed.total() == kills
    assert referee.repairs >= 1
    listing = subprocess.check_output([bin_dir / "gpumemctl", "pools", "--json"])
    assert [pool for pool in json.loads(listing).get("pools", []) if not pool.get("deleted")] == []
