import concurrent.futures
import json
import subprocess

import pytest
import torch

import gpumemd


def control(bin_dir, *arguments):
    return subprocess.check_output([bin_dir / "gpumemctl", *arguments], text=True)


def test_staged_tensors_appear_when_published(daemon, device):
    writer = gpumemd.open_pool("p", device, staged=True)
    reader = gpumemd.open_pool("p", device, read_only=True)
    made = writer.tensors({"a": ((2,), torch.int32), "b": ((), "float32")})
    made["a"].fill_(3)
    assert reader.tensors() == {}
    with pytest.raises(gpumemd.Error, match="at version 0, not yet 1"):
        reader.wait_for_version(1, timeout=0.01)
    writer.publish()
    assert reader.wait_for_version(1) == 1
    assert {name: t.tolist() for name, t in reader.tensors().items()} == {"a": [3, 3], "b": 0}


@pytest.mark.gpu
def test_publishing_waits_for_a_busy_stream(daemon):
    writer = gpumemd.open_pool("p", "cuda", staged=True)
    tensor, values = writer.tensor("x", 2, torch.int64), torch.tensor([1, 2], device="cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        tensor.copy_(values)
    assert not stream.query()
    writer.publish()
    assert stream.query()
    assert gpumemd.open_pool("p", "cuda", read_only=True).tensor("x").tolist() == [1, 2]


def test_failed_load_leaves_the_next_one_an_empty_pool(daemon, device):
    def fail(pool):
        pool.tensor("half", 1)
        raise OSError("no such file")

    with pytest.raises(OSError, match="no such file"):
        gpumemd.open_shared("p", device, fail, durable=True)
    pool = gpumemd.open_shared("p", device, lambda pool: pool.tensor("w", 1).fill_(5))
    assert (pool.read_only, pool.names(), pool.tensor("w").item()) == (True, ["w"], 5)
    assert gpumemd.open_shared("p", device, fail).names() == ["w"]


def test_settings_reach_the_daemon(daemon, bin_dir):
    with gpumemd.open_pool("p", "host", labels={"job": "7"}, shared_with="team", ttl=90):
        [pool] = json.loads(control(bin_dir, "pools", "--json"))["pools"]
    assert (pool["labels"], pool["sharedWith"], pool["ttl"]) == ({"job": "7"}, ["team"], "90s")
    with pytest.raises(gpumemd.InvalidArgumentError, match="time-to-live"):
        gpumemd.open_pool("p", "host", ttl=0)


def test_safe_point_consents_to_an_operators_sleep(daemon, bin_dir, device):
    pool = gpumemd.open_pool("p", device)
    tensor = pool.tensor("w", 4).fill_(2)

    def operate():
        control(bin_dir, "sleep", "p")
        asleep = pool.asleep
        control(bin_dir, "wake", "p")
        return asleep

    with concurrent.futures.ThreadPoolExecutor() as threads:
        operator = threads.submit(operate)
        while not operator.done():
            pool.safe_point()
    assert operator.result()
    assert (pool.asleep, tensor.sum().item()) == (False, 8)


@pytest.mark.gpu
def test_sleep_frees_the_gpu_and_a_cuda_graph_survives_it(daemon):
    pool = gpumemd.open_pool("p", "cuda")
    tensor = pool.tensor("w", 1 << 28)
    graph = torch.cuda.CUDAGraph()
    tensor.add_(1)
    with torch.cuda.graph(graph):
        tensor.add_(1)
    free = torch.cuda.mem_get_info()[0]
    torch.cuda._sleep(200_000_000)
    graph.replay()
    pool.sleep()
    assert torch.cuda.mem_get_info()[0] - free >= tensor.nbytes - (16 << 20)
    pool.wake()
    graph.replay()
    assert tensor.min().item() == tensor.max().item() == 3


def test_one_safe_point_consents_for_every_pool(daemon, bin_dir):
    pools = [gpumemd.open_pool(name, "cpu") for name in "ab"]
    tensors = [pool.tensor("w", 4).fill_(7) for pool in pools]
    script = '"$0" sleep a && "$0" sleep b && "$0" wake a && "$0" wake b'
    with subprocess.Popen(["sh", "-c", script, bin_dir / "gpumemctl"]) as operator:
        while operator.poll() is None:
            gpumemd.pool.safe_point()
    assert operator.returncode == 0
    assert [tensor.tolist() for tensor in tensors] == [[7] * 4] * 2
