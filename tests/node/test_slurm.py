"""`gpumemctl vacate`, and Slurm's prolog and epilog, on two fake GPUs."""

import json
import os
import pathlib
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from admin_harness import HOSTILE_NAMES, refused, reload, report, run
from node_harness import FAKE_UUIDS, MIB, eventually

SCRIPT = pathlib.Path(__file__).parents[2] / "deploy/slurm/vacate.sh"
pytestmark = pytest.mark.skipif(not SCRIPT.exists(), reason="needs the source tree")
# The prolog's own limit would be 8 s, which a busy machine can use up.
PATIENT_DRAIN = b"DRAIN=yes\nTIMEOUT=120"


def leave_pool(node, name, device="cuda:0"):
    job = node.actor(f"open {name} {device} durable")
    job.write("w", 7)
    job.exit()
    eventually(lambda: not node.pools()[name]["holders"])


def asleep(node):
    return {name for name, pool in node.pools().items() if pool["state"] == "POOL_STATE_ASLEEP"}


def hook(node, gpus="0", settings=None, context="epilog_slurmd", **environment):
    """Runs the script with as little in its environment as slurmd gives it."""
    path = node.root / "slurm.conf"
    path.write_bytes(SCRIPT.with_name("slurm.conf").read_bytes() if settings is None else settings)
    given = {"SLURM_JOB_ID": "17", "SLURM_SCRIPT_CONTEXT": context, "SLURM_JOB_GPUS": gpus}
    given |= {"GPUMEMD_SLURM_SETTINGS": path, "GPUMEMD_DIR": node.directory, "PATH": node.bin_dir}
    given = {name: value for name, value in (given | environment).items() if value is not None}
    with subprocess.Popen(
        [SCRIPT], env=given, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as script:
        # Unreaped, it keeps its group's number from being used again.
        eventually(lambda: os.waitid(os.P_PID, script.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG))
        os.killpg(script.pid, signal.SIGKILL)  # As slurmd does.
        return script.wait(), script.stderr.read()


def test_epilog_clears_the_jobs_gpu_and_no_other(fake_node):
    for name, device in (("ours", "cuda:0"), ("theirs", "cuda:1"), ("plain", "host")):
        leave_pool(fake_node, name, device)
    status, said = hook(fake_node)
    assert status == 0
    assert "job 17: moved " in said
    assert asleep(fake_node) == {"ours"}
    assert (fake_node.gpus.used_bytes(0), fake_node.gpus.used_bytes(1)) == (0, 4 * MIB)
    assert hook(fake_node, "0,1", context="prolog_slurmd")[0] == 0
    assert asleep(fake_node) == {"ours", "theirs"}
    assert fake_node.opener("ours")("read w") == "7"


def test_pool_of_a_running_job_is_left_even_if_the_job_would_consent(fake_node):
    leave_pool(fake_node, "idle")
    job = fake_node.opener("busy", "durable")
    job.write("w", 8)
    job("observe")
    job.send("work")
    status, said = hook(fake_node, settings=PATIENT_DRAIN, context="prolog_slurmd")
    assert status == 0
    assert "job 17: held " in said
    assert asleep(fake_node) == {"idle"}
    job.send("read w")
    assert (job.result(), job.result()) == ("", "8")
    assert "unmap" not in job.notes


def test_restart_in_the_middle_of_a_move_is_waited_for(fake_node):
    leave_pool(fake_node, "a")
    stall = fake_node.gpus.directory / "stall"
    stall.touch()
    with ThreadPoolExecutor() as threads:
        prolog = threads.submit(hook, fake_node, settings=PATIENT_DRAIN, context="prolog_slurmd")
        try:
            eventually(lambda: stall.stat().st_size)
            fake_node.kill()
        finally:
            stall.unlink()
        fake_node.start()
        status, said = prolog.result()
    assert (status, said.count("moved "), said.count("stuck")) == (0, 1, 0)
    assert asleep(fake_node) == {"a"}
    assert fake_node.opener("a")("read w") == "7"


def test_pool_that_is_opened_while_others_move_is_left(fake_node):
    for name in ("a", "b"):
        leave_pool(fake_node, name)
    stall = fake_node.gpus.directory / "stall"
    stall.touch()
    command = [fake_node.bin_dir / "gpumemctl", "vacate", "--json"]
    with subprocess.Popen(command, env=fake_node.environment, stdout=subprocess.PIPE) as vacating:
        try:
            eventually(lambda: stall.stat().st_size)
            job = fake_node.opener("b")
            job("observe")
            job.send("work")
        finally:
            stall.unlink()
        outcome = json.load(vacating.stdout)
    assert vacating.returncode == 0
    assert [pool["name"][-1] for pool in outcome["moved"] + outcome["held"]] == ["a", "b"]
    assert asleep(fake_node) == {"a"}
    job.send("read w")
    assert (job.result(), job.result()) == ("", "7")
    assert "unmap" not in job.notes


def test_pool_that_cannot_move_drains_only_if_asked_and_only_in_the_prolog(fake_node):
    fake_node.start('host_budget = "5MiB"')
    for name in ("a", "b"):
        leave_pool(fake_node, name)
    status, said = hook(fake_node, context="prolog_slurmd")
    assert status == 0
    assert "job 17: stuck " in said
    assert "host_budget" in said
    assert asleep(fake_node) == {"a"}
    assert hook(fake_node, settings=b"DRAIN=yes")[0] == 0
    assert hook(fake_node, settings=PATIENT_DRAIN, context="prolog_slurmd")[0] == 1
    reload(fake_node, 'host_budget = "1GiB"')
    assert hook(fake_node, settings=PATIENT_DRAIN, context="prolog_slurmd")[0] == 0
    assert asleep(fake_node) == {"a", "b"}


@pytest.mark.parametrize(
    ("context", "drain", "status"),
    [("prolog", "no", 0), ("prolog", "yes", 1), ("epilog", "yes", 0)],
)
def test_pools_go_on_moving_after_the_time_is_up(fake_node, context, drain, status):
    for name in ("a", "b"):
        leave_pool(fake_node, name)
    stall = fake_node.gpus.directory / "stall"
    stall.touch()
    try:
        settings = f"TIMEOUT=0.5\nDRAIN={drain}".encode()
        said = "job 17: stopped waiting for GPU 0 after 0.5 s\n"
        assert hook(fake_node, settings=settings, context=f"{context}_slurmd") == (status, said)
    finally:
        stall.unlink()
    eventually(lambda: asleep(fake_node) == {"a", "b"})


def test_nothing_else_fails_the_prolog(fake_node):
    leave_pool(fake_node, "p")

    def prolog(gpus="0", settings=b"", **environment):
        status, said = hook(
            fake_node, gpus, b"DRAIN=yes\n" + settings, "prolog_slurmd", **environment
        )
        assert status == 0, said
        return said

    assert prolog(None) == prolog("") == prolog(GPUMEMD_DIR=fake_node.root) == ""
    assert "there is no device" in prolog("7")
    assert "is unknown" in prolog("*,$(false),-h")
    assert "is unknown" in prolog("1", b"GPUS=GPU-only-one")
    assert "has a mistake" in prolog(settings=b'GPUS="open')
    assert "has a mistake" in prolog(settings=b"TIMEOUT = 5")
    assert "invalid time" in prolog(settings=b"TIMEOUT=soon")
    fake_node.kill()
    assert "no gpumemd runs" in prolog()
    fake_node.start()
    assert not asleep(fake_node)
    assert "moved" in prolog("7,0")


@pytest.mark.parametrize("saved", ["{}\n", "\ufeff{}\r\n", "# Ours.\r\n{}"])
def test_settings_give_slurms_order_of_gpus(fake_node, saved):
    leave_pool(fake_node, "first")
    leave_pool(fake_node, "second", "cuda:1")
    line = f'GPUS="{FAKE_UUIDS[1]} {FAKE_UUIDS[0]}"'
    assert hook(fake_node, settings=saved.format(line).encode())[0] == 0
    assert asleep(fake_node) == {"second"}


def test_vacate_takes_any_name_and_every_gpu(fake_node):
    for number, name in enumerate(HOSTILE_NAMES):
        fake_node.ctl("create", "--device", str(number % 2), "--", name)
    with refused("name a GPU"):
        fake_node.ctl("vacate", "0", "host")
    with refused("there is no device"):
        fake_node.ctl("vacate", "0", "9")
    assert not asleep(fake_node)
    assert len(report(fake_node, "vacate")["moved"]) == len(HOSTILE_NAMES)
    assert asleep(fake_node) == set(HOSTILE_NAMES)
    assert run(fake_node, "gpumemctl", "vacate").stdout == "no pool is on those GPUs\n"
