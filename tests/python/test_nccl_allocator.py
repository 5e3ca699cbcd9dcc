"""gpumemd.nccl_allocator in one process, and its examples."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import Crew
from test_registration import floats, shares_a_gpu

import gpumemd
from gpumemd import nccl_allocator
from gpumemd.nccl_allocator import create_nccl_mem_pool, nccl_mem

GPU = pytest.mark.gpu
MIB = 1 << 20
EXAMPLES = Path(__file__).parents[2] / "examples" / "nccl_allocator"


def daemons_pools():
    listing = subprocess.run(["gpumemctl", "pools", "--json"], capture_output=True, check=True)
    return {
        pool["name"].split("/")[-1]: int(pool.get("sizeBytes", 0))
        for pool in json.loads(listing.stdout).get("pools", [])
    }


def lies_in(pool, tensor):
    return any(
        0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
        for segment in pool.snapshot()
    )


def each_block_is_freed_by_its_own_allocator(_state):
    pool = create_nccl_mem_pool()
    slot = pool._slot
    with nccl_mem(pool):
        inside = floats(4, 1)
    outside = floats(4, 2)
    assert daemons_pools() == {pool.source.name: 20 * MIB}
    del inside, outside, pool
    gc.collect()
    assert (slot.statistics().allocations, slot.statistics().frees) == (1, 1)
    del slot
    torch.cuda.empty_cache()
    assert not daemons_pools()


def contexts_nest_and_repeat(_state):
    outer, inner = create_nccl_mem_pool(), create_nccl_mem_pool(symmetric=True)
    context = nccl_mem(outer)
    for _ in range(3):
        with context:
            with nccl_mem(inner, True, 0, None):
                assert lies_in(inner, floats(4, 0))
                with context, context:
                    assert lies_in(outer, floats(4, 0))
                assert lies_in(inner, floats(4, 0))
            with nccl_mem(inner, enabled=False):
                assert lies_in(outer, floats(4, 0))
        assert not lies_in(outer, floats(4, 0))
    assert (outer.statistics().allocations, inner.statistics().allocations) == (1, 1)
    for older_form in (nccl_mem(), nccl_mem(True), nccl_mem(enabled=True)):
        with older_form as shared:
            assert lies_in(shared, floats(4, 0))
    assert shared.statistics().allocations == 1
    with pytest.raises(ValueError, match="symmetric=True"):
        gpumemd.register_mem_pool(outer, symmetric=True)
    with pytest.raises(ValueError, match="give a GPU"):
        nccl_mem(outer, device="cpu")


def pools_can_be_made_without_end(_state):
    for _ in range(140):
        with nccl_mem(create_nccl_mem_pool()):
            floats(1, 0)


def pool_sleeps_with_its_tensors_and_graphs(_state):
    pool = create_nccl_mem_pool(symmetric=True)
    with nccl_mem(pool):
        kept, dropped = floats(16, 7), floats(32, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept += 1
    pool.source.sleep()
    del dropped
    with pytest.raises(gpumemd.Error, match="asleep"), nccl_mem(pool):
        pass
    pool.source.wake()
    graph.replay()
    assert kept.unique().tolist() == [8]


def bare_allocator_serves_a_mem_pool(_state):
    allocator = nccl_allocator.Allocator(caching=False)
    pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        assert floats(16, 1).sum().item() == 4 * MIB
    assert allocator.statistics().reserved_bytes == 18 * MIB
    del pool
    assert allocator.statistics().reserved_bytes == 0


def full_quota_is_an_out_of_memory_error_that_names_it(_state):
    gpu = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    subprocess.run(["gpumemctl", "quota", f"uid-{os.getuid()}", gpu, "1GiB"], check=True)
    pool = create_nccl_mem_pool()
    with pytest.raises(torch.cuda.OutOfMemoryError, match="quota"), nccl_mem(pool):
        floats(2048, 0)
    with nccl_mem(pool):
        assert floats(16, 1)[0].item() == 1


@GPU
def test_mem_pools_in_one_process(daemon):
    with Crew(1) as crew:
        crew.run(each_block_is_freed_by_its_own_allocator)
        crew.run(contexts_nest_and_repeat)
        crew.run(pools_can_be_made_without_end)
        crew.run(pool_sleeps_with_its_tensors_and_graphs)
        crew.run(bare_allocator_serves_a_mem_pool)
        crew.run(full_quota_is_an_out_of_memory_error_that_names_it)


def busy_stream_keeps_its_block(_state):
    torch.cuda.change_current_allocator(nccl_allocator.Allocator())
    side, result, source = torch.cuda.Stream(), floats(16, 0), floats(16, 1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        result.copy_(source)
    source.record_stream(side)
    del source
    floats(16, 2)
    side.synchronize()
    assert result.min().item() == result.max().item() == 1
    with pytest.raises(RuntimeError, match="out of memory"):
        floats(1 << 20, 0)


@GPU
def test_bare_allocator_as_the_only_one(daemon):
    with Crew(1) as crew:
        crew.run(busy_stream_keeps_its_block)


def run_example(name, *arguments, ranks=0):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(launcher if ranks else []), EXAMPLES / name, *arguments]
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "gpumemd cannot" not in done.stderr
    assert not daemons_pools()
    return done.stdout


LEAVES_ALL_BEHIND = """
import sys, time
sys.path.append(sys.argv[1])
import launch, torch
from gpumemd.nccl_allocator import create_nccl_mem_pool, nccl_mem

launch.start()
held = []
for symmetric in (False, True):
    with nccl_mem(create_nccl_mem_pool(symmetric)) as pool:
        own, gathered = (torch.ones(count << 24, device="cuda") for count in (1, 2))
    torch.distributed.all_gather_into_tensor(gathered, own)
    held += [pool, gathered]
print("gathered", held[1].sum().item() == held[3].sum().item() == 2 << 24)
time.sleep(2 * torch.distributed.get_rank())
"""


@GPU
def test_exit_is_clean_with_pools_tensors_and_group_alive_and_the_peer_gone(daemon, tmp_path):
    (tmp_path / "script.py").write_text(LEAVES_ALL_BEHIND)
    assert run_example(tmp_path / "script.py", EXAMPLES, ranks=2).count("True") == 2


@GPU
def test_example_of_an_all_reduce(daemon):
    said = run_example("all_reduce.py", ranks=2)
    assert "sum of 2 ranks: 3.0" in said
    assert ("window  symmetric" in said) == (shares_a_gpu() or torch.cuda.device_count() > 1)


@GPU
def test_example_of_ddp(daemon):
    said = run_example("ddp.py", ranks=2)
    assert "gradients in the pool: 100%" in said
    assert "same weights as without the pool: True" in said
    assert ("window  symmetric" in said) == (shares_a_gpu() or torch.cuda.device_count() > 1)


@GPU
def test_example_of_switching_allocators(daemon):
    said = run_example("switch_allocator.py")
    assert "inside the context: 1 of 1; outside: 0 of 1" in said
    assert "as the only allocator: the loss fell" in run_example("switch_allocator.py", "--all")


@GPU
def test_example_of_cache_reuse(daemon):
    """NVML counts the whole GPU, so nothing else may use it meanwhile."""
    lines = run_example("cache_reuse.py").splitlines()
    assert [round(int(line.split()[0]) / 400) for line in lines] == [3, 3, 3, 4, 0]


def test_init_keeps_the_users_setting(monkeypatch):
    monkeypatch.setenv("NCCL_NVLS_ENABLE", "0")
    monkeypatch.setenv("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "1")
    nccl_allocator.init()
    assert os.environ["NCCL_NVLS_ENABLE"] == "0"
    assert os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] == "0"


def test_disabled_context_needs_nothing_and_a_foreign_pool_is_refused():
    with nccl_mem(enabled=False), nccl_mem(False), nccl_mem(object(), False, "cpu", "group"):
        assert torch.ones(1).item() == 1
    with pytest.raises(ValueError, match="create_nccl_mem_pool"):
        nccl_mem(object())


def test_no_gpu_is_said_plainly(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(gpumemd.Error, match="no GPU here"):
        create_nccl_mem_pool()
