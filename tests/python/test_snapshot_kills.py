"""Snapshots of live and dead jobs, kills of their writers, and a move to another daemon."""

import ctypes
import json
import os
import random
import subprocess
import tempfile
import time

import kill_job
import pytest
import torch
from processes import Process
from snapshot_jobs import Counter, assert_whole_step, control, count_for_ever, pool_names

import gpumemd

# In elements: long enough to be killed in.
SIZE = 1 << 22
CLONE_NEWNET = 0x40000000


def drafts(folder):
    return {name for name in os.listdir(folder) if ".partial-" in name}


def await_new_draft(folder, old, over=lambda: False):
    deadline = time.monotonic() + 120
    while not drafts(folder) - old and not over():
        assert time.monotonic() < deadline


def test_a_trainer_killed_while_it_writes_leaves_a_whole_snapshot(daemon, device, tmp_path):
    path, dice = tmp_path / "job.safetensors", random.Random(0)
    job = Counter(device, SIZE)
    with job.resume() as run:
        run.snapshot(path)
    del job, run
    saved = cut_short = kills = 0
    while kills < 10 or cut_short < 3 or saved == 0:
        assert kills < 200
        old = drafts(tmp_path)
        with Process(count_for_ever, device, {"snapshot": path, "snapshot_every": 1}, SIZE) as it:
            assert it.receive() == saved
            for _ in range(dice.randrange(3)):
                it.send("one more step")
                it.receive()
            await_new_draft(tmp_path, old)
            time.sleep(dice.random() * 0.02)
        kills += 1
        cut_short += bool(drafts(tmp_path))
        assert len(drafts(tmp_path)) <= 1
        before, saved = saved, assert_whole_step(path)
        assert saved >= before
        control("delete", "--force", "counter")


def test_gpumemctl_killed_while_it_copies_a_live_job_harms_nothing(daemon, device, tmp_path):
    path, dice = tmp_path / "job.safetensors", random.Random(1)
    with Process(count_for_ever, device, {}, SIZE) as trainer:
        trainer.receive()
        report = json.loads(control("snapshot", "counter", path, "--json"))
        assert report["step"] == assert_whole_step(path) and not report["repaired"]
        assert report["staging"] == {"cpu": "host", "cuda": "gpu"}[device]
        cut_short = 0
        for _ in range(10):
            old = drafts(tmp_path)
            with subprocess.Popen(["gpumemctl", "snapshot", "counter", path]) as writer:
                await_new_draft(tmp_path, old, lambda: writer.poll() is not None)
                time.sleep(dice.random() ** 2 * 0.1)
                writer.kill()
            cut_short += bool(drafts(tmp_path))
            trainer.send("is it training?")
            assert trainer.receive() > assert_whole_step(path)
        assert cut_short
        control("snapshot", "counter", path, "--staging", "host")
        assert assert_whole_step(path) > report["step"]
    assert os.listdir(tmp_path) == [path.name]


def test_a_dead_jobs_step_is_repaired_first(daemon, tmp_path):
    path, dice = tmp_path / "job.safetensors", random.Random(2)
    repairs = 0
    for _ in range(200):
        with Process(count_for_ever, "cpu", {}, SIZE) as trainer:
            trainer.receive()
            time.sleep(dice.random() * 0.05)
        report = json.loads(control("snapshot", "counter", path, "--json"))
        assert report["step"] == assert_whole_step(path)
        if (repairs := repairs + report["repaired"]) == 3:
            break
    assert repairs == 3
    with Counter(size=SIZE).resume() as run:
        assert (run.step, run.repaired, run.deaths) == (report["step"], False, 1)


def on_a_node_of_its_own(pipe, device, directory, command, steps):
    """Runs `command` and the job in a new network namespace, beside a daemon of its own."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
        pipe.send(None)
        return
    os.environ["GPUMEMD_DIR"] = directory
    control("up")
    if command:
        control(*command)
    job = kill_job.Job(device, ballast=1 << 14)
    run = job.resume()
    first = run.step
    job.train(run, steps)
    pipe.send((os.readlink("/proc/self/ns/net"), first, job.fingerprint(), pool_names()))
    pipe.recv()


def test_a_job_moves_between_daemons_in_separate_network_namespaces(device, tmp_path):
    path = tmp_path / "job.safetensors"
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as first,
        tempfile.TemporaryDirectory(dir="/tmp") as second,
    ):
        try:
            with Process(on_a_node_of_its_own, device, first, None, 7) as trainer:
                if (before := trainer.receive()) is None:
                    pytest.skip("needs the right to make network namespaces")
            control("--dir", first, "snapshot", kill_job.NAME, path)
            restore = "restore", kill_job.NAME, path
            with Process(on_a_node_of_its_own, device, second, restore, 13) as trainer:
                namespace, step, fingerprint, pools = trainer.receive()
        finally:
            for directory in first, second:
                subprocess.run(["gpumemctl", "--dir", directory, "down", "--force"], check=False)
    assert len({before[0], namespace, os.readlink("/proc/self/ns/net")}) == 3
    assert (step, pools) == (7, [kill_job.NAME])
    unbroken = kill_job.Job(device, ballast=1 << 14, resumes=False)
    unbroken.train_without_resume(13)
    assert fingerprint == unbroken.fingerprint()


def test_a_jobs_pools_win_over_what_is_restored_beside_them(daemon, tmp_path):
    path, job = tmp_path / "job.safetensors", Counter()
    with job.resume() as run:
        run.snapshot(path)
        job.train(run, 2)
    assert "unless its pools" in control("restore", "counter", path)
    with Counter().resume() as run:
        assert (run.step, run.restored_from, pool_names()) == (2, None, ["counter"])
    with gpumemd.open_pool("plain", "cpu") as pool:
        pool.tensor("kept", (1,), torch.int8)
        assert "has tensors" in control("restore", "plain", path, status=1)
        pool.delete()
    control("delete", "counter")
    control("restore", "counter", path)
    with pytest.raises(gpumemd.Error, match="build the model"):
        Counter(size=8).resume()
    assert pool_names() == ["counter.restored"]
    Counter(size=8).resume(fresh=True).finish()
    assert pool_names() == []
