"""A lease follows its process, and nothing else."""

import os
import signal
import subprocess

import pytest
from node_harness import MIB, RefusedError, eventually, kill_and_wait, open_files


def test_durable_pool_outlives_its_killed_writer(node):
    writer = node.opener(options="durable")
    writer(f"create w {3 * MIB}")
    assert writer("read w") == "0"
    writer("fill w 7")
    writer(f"allocate {30 * MIB}")
    writer.kill()
    assert node.opener()("read w") == "7"
    assert node.charged_bytes() == 4 * MIB


def test_ephemeral_pool_goes_with_its_last_lease(node):
    writer = node.opener()
    writer.write("w", 7)
    reader = node.opener(options="read_only")
    writer.kill()
    assert reader("read w") == "7"
    assert reader.exit() == 0
    eventually(lambda: not node.pools())
    assert node.charged_bytes() == 0
    assert node.held_segments() == (0, 0)


def test_second_writer_is_refused_and_told_who_writes(node):
    writer = node.opener()
    with pytest.raises(RefusedError, match=f"FAILED_PRECONDITION.*{writer.pid}"):
        node.opener()


def test_stopped_writer_keeps_its_lease(host_node):
    writer = host_node.opener()
    os.kill(writer.pid, signal.SIGSTOP)
    with pytest.raises(RefusedError, match="is being written"):
        host_node.opener(options="wait=0.3")


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGSEGV])
def test_writer_without_a_wait_follows_one_that_is_dying(node, death):
    writer = node.opener(options="durable")
    writer.write("w", 7, size=64 * MIB)
    successor = node.actor("connect", "gpus")
    os.kill(writer.pid, death)
    successor(f"open p {node.device}")
    assert successor("read w") == "7"


def test_standby_takes_over(node):
    writer = node.opener(options="durable")
    writer.write("w", 7)
    standby = node.actor()
    standby.send(f"open p {node.device} wait=inf")
    standby.await_note(f"process {writer.pid}")
    writer.kill()
    standby.result()
    assert standby("read w") == "7"


def test_standby_gets_a_new_pool_if_the_writer_deletes_it(host_node):
    writer = host_node.opener(options="durable")
    writer.write("w", 7)
    standby = host_node.actor()
    standby.send("open p host wait=inf")
    standby.await_note("is being written")
    writer("delete")
    standby.result()
    assert standby("list") == ""
    assert writer("read w") == "7"


def test_forked_child_is_refused_and_releases_nothing(node):
    writer = node.opener()
    writer.write("w", 7)
    writer("allocate 100")
    assert writer("fork exit") == "0"
    assert len(node.pools()["p"]["holders"]) == 1
    writer.write("x", 8)
    assert writer("read w") == "7"


def test_forked_child_holds_neither_our_descriptors_nor_the_lease(node):
    writer = node.opener(options="durable")
    writer.write("w", 7)
    child = int(writer("fork stay"))
    node.strays.append(child)

    def sockets(pid):
        return sum(target.startswith("socket:") for target in open_files(pid))

    assert any("nvidia" in target for target in open_files(writer.pid)) == (node.kind != "host")
    eventually(lambda: not any("nvidia" in target for target in open_files(child)))
    eventually(lambda: sockets(child) == sockets(writer.pid) - 2)
    writer.kill()
    assert node.opener()("read w") == "7"


def test_host_memory_stays_charged_while_a_forked_child_maps_it(host_node):
    host_node.start("defaults.quota.host = '6MiB'")
    writer = host_node.opener()
    writer.write("w", 7)
    child = int(writer("fork stay"))
    host_node.strays.append(child)
    writer.kill()
    eventually(lambda: not host_node.pools())
    assert host_node.charged_bytes() == 4 * MIB
    successor = host_node.opener()
    with pytest.raises(RefusedError, match="4 MiB is in use"):
        successor.write("w", 8)
    kill_and_wait(child)
    successor.write("w", 8)
    assert host_node.held_segments() == (1, 1)


@pytest.mark.parametrize("restart", [False, True])
def test_successor_waits_for_a_child_that_holds_the_driver(gpu_node, restart):
    writer = gpu_node.actor("gpus")
    child = int(writer("fork unseen"))
    gpu_node.strays.append(child)
    writer("open p cuda:0 durable")
    writer.write("w", 7)
    writer.kill()
    if restart:
        gpu_node.kill()
        gpu_node.start()
    successor = gpu_node.actor()
    successor.send("open p cuda:0")
    assert f"process {child}" in successor.await_note("forked from it")
    kill_and_wait(child)
    successor.result()
    assert successor("read w") == "7"


def test_process_exits_cleanly_with_its_pool_open(node):
    writer = node.opener(options="durable adopt")
    writer.write("w", 7)
    writer("allocate 100")
    assert writer.exit() == 0
    assert node.opener()("read w") == "7"


def test_lease_follows_a_process_in_another_pid_namespace(host_node):
    isolate = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*isolate, "true"], check=False).returncode != 0:
        pytest.skip("needs the right to make a pid namespace")
    # Neither sees the other, as between two containers.
    host_node.stop()
    host_node.start(prefix=isolate)
    writer = host_node.actor("open p host durable", prefix=isolate)
    writer.write("w", 7)
    with pytest.raises(RefusedError, match="another pid namespace"):
        host_node.opener()
    writer.kill()
    assert host_node.opener(options="wait=30")("read w") == "7"
