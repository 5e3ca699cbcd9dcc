"""What differs between PyTorch's NCCL back ends: their GPU, their aborts and their registrations.

The newer one can be made without a GPU if it is reconfigurable, and then has no communicator.
"""

import contextlib
import os
import subprocess
import time
import types

import pytest
import torch
import torch.distributed as dist
from rank_job import join
from ranks import Crew
from test_rank_aborts import Job
from test_registration import floats

import gpumemd
from gpumemd import _abi, nccl_allocator
from gpumemd._collectives import torch_groups
from gpumemd._resume import abort_watch

NCCL2 = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "ProcessGroupNCCL2"),
    reason="needs a PyTorch with the back end nccl2",
)


def start_nccl2():
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=1, enable_reconfigure=True
    )
    return dist.group.WORLD._get_backend(torch.device("cuda"))


def commit_after_an_abort(state, caller, directory):
    comm = join("averaged", "cpu", state["rank"], 2, directory)
    backend, unwrapped = start_nccl2(), torch._C._distributed_c10d.Backend.abort
    job = Job("cpu", group=comm)
    abort_watch._PERIOD_SECONDS = 3600  # The thread must not be the one that notices.
    watch = abort_watch.AbortWatch(torch.device("cpu"))
    weights = job.first_step()
    if caller == "script":
        backend.unregister_abort_hook(id(watch))
    if state["rank"] == 0:
        # Without a driver it fails, just after the hooks.
        with contextlib.suppress(RuntimeError):
            backend.abort() if caller == "script" else unwrapped(backend)
    job.step()
    job.fail_to_commit()
    watch.stop()
    return Job("cpu", group=comm).found(weights)


@NCCL2
@pytest.mark.parametrize("caller", ["PyTorch", "script"])
def test_no_commit_counts_behind_an_abort_that_comes_at_once(daemon, tmp_path, caller):
    with Crew(2) as crew:
        assert crew.run(commit_after_an_abort, caller, str(tmp_path)) == [(1, "host", True)] * 2


def end_a_group_that_is_written_in_python(_state):
    class Written(dist.ProcessGroup):
        pass

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    watch = abort_watch.AbortWatch(torch.device("cpu"))
    Written(0, 1).abort()
    Written(0, 1).shutdown()
    dist.destroy_process_group()
    watch.stop()
    return dist.is_initialized()


def test_watched_groups_still_end():
    with Crew(1) as crew:
        assert crew.run(end_a_group_that_is_written_in_python) == [False]


def sleep_beside_nccl2(_state, errors):
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    # A MemPool needs a GPU, but its source can be on the host.
    slots = nccl_allocator._Slot(0), nccl_allocator._Slot(_abi.ALLOCATOR_CACHING)
    source, unknown_to_torch = (slot.pool(-1) for slot in slots)
    source.tensor("x", 8)
    source.sleep()
    source.wake()
    start_nccl2()
    with pytest.raises(gpumemd.Error, match=r"old memory.*open_pool"):
        source.sleep()
    with subprocess.Popen(["gpumemctl", "sleep", source.name, "--timeout", "2s"]) as request:
        while request.poll() is None:
            gpumemd.safe_point()
            time.sleep(0.01)
    unknown_to_torch.sleep()
    return request.returncode != 0, source.asleep, unknown_to_torch.asleep


@NCCL2
def test_a_mem_pool_that_torch_registers_does_not_sleep(daemon, tmp_path):
    with Crew(1) as crew:
        assert crew.run(sleep_beside_nccl2, tmp_path / "errors") == [(True, False, True)]
    assert "PyTorch has registered this MemPool" in (tmp_path / "errors").read_text()


def sleep_beside_a_live_group(state, directory):
    os.environ[torch_groups.REGISTER_EVERYTHING] = "1"
    join("ddp", "cuda", state["rank"], 1, directory)
    with nccl_allocator.nccl_mem(pool := nccl_allocator.create_nccl_mem_pool()):
        kept = floats(16, 7)
    with pytest.raises(gpumemd.Error, match="destroy_process_group"):
        pool.source.sleep()
    dist.destroy_process_group()
    pool.source.sleep()
    pool.source.wake()
    # PyTorch 2.11 would register any new segment with the group that is gone, and fail.
    return kept.cpu().unique().tolist()


@pytest.mark.gpu
def test_a_mem_pool_sleeps_once_the_group_that_registers_it_is_gone(daemon, tmp_path):
    with Crew(1) as crew:
        assert crew.run(sleep_beside_a_live_group, str(tmp_path)) == [[7]]


def make_trainers_in_a_bound_group(_state):
    start_nccl2()
    dist.group.WORLD.bound_device_id = torch.device("cuda", 99)
    os.environ["LOCAL_RANK"] = "1"
    with pytest.raises(gpumemd.Error, match=r"rank 1 GPU 3, .* to cuda:99; .*device_id"):
        gpumemd.Trainer({"gpu_ids": [2, 3]})
    for config in {"device": "cuda"}, {"gpu_ids": [2, 99]}:
        with pytest.raises(gpumemd.Error, match="needs GPU 99"):
            gpumemd.Trainer(config)


@NCCL2
def test_the_trainer_takes_the_gpu_of_its_group_or_refuses():
    with Crew(1) as crew:
        crew.run(make_trainers_in_a_bound_group)


class EightGpus:
    """Stands in for torch.cuda on a node that we lack, and for an NCCL group there."""

    def __init__(self, patch, current=0, allocated=(), joined=(), bound=None, told=None):
        self.current, self.joined, allocated = current, joined, dict(allocated)
        self.bound_device_id = None if bound is None else torch.device("cuda", bound)
        patch.setattr(torch.cuda, "device_count", lambda: 8)
        patch.setattr(torch.cuda, "current_device", lambda: self.current)
        patch.setattr(torch.cuda, "device", self.scope)
        patch.setattr(torch.cuda, "memory_allocated", allocated.__getitem__)
        patch.setattr(torch._C, "_cuda_hasPrimaryContext", allocated.__contains__, raising=False)
        patch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
        patch.setattr(dist, "get_rank", lambda: 14)
        patch.setattr(torch_groups, "_expected_gpu", None)
        torch_groups.expect_gpu(told)

    @contextlib.contextmanager
    def scope(self, index):
        earlier, self.current = self.current, index
        yield
        self.current = earlier

    def _get_backend(self, _):
        return types.SimpleNamespace(_comm_ptr=lambda: int(self.current in self.joined))


SCRIPTS = {
    "the group is bound": ({"bound": 5, "current": 2, "told": "cuda:1"}, 5),
    "it has used the group": ({"allocated": {0: 9, 4: 1}, "joined": [4]}, 4),
    "it calls set_device": ({"current": 2, "allocated": {2: 0}}, 2),
    "it sets GPU 0, whatever its rank": ({"allocated": {0: 0}}, 0),
    "it only moves its model": ({"allocated": {0: 0, 5: 512}}, 5),
    "it leaves the move to resume": ({"told": "cuda:7", "allocated": {0: 0}}, 7),
    "it names no GPU": ({"told": "cuda"}, 3),
    "it names a GPU that is missing": ({"told": "cuda:8"}, 3),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_hosts_data_goes_through_the_ranks_own_gpu(script, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    facts, gpu = SCRIPTS[script]
    group = EightGpus(monkeypatch, **facts)
    assert torch_groups.gpu_of(group) == torch.device("cuda", gpu)
    group.current = 1  # A rank that changed alone would need a communicator that the rest lack.
    assert torch_groups.gpu_of(group) == torch.device("cuda", gpu)


def test_without_a_local_rank_the_ranks_fill_each_node_in_turn(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert torch_groups.gpu_of(EightGpus(monkeypatch)) == torch.device("cuda", 6)
