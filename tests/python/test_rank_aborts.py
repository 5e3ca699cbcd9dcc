"""No step is applied behind an aborted collective, and a half-made one loses nothing."""

import datetime
import os
import signal
import threading
import time
import types

import pytest
import torch
import torch.distributed as dist
from processes import Process
from rank_job import around_each_gather, join, join_gloo
from ranks import Crew
from torch import nn

import gpumemd
from gpumemd._native import library
from gpumemd._resume import abort_watch
from gpumemd.optimizers import DistributedFusedAdam, FusedAdam

# More than the ranks say to each other, and less than a bucket of weights.
CHATTER_BYTES = 1024


def start(device, sharded=False, group=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(device)
    if sharded:
        optimizer = DistributedFusedAdam(model.parameters(), lr=0.1, bucket_cap_mb=0.01)
    else:
        optimizer = FusedAdam(model.parameters(), lr=0.1)
    return gpumemd.resume("job", model, optimizer, group=group), model, optimizer


def step(model, optimizer, reduce=lambda _: None):
    model(torch.ones(2, 64, device=model[0].weight.device)).square().sum().backward()
    reduce(model[0].weight.grad)
    optimizer.step()
    optimizer.zero_grad()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def abort_the_gather(state, device, directory):
    join_gloo(state["rank"], 2, directory)
    run, model, optimizer = start(device, sharded=True)
    before = weights(model)
    aborting = True

    def abort(size, gather):
        if aborting and size > CHATTER_BYTES:
            library.gpumemd_poison_runs(b"cuda:0" if device == "cuda" else b"host")
        else:
            gather()

    around_each_gather(abort)
    step(model, optimizer)
    run.commit()
    with pytest.raises(gpumemd.Error, match="aborted"):
        run.close()
    run.abort()
    left, aborting = weights(model), False
    run, model, _ = start(device, sharded=True)
    after = weights(model)
    strange = (left != before) & (left != after)
    return run.step, bool((left != after).any()), int(strange.sum())


def test_an_aborted_gather_puts_no_stale_data_into_the_weights(daemon, device, tmp_path):
    with Crew(2) as crew:
        assert crew.run(abort_the_gather, device, str(tmp_path)) == [(1, True, 0)] * 2


def begin(pipe, rank, directory, victim):
    join_gloo(rank, 2, directory)

    def die_in_the_gather(size, gather):
        if rank == victim and size > CHATTER_BYTES:
            os.kill(os.getpid(), signal.SIGKILL)
        gather()

    around_each_gather(die_in_the_gather)
    try:
        run, _, _ = start("cpu", sharded=True)
        pipe.send((run.resumed, run.step))
    except gpumemd.Error as error:
        pipe.send(error.code)
    pipe.recv()


def test_a_survivor_of_the_first_commit_keeps_its_pool(daemon, tmp_path_factory):
    def generation(victim):
        directory = str(tmp_path_factory.mktemp("group"))
        with Process(begin, 0, directory, victim) as a, Process(begin, 1, directory, victim) as b:
            return a.receive(), b.receive() if victim is None else b.wait()

    assert generation(victim=1) == ("UNAVAILABLE", -signal.SIGKILL)
    assert generation(victim=None) == ((True, 0), (True, 0))


def abort_another_group(state, library_name, directory):
    """Rank 1 skips a reduction and votes, so only the poison stops rank 0's commit."""
    rank = state["rank"]
    # PyTorch is to abort, a second after its timeout, and to leave the process alive.
    os.environ.update(
        TORCH_NCCL_ASYNC_ERROR_HANDLING="2", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="250"
    )
    comm = join("averaged" if library_name == "ours" else "ddp", "cuda", rank, 2, directory)
    other = comm.split(0) if comm else dist.new_group()
    reduce = other.all_reduce if comm else lambda tensor: dist.all_reduce(tensor, group=other)
    run, model, optimizer = start("cuda", group=comm)
    step(model, optimizer, reduce)
    run.commit()
    torch.cuda.synchronize()
    if rank == 0 and comm:
        threading.Timer(2, other.abort).start()
    elif rank == 0:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), other)
    step(model, optimizer, reduce if rank == 0 else lambda _: None)
    with pytest.raises(gpumemd.Error, match="aborted"):
        run.commit()
        run.close()
    run.abort()
    return start("cuda", group=comm)[0].step


@pytest.mark.gpu
@pytest.mark.parametrize("library_name", ["ours", "torch"])
def test_an_abort_of_another_communicator_stops_the_commit(daemon, tmp_path, library_name):
    with Crew(2) as crew:
        assert crew.run(abort_another_group, library_name, str(tmp_path)) == [1, 1]


class FailingGroup:
    group_name, name = "failing", "SUCCESS"

    def _get_backend(self, _):
        return types.SimpleNamespace(get_error=lambda: self)


def watch_a_group_fail(state, directory):
    join_gloo(state["rank"], 2, directory)
    run, model, optimizer = start("cpu")
    group = FailingGroup()
    dist.distributed_c10d._world.pg_map[group] = ("nccl", None)
    watch = abort_watch.AbortWatch(torch.device("cpu"))
    time.sleep(2 * abort_watch._PERIOD_SECONDS)
    step(model, optimizer)
    run.commit()
    if state["rank"] == 0:
        group.name = "TIMEOUT"
        watch._thread.join()
    step(model, optimizer)
    with pytest.raises(gpumemd.Error, match="aborted"):
        run.commit()
    run.abort()
    return start("cpu")[0].step


def test_one_ranks_failed_process_group_stops_the_commit_on_all(daemon, tmp_path):
    with Crew(2) as crew:
        assert crew.run(watch_a_group_fail, str(tmp_path)) == [1, 1]
