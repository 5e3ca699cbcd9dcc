"""A pool leaves its GPU, and comes back at the same addresses."""

import concurrent.futures
import random
import time

import pytest
from node_harness import FAKE_UUIDS, MIB, RefusedError, eventually


def state(node, pool="p"):
    return node.pools()[pool]["state"].removeprefix("POOL_STATE_")


def test_pool_wakes_with_its_bytes_at_its_addresses(node):
    writer = node.opener()
    writer.write("w", 7)
    writer(f"allocate {MIB}")
    address = writer("address w")
    writer("observe")
    writer("sleep")
    assert state(node) == "ASLEEP"
    assert node.charged_bytes(host=True) == 6 * MIB
    if node.kind != "host":
        assert node.charged_bytes() == 0
    if node.gpus:
        assert node.gpus.used_bytes() == 0
    with pytest.raises(RefusedError, match="is asleep"):
        writer("allocate 1")
    node.kill()
    node.start()
    writer("wake")
    assert (writer("address w"), writer("read w")) == (address, "7")
    assert writer.notes == ["map"] * 2 + ["unmap"] * 2 + ["map"] * 2
    assert node.held_segments() == (2, 2)


def test_discarded_pool_holds_no_memory_and_is_loaded_again(node):
    writer = node.opener(options="durable")
    writer.write("a", 7)
    writer("publish")
    writer("sleep discard")
    assert node.charged_bytes() == node.charged_bytes(host=True) == 0
    assert node.held_segments() == (0, 0)
    writer("wake")
    writer("fill a 8")
    writer("close")
    assert node.actor()(f"share p {node.device} value=9") == "loaded"


def test_sleep_without_consent_names_the_holder_and_stays_awake(node):
    writer = node.opener()
    writer.write("w", 7)
    reader = node.opener(options="read_only")
    with pytest.raises(RefusedError, match=f"DEADLINE_EXCEEDED.*{reader.pid}"):
        writer("sleep wait=0.2")
    assert (state(node), writer("asleep")) == ("AWAKE", "no")
    assert writer("read w") == reader("read w") == "7"


def test_holders_consent_at_safe_points_and_follow_the_wake(node):
    holders = [node.opener()]
    holders[0].write("w", 7)
    holders.append(node.opener(options="read_only"))
    node.start()
    for holder in holders:
        holder.send("work")
    node.ctl("sleep", "p")
    assert state(node) == "ASLEEP"
    if node.gpus:
        assert node.gpus.used_bytes() == 0
    node.ctl("wake", "p")
    eventually(lambda: not any(h.get("asleep") for h in node.pools()["p"]["holders"]))
    for holder in holders:
        holder.send("read w")
        assert (holder.result(), holder.result()) == ("", "7")


def test_wake_that_half_fits_leaves_the_pool_asleep_and_whole(fake_node):
    writer = fake_node.opener()
    writer.write("a", 1, size=40 * MIB)
    writer.write("b", 2, size=40 * MIB)
    writer("sleep")
    with fake_node.gpus.foreign_memory(200 * MIB):
        with pytest.raises(RefusedError, match=r"RESOURCE_EXHAUSTED.*stays asleep"):
            writer("wake")
        eventually(lambda: fake_node.gpus.used_bytes() == 200 * MIB)
        assert (state(fake_node), fake_node.charged_bytes()) == ("ASLEEP", 0)
    writer("wake")
    assert (writer("read a"), writer("read b")) == ("1", "2")


def test_sleep_counts_against_the_host_budget(fake_node):
    fake_node.start('host_budget = "2MiB"')
    writer = fake_node.opener()
    writer.write("w", 7)
    with pytest.raises(RefusedError, match="host budget"):
        writer("sleep")
    assert writer("read w") == "7"


def test_idle_pool_sleeps_and_wakes_when_opened(gpu_node):
    gpu_node.start('idle_sleep = "200ms"')
    held = gpu_node.opener("held", "durable")
    held.write("w", 1)
    writer = gpu_node.opener(options="durable")
    writer.write("w", 7)
    writer.kill()
    eventually(lambda: state(gpu_node) == "ASLEEP")
    assert state(gpu_node, "held") == "AWAKE"
    assert gpu_node.opener()("read w") == "7"


def test_only_a_pool_with_a_time_to_live_expires(host_node):
    host_node.opener("kept", "durable")("close")
    held = host_node.opener("held", "durable ttl=0.1")
    host_node.opener("brief", "durable ttl=0.1")("close")
    eventually(lambda: "brief" not in host_node.pools())
    assert set(host_node.pools()) == {"kept", "held"}
    held("close")
    eventually(lambda: set(host_node.pools()) == {"kept"})


def test_adopted_pool_is_this_process_own_again_after_a_wake(gpu_node):
    writer = gpu_node.opener(options="adopt")
    writer.write("w", 7)
    writer("sleep")
    writer("wake")
    assert (writer("imported w"), writer("read w")) == ("no", "7")
    writer("fill w 8")
    assert gpu_node.opener(options="read_only")("read w") == "8"


@pytest.mark.parametrize("victim", ["daemon", "client"])
def test_the_only_copy_survives_a_kill_during_sleep_or_wake(gpu_node, victim):
    rng = random.Random(1)
    writer = gpu_node.opener(options="durable")
    writer.write("a", 1, size=16 * MIB)
    writer.write("b", 2, size=16 * MIB)
    start = time.monotonic()
    writer("sleep")
    writer("wake")
    cycle = time.monotonic() - start
    for _ in range(4 if gpu_node.kind == "gpu" else 10):
        writer.send("sleep")
        writer.send("wake")
        time.sleep(rng.uniform(0, cycle))
        if victim == "daemon":
            gpu_node.kill()
            gpu_node.start()
            assert (writer.result(), writer.result()) == ("", "")
        else:
            writer.kill()
            writer = gpu_node.opener()
        assert (writer("read a"), writer("read b")) == ("1", "2")
    assert gpu_node.held_segments() == (2, 2)


def test_drain_empties_one_gpu_until_it_is_undone(fake_node):
    gpus = fake_node.gpus
    fake_node.start('spares = ["8MiB"]')
    writer = fake_node.opener(options="durable")
    writer.write("w", 7)
    other = fake_node.opener("other", CUDA_VISIBLE_DEVICES="1")
    other.write("w", 8)
    eventually(lambda: gpus.used_bytes() == 12 * MIB)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        draining = threads.submit(fake_node.ctl, "drain", FAKE_UUIDS[0])
        eventually(lambda: fake_node.status()["devices"][0].get("draining"))
        with pytest.raises(RefusedError, match="is drained"):
            writer("open new cuda:0")
        writer.kill()
        draining.result()
    fake_node.assert_gpu_is_let_go()
    assert (state(fake_node), other("read w")) == ("ASLEEP", "8")
    fake_node.start()
    fake_node.assert_gpu_is_let_go()
    with pytest.raises(RefusedError, match="is drained"):
        fake_node.opener()
    fake_node.ctl("drain", "--undo", FAKE_UUIDS[0])
    assert fake_node.opener()("read w") == "7"


def test_drain_gets_consent_for_each_pool_of_one_thread(fake_node):
    writer = fake_node.actor()
    for value, name in enumerate(["own", "a", "b"]):
        writer(f"open {name} cuda:0")
        writer.write("w", value)
        writer("keep")
        if name == "own":
            writer("sleep")
    writer.send("work all")
    fake_node.ctl("drain", "0")
    assert not fake_node.gpus.held_memory()
    fake_node.ctl("drain", "--undo", "0")
    for name in "ba":
        fake_node.ctl("wake", name)
    writer.send("read w")
    assert (writer.result(), writer.result()) == ("", "2")
    assert [state(fake_node, name) for name in ("own", "a", "b")] == ["ASLEEP", "AWAKE", "AWAKE"]
    writer("open a cuda:0")
    assert writer("read w") == "1"


@pytest.mark.parametrize("move", ["sleep", "wake"])
def test_takeover_does_not_wait_for_a_copy(fake_node, move):
    writer = fake_node.opener()
    writer.write("w", 7)
    if move == "wake":
        writer("sleep")
    stall = fake_node.gpus.directory / "stall"
    stall.touch()
    writer.send(move)
    eventually(stall.read_text)
    fake_node.start()
    assert state(fake_node) == ("AWAKE" if move == "sleep" else "ASLEEP")
    stall.unlink()
    writer.result()
    writer("wake")
    assert writer("read w") == "7"


def test_second_copy_counts_against_the_limit_on_segments(fake_node):
    fake_node.start(prefix=["prlimit", "--nofile=128"])
    writer = fake_node.opener()
    writer.write("a", 1)
    writer.write("b", 2)
    filler = fake_node.actor("open filler host")
    limit = fake_node.status()["node"]["segmentLimit"]
    for _ in range(limit - 3):
        filler(f"allocate {10 * MIB}")
    with pytest.raises(RefusedError, match=f"needs 2 more segments.*limit of {limit}"):
        writer("sleep")
    filler("trim")
    writer("sleep")
    writer("wake")
    assert (writer("read a"), writer("read b")) == ("1", "2")
