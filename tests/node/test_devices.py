"""Several GPUs, adoption, fabric handles, spares and the driver's faults."""

import contextlib
import itertools
import pathlib

import pytest
from node_harness import FAKE_UUIDS, MIB, RefusedError, eventually


@pytest.mark.parametrize("options", ["", "adopt"])
def test_pools_are_found_by_uuid_whatever_the_order(fake_node, options):
    writer = fake_node.actor(f"open p cuda:1 {options}", CUDA_VISIBLE_DEVICES="1,0")
    writer.write("w", 7)
    assert fake_node.pools()["p"]["device"] == FAKE_UUIDS[0]
    assert (fake_node.gpus.used_bytes(0), fake_node.gpus.used_bytes(1)) == (4 * MIB, 0)
    assert fake_node.actor("open p cuda:0 read_only")("read w") == "7"
    assert fake_node.actor(f"open p {FAKE_UUIDS[0]} read_only")("read w") == "7"
    with pytest.raises(RefusedError, match=f"lies on {FAKE_UUIDS[0]}"):
        fake_node.actor("open p cuda:0 read_only", CUDA_VISIBLE_DEVICES="1")


def test_a_jobs_pool_follows_its_writer_to_another_gpu(fake_node):
    first = fake_node.actor("open p cuda:0 durable job=j")
    first.write("w", 7)
    with pytest.raises(RefusedError, match="being written"):
        fake_node.actor("open p cuda:1 job=j")
    reader = fake_node.actor("open p cuda:0 read_only")
    first.kill()
    with pytest.raises(RefusedError, match="lies on"):
        fake_node.actor("open p cuda:1 job=j")
    reader("close")
    for refused in ("cuda:1", "host job=j"):
        with pytest.raises(RefusedError, match="lies on"):
            fake_node.actor(f"open p {refused}")

    second = fake_node.actor("open p cuda:0 job=j", CUDA_VISIBLE_DEVICES="1")
    assert second("read w") == "7"
    assert fake_node.pools()["p"]["device"] == FAKE_UUIDS[1]
    assert fake_node.held_segments() == (1, 1)


def test_neither_the_daemon_nor_an_attach_makes_a_context(fake_node):
    writer = fake_node.actor("open p cuda:1")
    writer.write("w", 7)
    assert fake_node.actor("open p cuda:1 read_only").exit() == 0
    contexts = [path.name for path in fake_node.gpus.directory.glob("context-*")]
    assert contexts == [f"context-{writer.pid}"]


def test_rehoming_keeps_bytes_and_addresses(gpu_node):
    first = gpu_node.opener(options="durable adopt")
    first.write("w", 7)
    assert first("imported w") == "no"
    first.kill()
    second = gpu_node.opener()
    address = second("address w")
    reader = gpu_node.opener(options="read_only")
    with pytest.raises(RefusedError, match="has readers"):
        second("rehome")
    assert second("imported w") == "yes"
    reader("close")
    second("rehome")
    assert [second(f"{verb} w") for verb in ("imported", "address", "read")] == [
        "no",
        address,
        "7",
    ]
    second("fill w 8")
    second.kill()
    assert gpu_node.opener()("read w") == "8"
    assert gpu_node.held_segments() == (1, 1)


@pytest.mark.parametrize("options", ["", "adopt"])
def test_full_gpu_is_a_clear_error_that_leaks_nothing(gpu_node, options):
    total = int(gpu_node.status()["devices"][0]["totalBytes"])
    writer = gpu_node.opener(options=options)
    with contextlib.ExitStack() as stack:
        if gpu_node.gpus:
            stack.enter_context(gpu_node.gpus.foreign_memory(8 * MIB))
        with pytest.raises(RefusedError, match=r"RESOURCE_EXHAUSTED.*nvidia-smi"):
            writer(f"create w {total - 4 * MIB}")
    assert gpu_node.charged_bytes() == 0
    writer.write("w", 7)


def test_fabric_handles_are_used_where_they_work(fake_node):
    imex = fake_node.gpus.directory / "imex"
    imex.touch()
    fake_node.start()
    writer = fake_node.opener(options="durable")
    writer.write("w", 7)
    assert fake_node.opener(options="read_only")("read w") == "7"
    assert imex.stat().st_size == 2
    assert fake_node.opener(options="read_only", FAKE_OUTSIDE_IMEX="1")("read w") == "7"
    writer(f"allocate {MIB}")
    writer("trim")
    eventually(lambda: fake_node.gpus.used_bytes() == 4 * MIB)
    # The exporter is gone, and the descriptor takes over.
    fake_node.start()
    assert fake_node.opener(options="read_only")("read w") == "7"
    assert imex.stat().st_size == 3


def test_spares_are_refilled_and_yield_to_a_full_gpu(fake_node):
    gpus = fake_node.gpus
    fake_node.start('spares = ["32MiB"]')
    eventually(lambda: gpus.used_bytes() == 32 * MIB)
    [spare] = (path for path in gpus.held_memory() if "anchor" not in path.name)
    writer = fake_node.opener()
    writer(f"allocate {32 * MIB}")
    assert spare.name in pathlib.Path(f"/proc/{writer.pid}/maps").read_text()
    eventually(lambda: gpus.used_bytes() == 64 * MIB)
    assert fake_node.charged_bytes() == 32 * MIB
    writer(f"allocate {200 * MIB}")


@pytest.mark.parametrize(
    "step", ["create x 3000000", "allocate 1000", "sleep", "wake", "rehome", "adopt"]
)
def test_failing_each_driver_call_in_turn_loses_and_leaks_nothing(fake_node, step):
    gpus = fake_node.gpus
    actor = fake_node.actor(CUDA_VISIBLE_DEVICES="0")
    for call in itertools.count(1):
        actor("open p cuda:0" + (" adopt" if step == "adopt" else ""))
        actor.write("w", 7, size=2 * MIB)
        if step == "wake":
            actor("sleep")
        gpus.fail_call(call)
        with contextlib.suppress(RefusedError):
            actor("create x 3000000" if step == "adopt" else step)
        fired = gpus.fault_fired()
        gpus.fail_call(0)

        actor("wake")
        actor("trim")
        assert actor("read w") == "7", f"call {call}"
        created = actor("list") == "w,x"
        assert not created or actor("read x") == "0", f"call {call}"
        wanted = (6 if created else 2) * MIB
        assert fake_node.charged_bytes() == wanted, f"call {call}"
        eventually(lambda wanted=wanted: gpus.used_bytes() == wanted)
        actor("close")
        if not fired:
            assert call > 3, "no fault was injected"
            break
    assert fake_node.held_segments() == (0, 0)
