"""Snapshots of jobs with several ranks, in each of the ways that ranks share the work."""

import pytest
import rank_job
import torch
from ranks import Crew
from safetensors.torch import load_file
from snapshot_jobs import control

import gpumemd


def join(state, kind, device, size, directory):
    comm = rank_job.join(kind, device, state["rank"], size, directory)
    state["arguments"] = kind, device, state["rank"], size, comm


def resume(state, fallback):
    job = rank_job.Job(*state["arguments"])
    extra = {"scheduler": job.scheduler, "scaler": job.scaler}
    options = {"group": job.comm, "fallback": fallback}
    return job, gpumemd.resume(rank_job.NAME, job.forward, job.optimizer, extra, **options)


def train(state, fallback, steps, snapshot_at, path):
    """Returns the step that it found, and its state at the end."""
    job, run = resume(state, fallback)
    first = run.step
    if snapshot_at > first:
        job.train(run, snapshot_at)
    snapshot = run.snapshot(path)
    job.train(run, steps)
    snapshot.wait()
    weight = job.model[3].weight
    if job.kind == "fsdp" and (used := rank_job.local(weight).numel() % 8):
        job.optimizer.state[weight]["mask"][-1] &= (1 << used) - 1  # The rest mask no element.
    fingerprint = job.fingerprint()
    run.finish()
    return first, fingerprint


def shared_state(path):
    """Without what is one rank's own."""
    return {k: v for k, v in load_file(path).items() if not k.startswith(("ranks/", "gpumemd/"))}


@pytest.mark.parametrize("kind", ["averaged", "zero", "fsdp"])
def test_a_job_comes_back_exactly_and_at_another_size(daemon, device, kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshots")
    first, again, resized = folder / "first", folder / "again", folder / "resized"
    with Crew(3) as crew:
        crew.run(join, kind, device, 3, str(tmp_path_factory.mktemp("group")))
        unbroken = crew.run(train, None, 8, 4, first)
        restored = crew.run(train, first, 8, 4, again)
    for (step, found), (_, expected) in zip(restored, unbroken, strict=True):
        assert (step, [name for name in expected if found[name] != expected[name]]) == (4, [])
    control("restore", rank_job.NAME, first)
    with Crew(2) as crew:
        crew.run(join, kind, device, 2, str(tmp_path_factory.mktemp("group")))
        assert [step for step, _ in crew.run(train, None, 6, 4, resized)] == [4, 4]
    saved = shared_state(first)
    assert (
        saved["3.weight"].shape == saved["exp_avg/3.weight"].shape == saved["masks/3.weight"].shape
    )
    assert saved["3.weight"].shape == (512, rank_job.WIDTH[device])
    assert saved["exp_avg/3.weight"].abs().sum(1).all()
    for path in again, resized:
        torch.testing.assert_close(shared_state(path), saved, rtol=0, atol=0)
