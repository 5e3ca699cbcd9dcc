"""The communicator with a process for each rank: NCCL, torch's groups, and peers that die."""

import contextlib
import datetime
import os
import pickle
import signal
import subprocess
import sys
import time

import collective_cases
import gradient_cases
import pytest
import torch
import torch.distributed as dist
from ranks import Crew

import gpumemd
from gpumemd._collectives import saving

GPU = pytest.mark.gpu
CASES = collective_cases.ALL + gradient_cases.ALL


def join(state, size, directory, timeout=60):
    options = {"rank": state["rank"], "size": size, "timeout": timeout}
    state["comm"] = gpumemd.create_communicator(rendezvous=directory, **options)


def join_torch(state, size, directory, backend):
    options = {"rank": state["rank"], "world_size": size, "timeout": datetime.timedelta(seconds=60)}
    dist.init_process_group(backend, f"file://{directory}/store", **options)
    state["comm"] = gpumemd.create_communicator()


def run_cases(state, device):
    for case in CASES:
        gradient_cases.run(case, state["comm"], device)
    return state["comm"].backend(device)


@GPU
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_nccl_agrees_with_the_reference(size, tmp_path):
    with Crew(size) as crew:
        crew.run(join, size, tmp_path)
        assert not any(crew.run(has_context))
        assert all(backend.startswith("NCCL 2.") for backend in crew.run(run_cases, "cuda"))


def has_context(_state):
    return torch._C._cuda_hasPrimaryContext(0)


def destroy_torch_group(state):
    with pytest.raises(ValueError, match="without a key"):
        state["comm"].split(0, key=-state["rank"])
    dist.destroy_process_group()
    with pytest.raises(gpumemd.Error, match="form the group again"):
        state["comm"].barrier()


@pytest.mark.parametrize(
    ("backend", "device"),
    [("gloo", "cpu"), pytest.param("nccl", "cuda", marks=GPU)],
)
def test_a_torch_process_group_agrees_with_the_reference(backend, device, tmp_path):
    with Crew(3) as crew:
        crew.run(join_torch, 3, tmp_path, backend)
        assert crew.run(run_cases, device) == [f"torch.distributed ({backend})"] * 3
        crew.run(destroy_torch_group)


def sum_of_ones(state, device):
    """The sum, or the error's code."""
    try:
        total = state["comm"].all_reduce(torch.ones(1 << 18, device=device))
        if device == "cuda":
            torch.cuda.synchronize()  # Which only an abort can end.
        state["comm"].synchronize()
        return total[-1].item()
    except gpumemd.Error as error:
        return error.code


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "stuck"])
def test_survivors_get_an_error_and_form_the_group_again(fate, device, tmp_path):
    # The timeout also has to cover forming the group.
    timeout = 12 if device == "cuda" else 3 if fate == signal.SIGSTOP else 60
    with Crew(3) as crew:
        crew.run(warm_up, device)
        crew.run(join, 3, tmp_path, timeout)
        assert crew.run(sum_of_ones, device) == [3, 3, 3]
        os.kill(crew.processes[2].pid, fate)
        assert set(crew.run(sum_of_ones, device, ranks=[0, 1])) <= {
            "UNAVAILABLE",
            "DEADLINE_EXCEEDED",
        }
        if fate == signal.SIGSTOP:  # It must not take what the aborts left behind for a sum.
            os.kill(crew.processes[2].pid, signal.SIGCONT)
            assert crew.run(sum_of_ones, device, ranks=[2]) == ["UNAVAILABLE"]
        crew.run(join, 2, tmp_path, ranks=[0, 1])
        assert crew.run(sum_of_ones, device, ranks=[0, 1]) == [2, 2]


def save_after_a_step(state, device, path):
    """Returns what each way of saving did: an error's code, or None."""
    comm = state["comm"]
    if "model" not in state:
        state["model"] = torch.nn.Linear(512, 512, device=device)
        if device == "cpu":  # Where calls are not queued, nothing needs watching by default.
            saving.watch(comm._host, torch.device("cpu"))
    model, codes = state["model"], []
    with contextlib.suppress(gpumemd.Error):  # A GPU's call returns before it fails.
        comm.all_reduce(model.weight.data, "mean")
    for save in (lambda: torch.save(model.weight, path / str(comm.rank)), model.state_dict):
        try:
            save()
            codes.append(None)
        except gpumemd.Error as error:
            codes.append(error.code)
    return codes


def save_on_purpose(state, path):
    state["comm"].abort()
    save = pickle.loads(pickle.dumps(torch.save))  # As a pool of processes would.
    save(state["model"].state_dict(), path / "on purpose")


def test_an_aborted_collective_never_reaches_a_checkpoint(device, tmp_path):
    with Crew(2) as crew:
        crew.run(warm_up, device)
        crew.run(join, 2, tmp_path)
        assert crew.run(save_after_a_step, device, tmp_path) == [[None, None]] * 2
        good = (tmp_path / "0").read_bytes()
        os.kill(crew.processes[1].pid, signal.SIGKILL)
        (codes,) = crew.run(save_after_a_step, device, tmp_path, ranks=[0])
        assert set(codes) <= {"UNAVAILABLE", "DEADLINE_EXCEEDED"}
        assert (tmp_path / "0").read_bytes() == good
        crew.run(save_on_purpose, tmp_path, ranks=[0])


def warm_up(_state, device):
    torch.ones(1, device=device)


def train_in_a_pool(state, kind):
    comm = state["comm"]
    if kind == "MemPool":
        gpumemd.nccl_allocator.init()
        comm.set_config("bucket_pool", gpumemd.nccl_allocator.create_nccl_mem_pool())
    else:
        comm.set_config("bucket_pool", True)
        comm.set_config("symmetric", kind == "symmetric")
    gradient_cases.training(comm, "cuda")
    parameters = gradient_cases.parameters_with([torch.full((1 << 22,), 2.0 * comm.rank)], "cuda")
    comm.allreduce_grad(parameters)
    comm.synchronize()
    assert (parameters[0].grad == 1).all()
    return gpumemd.registration_report()


@GPU
@pytest.mark.parametrize("kind", ["plain", "symmetric", "MemPool"])
def test_nccl_averages_buckets_in_a_registered_pool(kind, daemon, tmp_path):
    with Crew(2) as crew:
        crew.run(join, 2, tmp_path)
        for report in crew.run(train_in_a_pool, kind):
            print(report)
            assert any(buffer.calls > 0 for buffer in report)


def replay_a_graph(state):
    comm = state["comm"]
    comm.set_config("bucket_cap_mb", 0.0001)
    weights = [torch.nn.Parameter(torch.ones(64, device="cuda")) for _ in range(3)]
    optimizer = gpumemd.create_multi_node_optimizer(torch.optim.SGD(weights, lr=1), comm)
    x = torch.full((64,), 2.0 * comm.rank, device="cuda")

    def step():
        optimizer.zero_grad()
        sum((weight * x).sum() for weight in weights).backward()
        optimizer.step()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    x *= 10
    graph.replay()
    graph.replay()
    comm.synchronize()
    return [weight[0].item() for weight in weights]


@GPU
def test_a_cuda_graph_captures_a_step_with_its_averaging(tmp_path):
    with Crew(2) as crew:
        crew.run(join, 2, tmp_path)
        assert crew.run(replay_a_graph) == [[1 - 1 - 10 - 10] * 3] * 2


KEEPS_A_GRAPH = """
import ctypes, os, sys, time
import gpumemd, torch

rank, ending = int(sys.argv[1]), sys.argv[3]
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_HOSTID=f"rank{rank}")
comm = gpumemd.create_communicator(rank=rank, size=2, rendezvous=sys.argv[2], timeout=60)
values = comm.all_reduce(torch.ones(1 << 18, device="cuda"))
comm.synchronize()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    comm.all_reduce(values)
if ending == "leak":
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))
comm.barrier()
# Rank 0 leaves while its replay still waits for rank 1.
time.sleep(2 * rank)
graph.replay()
if rank == 1:
    comm.synchronize()
    print(values.unique().tolist())
if ending == "close":
    comm.close()
"""


@GPU
@pytest.mark.parametrize("ending", ["exit", "close", "leak"])
def test_ranks_that_keep_a_graph_in_a_global_finish_its_replay_and_exit(ending, tmp_path):
    commands = [[sys.executable, "-c", KEEPS_A_GRAPH, rank, tmp_path, ending] for rank in "01"]
    ranks = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        said = [rank.communicate(timeout=90)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert "[4.0]" in said[1].splitlines()


def leave_after_a_last_call(state, call, has_left):
    comm, values = state["comm"], torch.zeros(1 << 16, device="cuda")
    for value in 1, 2:  # The first call connects the two, which waits for both.
        comm.barrier()
        if comm.rank == 0:
            values.fill_(value)
        elif value == 2:
            time.sleep(3)
        if call == "broadcast":
            comm.broadcast(values)
        else:
            comm.send(values, 1) if comm.rank == 0 else comm.recv(values, 0)
    if comm.rank == 0:
        comm.close()
        has_left.touch()
    else:
        comm.synchronize()
        # Rank 0 must not need this rank to close too.
        deadline = time.monotonic() + 20
        while not has_left.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
    return values.unique().tolist(), has_left.exists()


@GPU
@pytest.mark.parametrize("call", ["send", "broadcast"])
def test_a_late_peer_gets_the_data_of_a_rank_that_has_closed(call, tmp_path):
    with Crew(2) as crew:
        crew.run(join, 2, tmp_path)
        assert crew.run(leave_after_a_last_call, call, tmp_path / "left") == [([2], True)] * 2
