"""register_mem_pool and the report, with a process for each rank."""

import ctypes
import datetime
import gc
import os
import subprocess
import time
import types

import pytest
import torch
import torch.distributed as dist
from ranks import Crew, in_threads

import gpumemd
from gpumemd import _native, nccl_allocator, registration

GPU = pytest.mark.gpu
MIB = 1 << 20
# Large enough for the one protocol that uses registered buffers.
COUNT = 16 * MIB


def shares_a_gpu():
    """Whether NCCL can take the peer and window paths between ranks on one GPU."""
    version = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    return version.value >= 23003


def require_peers():
    if not shares_a_gpu():
        pytest.skip("needs NCCL 2.30.3 or later, for peers on one GPU")


def join(state, library, device, directory, timeout=60):
    rank = state["rank"]
    directory.mkdir(exist_ok=True)
    state["log"] = directory / f"nccl-{rank}.log"
    os.environ.update(
        NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="REG,TUNING", NCCL_DEBUG_FILE=str(state["log"])
    )
    if device == "cuda" and shares_a_gpu():
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        os.environ.pop("NCCL_HOSTID", None)
    state["group"] = None
    if library == "torch":
        backend = "nccl" if device == "cuda" else "gloo"
        limit = datetime.timedelta(seconds=timeout)
        dist.init_process_group(backend, f"file://{directory}/store", limit, 2, rank)
    else:
        state["group"] = gpumemd.create_communicator(
            rank=rank, size=2, rendezvous=directory, timeout=timeout
        )


def leave(state):
    dist.destroy_process_group() if state["group"] is None else state["group"].close()


def all_reduce(state, tensor):
    dist.all_reduce(tensor) if state["group"] is None else state["group"].all_reduce(tensor)


def open_and_register(state, device, symmetric, is_new):
    pool = state["pool"] = gpumemd.open_pool(f"rank{state['rank']}", device, durable=True)
    layouts = {"own": ([COUNT], "float32"), "all": ([2 * COUNT], "float32")}
    state.update(pool.tensors(layouts))
    if is_new:
        state["own"].fill_(state["rank"] + 1)
    gpumemd.register_mem_pool(pool, state["group"], symmetric)
    gpumemd.register_mem_pool(pool, state["group"], symmetric)


def gather(state):
    """The report before and after an all-gather, and what NCCL logged of it."""
    (before,) = gpumemd.registration_report(state["pool"])
    start = state["log"].stat().st_size if state["log"].exists() else 0
    state["all"].zero_()
    if state["group"] is None:
        dist.all_gather_into_tensor(state["all"], state["own"])
    else:
        state["group"].all_gather(state["own"], out=state["all"])
    assert [half.unique().tolist() for half in state["all"].chunk(2)] == [[1], [2]]
    (after,) = gpumemd.registration_report(state["all"])
    return before, after, state["log"].read_text()[start:] if state["log"].exists() else ""


def sleep_and_wake(state):
    state["pool"].sleep()
    assert not gpumemd.registration_report()
    state["pool"].wake()


def register_anew(state, symmetric):
    for _ in range(2):
        gpumemd.deregister_mem_pool(state["pool"], state["group"])
    assert not gpumemd.registration_report()
    gpumemd.register_mem_pool(state["pool"], state["group"], symmetric)


def outlive_the_group(state):
    leave(state)
    assert not gpumemd.registration_report()
    sleep_and_wake(state)
    assert state["own"].unique().tolist() == [state["rank"] + 1]


@GPU
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("library", ["torch", "own"])
def test_report_and_nccls_log_show_the_path(daemon, bin_dir, tmp_path, library, symmetric):
    require_peers()

    def check(crew, when):
        for rank, (before, after, log) in enumerate(crew.run(gather)):
            print(f"{when}, rank {rank}: {after}\n{log}")
            assert (before.path, after.calls) == ("not used yet", 1)
            assert after.kind == ("window" if symmetric else "plain")
            assert "opCount" not in log
            if not symmetric:
                assert after.path == "peer"
                assert "IPC register buffer" in log
                assert "failed to" not in log
            elif rank == 0:
                assert (after.path, after.reason) == ("symmetric", "")
                assert "AllGather [Symmetric]" in log
            else:
                assert after.path == "unknown"

    with Crew(2) as crew:
        crew.run(join, library, "cuda", tmp_path / "first")
        crew.run(open_and_register, "cuda", symmetric, True)
        check(crew, "at first")
        crew.run(sleep_and_wake)
        check(crew, "after sleep and wake")
    subprocess.run([bin_dir / "gpumemctl", "up", "--takeover"], check=True)
    with Crew(2) as crew:
        crew.run(join, library, "cuda", tmp_path / "second")
        crew.run(open_and_register, "cuda", symmetric, False)
        check(crew, "after a kill, a new daemon and a rehome")
        crew.run(register_anew, symmetric)
        check(crew, "registered anew")
        crew.run(outlive_the_group)


def disagree_on_a_tensor(state):
    with pytest.raises(gpumemd.Error, match=r"rank 0 .*\[66\] MiB.*rank 1 .*\[68\] MiB"):
        state["pool"].tensor("late", (66 + 2 * state["rank"]) * MIB, "uint8")
    assert state["pool"].names() == ["own", "all"]


def disagree_on_symmetry(state):
    with pytest.raises(gpumemd.Error, match="1 of 2 register the pool as symmetric"):
        gpumemd.register_mem_pool(state["pool"], symmetric=state["rank"] == 0)


def allocate_alone(state):
    with pytest.raises(gpumemd.Error, match="not every rank came"):
        state["pool"].tensor("late", 66 * MIB, "uint8")


def test_torch_group_on_the_host_agrees_and_claims_no_path(daemon, tmp_path):
    with Crew(2) as crew:
        crew.run(join, "torch", "cpu", tmp_path)
        crew.run(open_and_register, "cpu", True, True)
        for _, after, _ in crew.run(gather):
            assert (after.kind, after.path) == ("unregistered", "unknown")
            assert "gloo" in after.reason
        crew.run(disagree_on_a_tensor)
        crew.run(disagree_on_symmetry)
        crew.run(sleep_and_wake)
        crew.run(register_anew, False)
        crew.run(outlive_the_group)


def stand_in(pool, symmetric):
    """What registration sees of a MemPool, which needs a GPU."""
    return types.SimpleNamespace(source=pool, symmetric=symmetric)


def register_by_wrapper_and_by_group(state):
    pool = stand_in(gpumemd.open_pool(f"twice{state['rank']}", "cpu"), True)
    comm = gpumemd.create_communicator()
    gpumemd.register_mem_pool(pool, comm)
    gpumemd.register_mem_pool(pool)
    pool.source.tensor("x", MIB, "uint8")
    assert len(gpumemd.registration_report(pool)) == 1
    gpumemd.deregister_mem_pool(pool, comm)
    assert not gpumemd.registration_report(pool)
    for group in (None, comm):
        with pytest.raises(ValueError, match=r"on 1 of 2 ranks.*symmetric=True"):
            gpumemd.register_mem_pool(stand_in(pool.source, state["rank"] == 0), group, True)
    gpumemd.register_mem_pool(pool.source, comm)


def lose_the_agreement_group_and_go_on(state):
    if state["rank"] == 0:
        (beside,) = registration._agreements.values()
        _native.library.gpumemd_communicator_abort(beside)
        allocate_alone(state)
    gpumemd.register_mem_pool(state["pool"], symmetric=True)
    state["pool"].tensor("later", 66 * MIB, "uint8")
    assert state["pool"].names() == ["own", "all", "later"]


def test_torch_group_is_one_group_and_outlasts_a_failed_agreement(daemon, tmp_path):
    with Crew(2) as crew:
        crew.run(join, "torch", "cpu", tmp_path)
        crew.run(open_and_register, "cpu", True, True)
        crew.run(register_by_wrapper_and_by_group)
        crew.run(lose_the_agreement_group_and_go_on)
        crew.run(leave)


def test_symmetric_pool_does_not_sleep_on_one_rank_at_the_daemons_request(daemon, capfd):
    pools = [gpumemd.open_pool(str(rank), "cpu") for rank in range(2)]

    def body(comm):
        gpumemd.register_mem_pool(pools[comm.rank], comm, symmetric=True)
        pools[comm.rank].tensor("x", MIB, "uint8")
        if comm.rank == 0:
            command = ["gpumemctl", "sleep", "0", "--timeout", "2s"]
            with subprocess.Popen(command) as request:
                while request.poll() is None:
                    gpumemd.safe_point()
                    time.sleep(0.01)
            assert request.returncode != 0
        comm.barrier()

    in_threads(2, body)
    assert not pools[0].asleep
    assert "gpumemd keeps pool '0' awake: it is registered as symmetric" in capfd.readouterr().err


def test_rank_that_allocates_a_window_alone_gets_an_error(daemon):
    pools = [gpumemd.open_pool(str(rank), "cpu") for rank in range(2)]

    def body(comm):
        gpumemd.register_mem_pool(pools[comm.rank], comm, symmetric=True)
        if comm.rank == 0:
            allocate_alone({"pool": pools[0]})

    in_threads(2, body)


def test_report_prints_a_table_and_closing_frees_the_pool(daemon):
    with gpumemd.create_communicator(size=1) as comm:
        pool = gpumemd.open_pool("p", "cpu")
        gpumemd.register_mem_pool(pool, comm)
        address = pool.tensor("x", 4 * MIB, "uint8").data_ptr()
        head, row = str(gpumemd.registration_report(pool)).splitlines()
        assert row.split()[:4] == ["p", hex(address), "4", "MiB"]
        assert head.index("PATH") == row.index("unknown")
        pool.close()
        assert str(gpumemd.registration_report()) == "no registered memory"
        with pytest.raises(gpumemd.Error, match="no pool"):
            gpumemd.open_pool("p", "cpu", read_only=True)


def test_bad_input_names_the_remedy(daemon):
    pool = gpumemd.open_pool("p", "cpu")
    with pytest.raises(gpumemd.Error, match="init_process_group"):
        gpumemd.register_mem_pool(pool)
    with pytest.raises(ValueError, match="create_nccl_mem_pool"):
        gpumemd.register_mem_pool(object())
    with pytest.raises(ValueError, match="give a gpumemd communicator"):
        gpumemd.register_mem_pool(pool, "world")
    reader = gpumemd.open_pool("p", "cpu", read_only=True)
    with pytest.raises(gpumemd.Error, match="open it for writing"):
        gpumemd.register_mem_pool(reader, gpumemd.create_communicator(size=1))


def floats(mib, value):
    return torch.full([mib * MIB // 4], float(value), device="cuda")


def mem_pool_cases(state, symmetric):
    rank, group = state["rank"], state["group"]
    # Between what it takes for separate nodes, an older NCCL may decline a window.
    kinds = {"window" if symmetric else "plain"} | (set() if shares_a_gpu() else {"plain"})

    # Late segments.
    pool = nccl_allocator.create_nccl_mem_pool(symmetric)
    gpumemd.register_mem_pool(pool, group)
    with torch.cuda.use_mem_pool(pool):
        first, second, large = floats(2, 5), floats(2, rank + 1), floats(64, 1)
    report = gpumemd.registration_report(pool)
    assert [each.bytes // MIB for each in report] == [20, 64]
    assert {each.kind for each in report} <= kinds

    # An offset in a segment.
    assert second.data_ptr() - first.data_ptr() == 2 * MIB
    all_reduce(state, second)
    assert (first.unique().tolist(), second.unique().tolist()) == ([5], [3])
    print(gpumemd.registration_report())

    # Tensors outlive their pool, and stay registered.
    del pool
    gc.collect()
    all_reduce(state, large)
    assert large.unique().tolist() == [2]
    assert len(gpumemd.registration_report()) == 2
    del first, second, large
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert not gpumemd.registration_report()

    if symmetric:
        pool = nccl_allocator.create_nccl_mem_pool(symmetric)
        with nccl_allocator.nccl_mem(pool, group=group):
            with pytest.raises(RuntimeError, match="the ranks disagree"):
                floats(32 + 2 * rank, 0)
            agreed = floats(32, rank + 1)
        all_reduce(state, agreed)
        assert agreed.unique().tolist() == [3]


def opposite_address_order(state):
    rank = state["rank"]
    mem_pool = nccl_allocator.create_nccl_mem_pool(symmetric=True)
    # Rank 1 leaves a gap below A, which B then fills.
    allocate, free = mem_pool._slot.hooks[:2]
    place = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
    gap = ctypes.CFUNCTYPE(ctypes.c_void_p, *place)(allocate)(rank * 12 * MIB, 0, None)
    with torch.cuda.use_mem_pool(mem_pool):
        a = floats(16, rank + 1)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, *place)(free)(gap, rank * 12 * MIB, 0, None)
        b = floats(12, 10 * (rank + 1))
    gpumemd.register_mem_pool(mem_pool, state["group"])
    assert [each.bytes // MIB for each in gpumemd.registration_report(mem_pool)] == [16, 12]
    all_reduce(state, a)
    all_reduce(state, b)
    assert (a.unique().tolist(), b.unique().tolist()) == ([3], [30])
    return a.data_ptr() < b.data_ptr()


@GPU
@pytest.mark.parametrize("library", ["torch", "own"])
def test_mem_pool(daemon, tmp_path, library):
    with Crew(2) as crew:
        crew.run(join, library, "cuda", tmp_path)
        crew.run(mem_pool_cases, False)
        crew.run(mem_pool_cases, True)
        assert crew.run(opposite_address_order) == [True, False]
        crew.run(leave)
