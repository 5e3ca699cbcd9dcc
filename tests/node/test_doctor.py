"""`gpumemctl doctor` with and without a daemon, and what GPU errors do to pools."""

import os
import subprocess

import pytest
from admin_harness import checks, events, raise_gpu_error
from node_harness import FAKE_UUIDS, eventually, kill_and_wait

OK, WARNING, FAILED = (f"VERDICT_{name}" for name in ("OK", "WARNING", "FAILED"))


def says(check, verdict, finding, remedy):
    assert check["verdict"] == verdict, check
    assert finding in check["finding"], check
    assert remedy in check["remedy"], check


def filled(node, name, device="cuda:0"):
    writer = node.actor(f"open {name} {device} durable")
    writer.write("w", 1)
    writer.exit()


def suspects(node):
    return {name: pool["suspect"] for name, pool in node.pools().items() if pool["suspect"]}


def test_gpu_passes_with_and_without_a_daemon(gpu_node):
    running = checks(gpu_node)
    assert "gpus" not in running, "NVML and CUDA list different GPUs"
    gpu_node.stop()
    stopped = checks(gpu_node)
    for name in ("driver", "vmm", "allocation", "assignment", "faults", "permissions"):
        assert running[name]["verdict"] == OK, running[name]
    for name in ("driver", "nccl", "vmm", "allocation", "fabric", "multicast", "faults"):
        assert stopped[name] == running[name]
    says(running["store"], OK, "the keeper holds", "")
    says(stopped["daemon"], WARNING, "no gpumemd runs", "gpumemctl up")


def test_node_without_a_gpu_says_why(host_node):
    reason = host_node.status()["node"]["noGpuReason"]
    says(checks(host_node)["driver"], WARNING, f"only host memory is served: {reason}", "nvidia")


def test_fabric_is_tried_and_explained(fake_node):
    says(checks(fake_node)["fabric"], WARNING, "CUDA_ERROR_NOT_PERMITTED", "nvidia-imex")
    (fake_node.gpus.directory / "imex").touch()
    assert checks(fake_node)["fabric"]["verdict"] == OK


def test_missing_nccl_fails(fake_node):
    fake_node.environment["GPUMEMD_NCCL_LIBRARY"] = str(fake_node.root / "absent.so")
    fake_node.start()
    says(checks(fake_node)["nccl"], FAILED, "absent.so", "GPUMEMD_NCCL_LIBRARY")


def test_full_gpu_is_named(fake_node):
    with fake_node.gpus.foreign_memory(256 << 20):
        says(checks(fake_node)["allocation"], FAILED, f"{FAKE_UUIDS[0]}: ", "nvidia-smi")


def test_missing_nvml_is_not_silent(fake_node):
    (fake_node.gpus.directory / "no-nvml").touch()
    fake_node.start()
    found = checks(fake_node)
    says(found["assignment"], WARNING, "not enforced", "libnvidia-ml.so.1")
    says(found["faults"], WARNING, "go unseen: NVML cannot start", "libnvidia-ml.so.1")
    assert "event=GPU_NOT_WATCHED" in fake_node.log()


def test_low_limits_and_a_budget_beyond_memory_warn(host_node):
    host_node.start("host_budget = '1PiB'", prefix=["prlimit", "--nofile=512"])
    found = checks(host_node)
    says(found["limits"], WARNING, "a limit of 512 descriptors", "ulimit")
    says(found["host"], WARNING, "the host budget is 1 PiB", "host_budget")


def test_loose_and_tight_permissions_are_found(host_node):
    host_node.start("tenants.a.socket_directory = 'a'")
    assert checks(host_node)["permissions"]["verdict"] == OK
    (host_node.root / "a").chmod(0o755)
    says(checks(host_node)["permissions"], WARNING, "act as tenant a", "chmod o-x")
    host_node.start(f"tenants.a.users = [{os.geteuid() + 1}]")
    host_node.directory.chmod(0o700)
    says(checks(host_node)["permissions"], WARNING, "unable to enter", "chmod o+x")
    host_node.directory.chmod(0o777)
    says(checks(host_node)["permissions"], FAILED, "can replace the sockets", "chmod o-w")


def test_without_a_daemon_it_finds_the_keeper_and_creates_nothing(host_node):
    filled(host_node, "p", "host")
    host_node.kill()
    says(checks(host_node)["store"], WARNING, "a keeper runs", "gpumemctl up")
    host_node.stop()
    host_node.environment["GPUMEMD_DIR"] = str(host_node.root / "new")
    assert checks(host_node)["permissions"]["verdict"] == OK
    assert not (host_node.root / "new").exists()
    host_node.environment["GPUMEMD_DIR"] = str(host_node.root / "log" / "new")
    says(checks(host_node)["permissions"], FAILED, "cannot make sockets", "--dir")


@pytest.mark.parametrize(("xid", "cause"), [(None, "an uncorrectable ECC error"), (95, "Xid 95")])
def test_fault_marks_the_pools_awake_on_that_gpu(fake_node, xid, cause):
    for name, device in [("hit", "cuda:0"), ("slept", "cuda:0"), ("b", "cuda:1"), ("c", "host")]:
        filled(fake_node, name, device)
    fake_node.ctl("sleep", "slept")
    raise_gpu_error(fake_node, xid)
    marked = eventually(lambda: suspects(fake_node))
    assert marked.keys() == {"hit"}
    assert marked["hit"].startswith(f"{cause} at ")
    (fault,) = events(fake_node, "GPU_FAULT")
    assert (fault["resource"], fault["message"]) == (f"devices/{FAKE_UUIDS[0]}", cause)
    assert [event["resource"][-4:] for event in events(fake_node, "POOL_SUSPECT")] == ["/hit"]
    assert f"'hit' may be damaged: {cause}" in fake_node.ctl("status")
    says(checks(fake_node)["pools"], WARNING, "damaged 1 pool(s)", "delete the others")

    fake_node.kill()
    fake_node.start()
    fake_node.ctl("sleep", "hit")
    assert suspects(fake_node) == marked
    writer = fake_node.opener("hit")
    assert writer("suspect") == marked["hit"]
    writer("close")
    fake_node.ctl("sleep", "hit", "--discard")
    assert not suspects(fake_node)


def test_a_programs_own_xids_mark_nothing(fake_node):
    filled(fake_node, "p")
    harmless = [11, 13, 25, 31, 32, 43, 45, 63, 68, 92, 109, 137]
    for xid in harmless:
        raise_gpu_error(fake_node, xid)
    eventually(lambda: len(events(fake_node, "GPU_XID")) == len(harmless))
    assert not suspects(fake_node)
    assert not events(fake_node, "GPU_FAULT")


def test_errors_are_watched_after_a_drain_and_after_the_watchers_death(fake_node):
    fake_node.ctl("drain", "0")
    fake_node.ctl("drain", "--undo", "0")
    raise_gpu_error(fake_node, 48)
    eventually(lambda: events(fake_node, "GPU_FAULT"))
    search = ["pgrep", "-P", str(fake_node.daemon.pid), "-x", "gpumemd-watch"]
    watchers = subprocess.check_output(search).split()
    assert len(watchers) == 2
    for pid in watchers:
        kill_and_wait(int(pid))
    eventually(lambda: fake_node.log().count("GPU_NOT_WATCHED") == 2)
    raise_gpu_error(fake_node, 48)
    eventually(lambda: len(events(fake_node, "GPU_FAULT")) == 2)
