"""Pools and leases outlive the daemon."""

import os
import pathlib
import signal
import subprocess

import pytest
from node_harness import MIB, RefusedError, eventually, kill_and_wait


def restart(node, how):
    if how == "kill":
        node.kill()
    elif how == "terminate":
        node.daemon.terminate()
        assert node.daemon.wait() == 0
        node.daemon = None
    node.start()


@pytest.mark.parametrize("how", ["kill", "terminate", "takeover"])
def test_new_daemon_has_every_pool_and_lease(node, how):
    idle = node.opener("idle", "durable adopt")
    idle.write("w", 1)
    idle("close")
    writer = node.opener("busy")
    writer.write("w", 2)
    writer(f"allocate {MIB}")
    before = node.pools()
    restart(node, how)
    assert node.pools() == before
    assert node.held_segments() == (3, 3)
    with pytest.raises(RefusedError, match="is being written"):
        node.opener("busy")
    writer.write("x", 3)
    assert node.opener("busy", "read_only")("read x") == "3"
    assert node.opener("idle")("read w") == "1"


@pytest.mark.parametrize("command", ["open q host", "create x 3000000"])
def test_client_of_a_stopped_daemon_says_so_and_goes_on(host_node, capfd, command):
    writer = host_node.opener()
    pid = host_node.daemon.pid
    host_node.daemon.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: "State:\tT" in pathlib.Path(f"/proc/{pid}/status").read_text())
        writer.send(command)
        said = eventually(lambda: capfd.readouterr().err)
    finally:
        host_node.daemon.send_signal(signal.SIGCONT)
    assert f"process {pid}, is stopped; continue it with `kill -CONT {pid}`" in said
    writer.result()


def test_client_computes_on_and_its_call_waits_for_the_daemon(node):
    writer = node.opener()
    writer.write("w", 1)
    writer("allocate 1000")
    node.kill()
    writer("fill w 2")
    writer("allocate 1000")
    writer.send(f"create x {8 * MIB}")
    node.start()
    writer.result()
    assert (writer("read w"), writer("read x")) == ("2", "0")


def test_client_that_died_meanwhile_loses_its_lease(node):
    durable = node.opener("durable", "durable")
    durable.write("w", 1)
    durable(f"allocate {MIB}")
    ephemeral = node.opener("ephemeral")
    ephemeral.write("w", 2)
    node.kill()
    durable.kill()
    ephemeral.kill()
    node.start()
    assert list(node.pools()) == ["durable"]
    assert node.held_segments() == (1, 1)
    assert node.opener("durable")("read w") == "1"


def test_pool_closed_while_the_daemon_was_down_is_released(host_node):
    writer = host_node.opener()
    writer.write("w", 1)
    host_node.kill()
    writer("close")
    host_node.start()
    eventually(lambda: not host_node.pools())


def test_daemon_refills_a_new_keeper(node):
    node.opener(options="durable").write("w", 1)
    keeper = node.keeper_pid()
    kill_and_wait(keeper)
    eventually(lambda: node.keeper_pid() not in (0, keeper))
    restart(node, "kill")
    assert node.opener(options="read_only")("read w") == "1"


def test_death_of_both_is_reported_and_the_node_serves_on(node):
    writer = node.opener(options="durable")
    writer.write("w", 1)
    keeper = node.keeper_pid()
    node.kill()
    kill_and_wait(keeper)
    node.start()
    assert node.status()["node"]["lostPools"] == [f"tenants/uid-{os.getuid()}/pools/p"]
    assert node.charged_bytes() == 0
    assert writer("read w") == "1"
    with pytest.raises(RefusedError, match="no longer knows this lease"):
        writer(f"create x {8 * MIB}")
    assert node.opener()("list") == ""


def test_keeper_that_runs_by_itself_is_used(host_node):
    host_node.stop()
    command = [host_node.bin_dir / "gpumemd", "--keeper"]
    with subprocess.Popen(command, env=host_node.environment) as keeper:
        try:
            eventually((host_node.directory / "keeper.sock").exists)
            host_node.start()
            assert host_node.keeper_pid() == keeper.pid
            host_node.opener(options="durable").write("w", 1)
            restart(host_node, "kill")
            assert host_node.opener(options="read_only")("read w") == "1"
        finally:
            keeper.kill()


def test_keeper_stays_in_use_when_systemd_offers_its_store(host_node):
    host_node.opener(options="durable").write("w", 1)
    host_node.environment |= {"FDSTORE": "1000", "NOTIFY_SOCKET": str(host_node.root / "notify")}
    restart(host_node, "terminate")
    assert host_node.opener(options="read_only")("read w") == "1"


def test_damaged_ledger_without_memory_is_set_aside(host_node):
    host_node.stop()
    (host_node.directory / "ledger.db").write_bytes(b"junk" * 4096)
    host_node.start()
    assert (host_node.directory / "ledger.db.damaged").exists()
    host_node.opener().write("w", 1)


def test_segments_are_capped_below_the_descriptor_limit(host_node):
    host_node.start(prefix=["prlimit", "--nofile=200"])
    writer = host_node.opener(options="durable")
    limit = host_node.status()["node"]["segmentLimit"]
    assert 100 < limit <= 150
    for _ in range(2 * limit):
        writer(f"allocate {MIB}")
    with pytest.raises(RefusedError, match=f"limit of {limit} segments"):
        writer(f"allocate {MIB}")
    host_node.start(prefix=["prlimit", "--nofile=200"])
    assert host_node.held_segments() == (limit, limit)


def test_daemon_survives_its_gpu_agent(gpu_node):
    writer = gpu_node.opener()
    writer.write("w", 1)
    agents = subprocess.check_output(["pgrep", "-P", str(gpu_node.daemon.pid), "-f", "role agent"])
    for agent in agents.split():
        kill_and_wait(int(agent))
    writer.write("x", 2)
    assert writer("read w") == "1"
