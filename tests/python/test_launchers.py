"""Groups that start from a launcher's environment, and groups that span two nodes."""

import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
import threading

import collective_cases
import gradient_cases
import pytest
import torch
import torch.distributed as dist
from ranks import Crew, reserved_port

import gpumemd

CLONE_NEWNET = 0x40000000


@pytest.fixture(scope="module")
def pair():
    with Crew(2) as crew:
        yield crew


def start_from(state, variables):
    """The rank, size and sum of ones; or the error's text."""
    filled = {name: value.format(rank=state["rank"]) for name, value in variables.items()}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in filled.items():
            patch.setenv(name, value)
        try:
            with gpumemd.create_communicator(timeout=60) as comm:
                return comm.rank, comm.size, comm.all_reduce(torch.ones(1)).item()
        except gpumemd.Error as error:
            return str(error)


SRUN = "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 "
OPEN_MPI = "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 "
LAUNCHERS = {
    "by hand": "RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1",
    "Open MPI, one node": OPEN_MPI + "OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=a/b@1",
    "Open MPI, two nodes": OPEN_MPI + "OMPI_COMM_WORLD_LOCAL_SIZE=1 MASTER_ADDR=127.0.0.1",
    "MPICH": "PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALNRANKS=2",
    "MVAPICH": "MV2_COMM_WORLD_RANK={rank} MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_SIZE=2",
    "srun": SRUN + "SLURM_STEP_NODELIST=127.0.[0,2].[1-4,9],127.0.3.1",
    "srun, with WORLD_SIZE exported": SRUN + "WORLD_SIZE=2 MASTER_ADDR=127.0.0.1",
    "mpirun under srun": OPEN_MPI + "MASTER_ADDR=127.0.0.1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
}


def variables_of(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_come_from_the_launcher(launcher, pair, tmp_path):
    with reserved_port() as port:
        variables = variables_of(f"{LAUNCHERS[launcher]} MASTER_PORT={port} TMPDIR={tmp_path}")
        assert pair.run(start_from, variables) == [(0, 2, 2), (1, 2, 2)]


def test_ranks_of_two_nodes_meet_through_torchruns_store_after_each_restart(pair):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for restart in (0, "{rank}", 1):  # Each node counts its own.
        variables = variables_of(
            "RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 TORCHELASTIC_USE_AGENT_STORE=True "
            f"MASTER_ADDR=127.0.0.1 MASTER_PORT={store.port} TORCHELASTIC_RESTART_COUNT={restart}"
        )
        assert pair.run(start_from, variables) == [(0, 2, 2), (1, 2, 2)]
        assert store.check(["gpumemd/default"])


def test_a_batch_script_is_no_launcher(pair):
    assert pair.run(start_from, variables_of("SLURM_PROCID=0 SLURM_NTASKS=8")) == [(0, 1, 1)] * 2


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("WORLD_SIZE=2", "RANK is not set"),
        ("WORLD_SIZE=two RANK=0", "WORLD_SIZE is"),
        ("WORLD_SIZE=2 RANK=2 MASTER_ADDR=127.0.0.1", "no rank 2"),
        ("WORLD_SIZE=2 RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=70000", "a port from 1"),
        (OPEN_MPI + "OMPI_COMM_WORLD_LOCAL_SIZE=1", "give every rank MASTER_ADDR"),
    ],
)
def test_a_broken_environment_is_named(variables, message, pair):
    assert all(message in said for said in pair.run(start_from, variables_of(variables)))


def start_with_a_rendezvous(state, directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMPI_COMM_WORLD_RANK", str(state["rank"]))
        patch.setenv("OMPI_COMM_WORLD_SIZE", "2")
        with gpumemd.create_communicator(rendezvous=directory, timeout=60) as comm:
            return comm.rank, comm.size


def test_a_rendezvous_stands_in_for_the_address_that_mpi_lacks(pair, tmp_path):
    assert pair.run(start_with_a_rendezvous, tmp_path) == [(0, 2), (1, 2)]


def wait_to_meet(state, directory):
    with gpumemd.create_communicator(rank=state["rank"], size=2, rendezvous=directory) as comm:
        return comm.all_reduce(torch.ones(1)).item()


def test_the_notice_of_a_rank_that_was_killed_does_no_harm(pair, tmp_path):
    with Crew(1) as doomed:
        doomed.processes[0].send((wait_to_meet, (tmp_path,)))
        while not [path for path in tmp_path.iterdir() if not path.suffix]:
            assert not doomed.processes[0].has_message(0.01)
    assert pair.run(wait_to_meet, tmp_path) == [2, 2]


def be_interrupted(state, directory):
    os.mkdir(own := directory / str(state["rank"]))
    main = threading.main_thread().ident
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
        wait_to_meet(state, own)
    return os.listdir(own)


def test_ctrl_c_ends_the_wait_for_other_ranks(pair, tmp_path):
    assert pair.run(be_interrupted, tmp_path) == [[], []]


def own_network(_state):
    return ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0


def enter_network(_state, pid):
    with open(f"/proc/{pid}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0


def shell(_state, script):
    return subprocess.run(["sh", "-ec", script], stdout=subprocess.DEVNULL, check=False).returncode


def work_across_nodes(state, directories):
    rank = state["rank"]
    os.environ["GPUMEMD_DIR"] = directories[rank % 2]
    joining = {"rank": rank, "size": 4, "rendezvous": "tcp://10.0.0.1:29500", "timeout": 60}
    with gpumemd.create_communicator(**joining, bucket_pool=True) as comm:
        collective_cases.reductions(comm, "cpu")
        gradient_cases.mixed_dtypes(comm, "cpu")
        listed = subprocess.run(["gpumemctl", "pools"], capture_output=True, text=True, check=True)
        pools = listed.stdout.count("gradients/")
        comm.barrier()
        return comm.intra_rank, comm.intra_size, comm.inter_rank, comm.inter_size, pools


def test_four_ranks_in_two_network_namespaces_with_a_daemon_each():
    with Crew(4) as crew, contextlib.ExitStack() as stack:
        if not all(crew.run(own_network, ranks=[0, 1])):
            pytest.skip("needs the right to make network namespaces")
        pids = [process.pid for process in crew.processes]
        cable = f"ip link add wire type veth peer name wire netns {pids[1]}"
        if crew.run(shell, cable, ranks=[0]) != [0]:
            pytest.skip("needs iproute2, and a kernel with veth")
        directories = []
        for node in (0, 1):
            crew.run(enter_network, pids[node], ranks=[node + 2])
            directory = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
            stack.callback(shell, None, f"gpumemctl down --force --dir {directory}")
            setup = (
                f"ip link set lo up; ip address add 10.0.0.{node + 1}/24 dev wire; "
                f"ip link set wire up; gpumemctl up --dir {directory}"
            )
            assert crew.run(shell, setup, ranks=[node]) == [0]
            directories.append(directory)
        found = crew.run(work_across_nodes, directories)
    assert found == [(rank // 2, 2, rank % 2, 2, 2) for rank in range(4)]
