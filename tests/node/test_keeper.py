"""A standalone keeper takes over from another, and the daemon follows."""

import socket
import subprocess

import pytest
from node_harness import MIB, PATIENCE, eventually, open_files

# A keeper.Request with VERB_DISCONNECT_OTHERS.
DISCONNECT_OTHERS = b"\x08\x05"


@pytest.fixture
def start_keeper(host_node):
    keepers = []

    def start(*flags, prefix=()):
        command = [*prefix, host_node.bin_dir / "gpumemd", "--keeper", *flags]
        options = {"env": host_node.environment, "stderr": subprocess.PIPE, "text": True}
        keepers.append(subprocess.Popen(command, **options))
        return keepers[-1], keepers[-1].stderr.readline()

    yield start
    for keeper in keepers:
        keeper.kill()
        keeper.communicate()


def check_keeper(node):
    command = [node.bin_dir / "gpumemd", "--check-keeper"]
    return subprocess.run(command, env=node.environment, capture_output=True, check=False)


def segments_in(keeper):
    return sum("memfd:gpumemd" in name for name in open_files(keeper.pid))


def test_keeper_takes_over_only_when_told_to(host_node, start_keeper):
    host_node.opener(options="durable").write("w", 1)
    keeper, said = start_keeper()
    assert (keeper.wait(PATIENCE), "--takeover" in said) == (1, True)
    assert b"that a daemon started" in check_keeper(host_node).stderr
    first, _ = start_keeper("--takeover")
    assert check_keeper(host_node).returncode == 0
    second, _ = start_keeper("--takeover")
    assert first.wait(PATIENCE) == 0
    eventually(lambda: host_node.keeper_pid() == second.pid)
    host_node.kill()
    host_node.start()
    assert host_node.opener(options="read_only")("read w") == "1"


def test_segment_freed_during_a_takeover_does_not_stay_in_the_new_keeper(host_node, start_keeper):
    writer = host_node.opener()
    for _ in range(5):
        writer(f"allocate {20 * MIB}")
        keeper, _ = start_keeper("--takeover")
        assert segments_in(keeper) == 1
        writer("trim")
        assert segments_in(keeper) == 0


def test_keeper_outlives_a_successor_that_dies(host_node):
    writer = host_node.opener(options="durable")
    writer.write("w", 1)
    keeper = host_node.keeper_pid()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as successor:
        successor.connect(str(host_node.directory / "keeper.sock"))
        successor.send(DISCONNECT_OTHERS)
        assert successor.recv(64)
    writer.write("x", 2)
    assert "KEEPER_REPLACED" in host_node.log()
    assert host_node.keeper_pid() == keeper
    assert host_node.held_segments() == (2, 2)


def test_successor_without_room_leaves_the_keeper_be(host_node, start_keeper):
    writer = host_node.opener(options="durable")
    for _ in range(600):
        writer(f"allocate {MIB}")
    assert host_node.held_segments() == (300, 300)
    old = host_node.keeper_pid()
    keeper, said = start_keeper("--takeover", prefix=["prlimit", "--nofile=100"])
    assert (keeper.wait(PATIENCE), "ulimit -n" in said) == (1, True)
    assert host_node.keeper_pid() == old
    keeper, _ = start_keeper("--takeover")
    assert segments_in(keeper) == 300


def test_shutdown_empties_a_standalone_keeper_and_leaves_it_running(host_node, start_keeper):
    host_node.opener(options="durable").write("w", 1)
    keeper, _ = start_keeper("--takeover")
    host_node.stop()
    assert check_keeper(host_node).returncode == 0
    assert segments_in(keeper) == 0
