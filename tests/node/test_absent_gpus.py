"""What becomes of pools whose GPU a daemon does not serve: takeover, expiry, and another GPU."""

import datetime as dt
import signal

import pytest
from admin_harness import events, job_pool, refused, report_safe_step, run
from node_harness import FAKE_UUIDS, MIB, eventually


def leave_job(node, safe_step=None, options=""):
    """Leaves the job j, whose live pool lies on the node's GPU."""
    live = node.actor(f"{job_pool('j', ranks=1, device=node.device)} {options}")
    live.write("w", 7)
    copies = node.actor(job_pool("j", 0, "copies", ranks=1))
    copies.write("copy", 6)
    if safe_step is not None:
        report_safe_step(copies, safe_step)
    live.exit()
    copies.exit()


def restart_with(node, state):
    """Returns the file that keeps the fake driver in that state."""
    node.kill()
    file = node.gpus.directory / state
    file.touch()
    node.environment.pop("CUDA_VISIBLE_DEVICES", None)
    node.start()
    return file


def restart_rank_on_first_gpu(node):
    return node.actor(job_pool("j", ranks=1, device="cuda:0"), CUDA_VISIBLE_DEVICES="0")


def outlast(node, seconds):
    """Returns once a pool with that time-to-live has expired."""
    node.actor(f"open clock host durable ttl={seconds}", "close")
    eventually(lambda: "clock" not in node.pools())


@pytest.mark.parametrize(
    ("visible", "asleep"), [("", False), ("0,1,2,3,4,6,7", False), ("0,1,2,3,4,6,7", True)]
)
def test_takeover_that_would_drop_a_gpu_with_a_pool_is_refused(eight_gpu_node, visible, asleep):
    node = eight_gpu_node
    leave_job(node)
    if asleep:
        node.ctl("sleep", "j")
    done = run(node, "gpumemd", "--takeover", prefix=["env", f"CUDA_VISIBLE_DEVICES={visible}"])
    assert done.returncode == 1
    for words in (f"serves {FAKE_UUIDS[5]}, where pool 'j' lies", "its container", "SIGTERM"):
        assert words in done.stderr
    assert node.status()["node"]["pid"] == node.daemon.pid
    assert node.opener("j")("read w") == "7"


def test_takeover_may_drop_only_a_gpu_without_pools(eight_gpu_node):
    node = eight_gpu_node
    leave_job(node)
    del node.environment["CUDA_VISIBLE_DEVICES"]
    (node.gpus.directory / "faulty-7").touch()
    node.start()
    assert len(node.status()["node"]["unservedGpus"]) == 1
    (node.gpus.directory / "mig-5").touch()
    with refused(f"({FAKE_UUIDS[5]}) is in MIG mode"):
        node.ctl("up", "--takeover")
    assert node.status()["node"]["pid"] == node.daemon.pid


def test_takeover_from_a_daemon_that_does_not_answer_is_refused(fake_node):
    fake_node.daemon.send_signal(signal.SIGSTOP)
    try:
        done = run(fake_node, "gpumemd", "--takeover")
    finally:
        fake_node.daemon.send_signal(signal.SIGCONT)
    assert done.returncode == 1
    assert "does not say which GPUs it serves" in done.stderr
    assert fake_node.status()["node"]["pid"] == fake_node.daemon.pid


@pytest.mark.parametrize(
    ("state", "restart"), [("not-ready", False), ("not-ready", True), ("faulty-0", True)]
)
def test_job_is_idle_only_from_when_its_gpu_is_back(fake_node, state, restart):
    node = fake_node
    leave_job(node)
    absence = restart_with(node, state)
    node.actor(job_pool("j", 0, "cpu", ranks=1) + " ttl=1", "close")
    outlast(node, 1.1)
    assert sorted(node.pools()) == ["j", "j.copies", "j.cpu"]
    assert "waits for its GPU" in node.ctl("pools")
    holder = node.actor(job_pool("j", 0, "copies", ranks=1))
    before = dt.datetime.now(dt.UTC)
    absence.unlink()
    if restart:
        node.kill()
        node.start()
    idle_since = eventually(lambda: node.pools()["j"].get("idleTime"))
    assert dt.datetime.fromisoformat(idle_since) >= before
    holder("close")
    eventually(lambda: not node.pools())


@pytest.mark.parametrize("state", ["faulty-5", "mig-5"])
def test_rank_with_a_safe_step_leaves_a_gpu_that_is_not_served(eight_gpu_node, state):
    node = eight_gpu_node
    leave_job(node, safe_step=5, options="ttl=3600")
    restart_with(node, state)
    rank = restart_rank_on_first_gpu(node)
    live = node.pools()["j"]
    assert (live["device"], live["ttl"]) == (FAKE_UUIDS[0], "3600s")
    assert not int(live.get("tensorCount", 0))
    [event] = events(node, "POOL_REPLACED")
    assert FAKE_UUIDS[5] in event["message"]
    assert "safe step is 5" in event["message"]
    eventually(lambda: not node.gpus.held_memory(5))
    assert node.actor(job_pool("j", 0, "copies", ranks=1))("read copy") == "6"
    rank.write("w", 6)
    rank.exit()
    node.start()
    assert node.charged_bytes() == 4 * MIB
    assert restart_rank_on_first_gpu(node)("read w") == "6"


@pytest.mark.parametrize(("safe_step", "remedy"), [(None, "delete j`"), (5, "wake j.copies`")])
def test_stranded_pool_stays_whole_without_a_known_safe_step(eight_gpu_node, safe_step, remedy):
    node = eight_gpu_node
    leave_job(node, safe_step)
    if safe_step:
        node.ctl("sleep", "j.copies")
    mig = restart_with(node, "mig-5")
    for words in ("no known safe step", "is in MIG mode", "restart the daemon", remedy):
        with refused(words):
            restart_rank_on_first_gpu(node)
    mig.unlink()
    node.start()
    assert restart_rank_on_first_gpu(node)("read w") == "7"


def test_pool_that_is_asleep_or_empty_needs_no_safe_step_to_leave(eight_gpu_node):
    node = eight_gpu_node
    leave_job(node)
    node.ctl("sleep", "j")
    node.actor(job_pool("k", device=node.device)).exit()
    restart_with(node, "faulty-5")
    assert restart_rank_on_first_gpu(node)("read w") == "7"
    node.actor(job_pool("k", device="cuda:0"))
    assert {node.pools()[name]["device"] for name in "jk"} == {FAKE_UUIDS[0]}
