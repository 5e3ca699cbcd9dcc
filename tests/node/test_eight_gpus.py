"""Peers and ordinals on a node with eight fake GPUs."""

import os
import subprocess

import pytest
from node_harness import FAKE_UUIDS, MIB, FakeGpus, RefusedError


def contexts(gpus, process):
    """The GPUs on which the process has made a context."""
    path = gpus.directory / f"context-{process.pid}"
    return {int(gpu) for gpu in path.read_text()} if path.exists() else set()


@pytest.mark.parametrize("options", ["", "adopt"])
def test_each_gpu_serves_whatever_its_ordinal(eight_gpu_node, options):
    node = eight_gpu_node
    writer = node.actor(CUDA_VISIBLE_DEVICES="7,6,5,4,3,2,1,0")
    for gpu in range(8):
        writer(f"open p{gpu} cuda:{7 - gpu} {options}")
        writer.write("w", gpu + 1)
        writer("keep")
    assert [node.gpus.used_bytes(gpu) for gpu in range(8)] == [4 * MIB] * 8
    assert [node.pools()[f"p{gpu}"]["device"] for gpu in range(8)] == FAKE_UUIDS
    reader = node.actor()
    for gpu in range(8):
        reader(f"open p{gpu} cuda:{gpu} read_only")
        assert reader("read w") == str(gpu + 1)


@pytest.mark.parametrize("options", ["", "adopt"])
def test_every_peer_can_use_a_pool_through_sleep_and_rehoming(eight_gpu_node, options):
    writer = eight_gpu_node.opener(options=options)
    writer.write("w", 7)
    for step in ("sleep", "wake", "rehome"):
        writer(step)
    assert contexts(eight_gpu_node.gpus, writer) == {5}
    for step in ("sleep", "rehome"):
        writer(step)
        writer("wake")
        for peer in range(8):
            writer(f"fill w {peer} from=cuda:{peer}")
            assert writer(f"read w from=cuda:{7 - peer}") == str(peer)


def test_reader_makes_no_context_and_its_peers_cannot_write(eight_gpu_node):
    eight_gpu_node.opener().write("w", 7)
    reader = eight_gpu_node.opener(options="read_only")
    reader("address w")
    assert not contexts(eight_gpu_node.gpus, reader)
    assert reader("read w from=cuda:2") == "7"
    loader = eight_gpu_node.actor("share q cuda:5 value=3 adopt")
    for actor, tensor in ((reader, "w"), (loader, "a")):
        with pytest.raises(RefusedError, match="ILLEGAL_ADDRESS"):
            actor(f"fill {tensor} 1 from=cuda:2")


def test_gpus_that_cannot_reach_a_pool_cost_the_others_nothing(eight_gpu_node, capfd):
    for state in ("apart-1", "crowded-3"):
        (eight_gpu_node.gpus.directory / state).touch()
    writer = eight_gpu_node.opener()
    writer.write("w", 7)
    writer.write("x", 8, 64 * MIB)
    assert writer("read w from=cuda:6") == "7"
    for gpu in (1, 3):
        with pytest.raises(RefusedError, match="ILLEGAL_ADDRESS"):
            writer(f"read w from=cuda:{gpu}")
    [said] = capfd.readouterr().err.splitlines()
    assert "cannot give cuda:3 access to a segment on cuda:5" in said


def test_drain_and_vacate_touch_one_gpu_of_eight(eight_gpu_node):
    node = eight_gpu_node
    for gpu in (0, 5, 7):
        writer = node.actor(f"open p{gpu} cuda:0 durable", CUDA_VISIBLE_DEVICES=str(gpu))
        writer.write("w", gpu)
        writer.exit()
    node.ctl("drain", "5")
    node.assert_gpu_is_let_go()
    node.ctl("vacate", "7")
    assert [node.gpus.used_bytes(gpu) for gpu in (0, 5, 7)] == [4 * MIB, 0, 0]
    node.ctl("drain", "--undo", "5")
    assert [node.actor(f"open p{gpu} cuda:{gpu}")("read w") for gpu in (5, 7)] == ["5", "7"]


def test_resume_and_snapshots_touch_only_the_gpus_that_they_are_given(bin_dir, tmp_path):
    if not (bin_dir / "sixth_gpu_test").exists():
        pytest.skip("its program needs a build with CUDA, and is not in the GPU bundle")
    gpus = FakeGpus(tmp_path / "dev", bin_dir, count=8)
    environment = os.environ | gpus.environment | {"CUDA_VISIBLE_DEVICES": "7,6,5,4,3,1,2,0"}
    with subprocess.Popen([bin_dir / "sixth_gpu_test"], env=environment) as program:
        assert program.wait() == 0
    assert contexts(gpus, program) == {1, 5}  # Its cuda:5 and its cuda:2.
