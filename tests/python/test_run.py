"""gpumemd-run under real kills, hangs and signals, against torchrun without gpumemd."""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from launches import COMMAND, Launch, eventually, processes_with
from ranks import reserved_port
from safetensors import safe_open

JOB = Path(__file__).with_name("launched_job.py")
ROOT = Path(__file__).parents[2]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
pytestmark = pytest.mark.usefixtures("daemon")


def bits(folder, ranks):
    return [(folder / f"bits.{rank}").read_text() for rank in range(ranks)]


@functools.cache
def unbroken(ranks, device="cpu"):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone"
    arguments = "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", JOB, "--plain"
    with (
        tempfile.TemporaryDirectory() as folder,
        Launch(Path(folder), *arguments, f"--device={device}", command=torchrun) as launch,
    ):
        launch.end(0)
        return bits(Path(folder), ranks)


def saved_step(path):
    with safe_open(path, "pt") as file:
        return int(file.metadata()["gpumemd.step"])


def pools():
    listed = json.loads(subprocess.check_output(["gpumemctl", "pools", "--json"]))
    return [pool["name"].rpartition("/")[2] for pool in listed.get("pools", [])]


def finish_elsewhere(folder, ranks, node, step):
    """With the snapshot alone, beside another daemon."""
    arguments = f"--nproc-per-node={ranks}", JOB, "--snapshot=job.safetensors"
    with Launch(folder, *arguments, GPUMEMD_DIR=str(node)) as launch:
        launch.end(0)
    assert f"restored 'job' at step {step} " in launch.output()
    assert bits(folder, ranks) == unbroken(ranks)


@pytest.mark.parametrize(
    ("ranks", "device"),
    [
        *(slow(1, "cpu"), (2, "cpu"), slow(3, "cpu"), slow(4, "cpu")),
        pytest.param(1, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_job_that_is_killed_ends_as_an_unbroken_one(ranks, device, tmp_path):
    places = "forward:10", "update:40"
    arguments = f"--nproc-per-node={ranks}", JOB, f"--device={device}", "--stop", *places
    with Launch(tmp_path, *arguments) as launch:
        for place, victim in zip(places, (0, ranks - 1), strict=True):
            processes = launch.stopped_at(place, range(ranks))
            launch.wait_for_spares(ranks)
            spares = launch.spares()
            assert not set(spares) & set(processes)
            if device == "cuda":
                assert not any(map(has_context, spares))
                assert all(map(has_context, processes))
            os.kill(processes[victim], signal.SIGKILL)
        launch.end(0)
    assert bits(tmp_path, ranks) == unbroken(ranks, device)
    first, second, summary = launch.lines()
    line = (
        r"restart {}: rank {} was killed by SIGKILL at step {}; went on from step (\d+), "
        r"(\d+) steps? lost; the next step was done after [\d.]+ s; warm"
    )
    assert re.fullmatch(line.format(1, 0, 10), first).groups() == ("10", "0")
    step, lost = map(int, re.fullmatch(line.format(2, ranks - 1, 40), second).groups())
    assert step + lost == 40
    assert re.fullmatch(r"\d+% of [\d.]+ s went to training, with 2 restarts", summary)
    assert pools() == []


def has_context(process):
    """The driver runs this thread for each context."""
    names = (path.read_text() for path in Path(f"/proc/{process}/task").glob("*/comm"))
    return any(name.startswith("cuda-EvtHandlr") for name in names)


@pytest.mark.parametrize("ranks", [1, slow(2), slow(4)])
def test_a_hang_is_shown_and_ended(ranks, tmp_path):
    arguments = "--hang-timeout=4", f"--nproc-per-node={ranks}", JOB, "--stop", "forward:10"
    with Launch(tmp_path, *arguments) as launch:
        processes = launch.stopped_at("forward:10", range(ranks))
        if ranks > 1:
            os.kill(processes[1], signal.SIGSTOP)
        launch.end(0)
    stacks = re.findall(
        r"the stack of rank (\d):\n(.*?)(?=^gpumemd|\Z)", launch.output(), re.S | re.M
    )
    shown = [(int(rank), "in stuck_here" in stack) for rank, stack in stacks[:ranks]]
    assert shown == [(rank, rank != 1) for rank in range(ranks)]
    # A rank may have been stopped before it had confirmed the last commit.
    step = 10 if ranks == 1 else r"\d+"
    assert launch.lines(rf"restart 1: the job hung for \d+ s at step 10; went on from step {step},")
    assert bits(tmp_path, ranks) == unbroken(ranks)


@pytest.mark.slow
def test_a_hang_that_repeats_ends_the_job(tmp_path):
    with Launch(tmp_path, "--hang-timeout=2", "--max-deaths=2", JOB, "--hang=forward:10") as launch:
        launch.end(1)
    assert launch.lines(r"stopping: the job hung for \d+ s at step 10, and 2 attempts")


@pytest.mark.slow
def test_a_hang_before_resume_is_ended_too(tmp_path):
    limits = "--hang-timeout=1", "--start-timeout=30"
    with Launch(tmp_path, *limits, "--max-deaths=1", JOB, "--stop", "start") as launch:
        launch.end(1)
    assert "in stuck_here" in launch.output()
    assert launch.lines(r"stopping: the job hung for \d+ s before any step")


@pytest.mark.parametrize("ranks", [1, slow(3)])
def test_three_deaths_at_one_step_end_the_job_and_keep_its_state(ranks, tmp_path, other_node):
    options = "--redirects=2", f"--nproc-per-node={ranks}"
    with Launch(
        tmp_path, *options, JOB, "--fail=forward:12", "--snapshot=job.safetensors"
    ) as launch:
        launch.end(1)
    assert len(launch.lines("restart")) == 2
    (line,) = launch.lines("stopping")
    assert "3 attempts ended there" in line
    assert "job.copies" in pools()
    if ranks == 1:  # Of several, one that is ended may not have heard of the last commit.
        assert "ArithmeticError: a bad batch at forward:12) at step 12" in line
        assert saved_step(tmp_path / "job.safetensors") == 12
    else:
        finish_elsewhere(tmp_path, ranks, other_node, saved_step(tmp_path / "job.safetensors"))


@pytest.mark.slow
def test_a_job_that_fails_in_its_first_step_leaves_no_snapshot(tmp_path):
    wrong = "--fail=forward:0", "--snapshot=job.safetensors"
    with Launch(tmp_path, "--max-deaths=1", JOB, *wrong) as launch:
        launch.end(1)
    assert not (tmp_path / "job.safetensors").exists()
    assert not launch.lines("the state of")


FOLDS = """
import os, sys, time, torch, gpumemd
how, attempt = sys.argv[1], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for name in "first", "second":
    if how == "skips" and os.path.exists(name):
        continue
    snapshot = f"{name}.safetensors" if how == "snapshot" else None
    run = gpumemd.resume(name, torch.nn.Linear(2, 2), None, snapshot=snapshot)
    while run.step < 50:
        if how == "flaky" and run.step == 10 * (attempt + 1) < 40:
            raise OSError("a read has failed")
        run.commit()
        time.sleep(0.01)
        if how == "evaluates" and run.step % 10 == 0:
            raise KeyError("accuracy")
        if (name, run.step, attempt) == ("second", 18, 0):
            os.kill(os.getpid(), 9)
    run.finish()
    open(name, "a").write("done ")
"""


@pytest.mark.parametrize(
    ("how", "status", "line"),
    [
        slow("evaluates", 1, r"stopping: .*KeyError at .*folds.py:\d+\) at step 30, .* 3 attempts"),
        slow("flaky", 0, "restart 3: rank 0 exited with status 1 at step 30"),
        slow("plain", 1, "stopping: the restart began 'first' again"),
        slow("skips", 0, "restart 1: .* at step 18; went on from step 18"),
        slow("snapshot", 0, "restart 1: .* at step 18; went on from step 18"),
    ],
)
def test_restarts_neither_hide_a_bug_nor_repeat_a_finished_job(how, status, line, tmp_path):
    (tmp_path / "folds.py").write_text(FOLDS)
    with Launch(tmp_path, "folds.py", how) as launch:
        launch.end(status)
    assert launch.lines(line), launch.output()
    if how == "plain":
        assert (tmp_path / "first").read_text() == "done "
        assert "second.copies" in pools()


@pytest.mark.slow
def test_time_for_which_the_job_is_suspended_is_no_hang(tmp_path):
    with Launch(tmp_path, "--hang-timeout=4", JOB, "--pause=0.05") as launch:
        launch.wait_for((tmp_path / "training").exists)
        others = set(launch.processes()) - {launch.process.pid}
        for process in launch.process.pid, *others:
            os.kill(process, signal.SIGSTOP)
        time.sleep(5)
        for process in launch.process.pid, *others:
            os.kill(process, signal.SIGCONT)
            time.sleep(0.1)
        launch.end(0)
    assert not launch.lines("restart")


@pytest.mark.slow
def test_a_job_outlives_its_terminal_under_nohup(tmp_path):
    """The ranks write to files, and nothing reads what the launcher says."""
    theirs, ours = os.pipe()
    os.close(theirs)
    options = "--redirects=3", JOB, "--stop", "forward:10"
    with Launch(tmp_path, *options, command=("nohup", *COMMAND), stderr=ours) as launch:
        os.close(ours)
        (rank,) = launch.stopped_at("forward:10", [0])
        launch.process.send_signal(signal.SIGHUP)
        os.kill(rank, signal.SIGKILL)
        launch.wait_for((tmp_path / "bits.0").exists)
        launch.end(launch.process.wait())
    assert bits(tmp_path, 1) == unbroken(1)


@pytest.mark.slow
def test_a_launcher_that_fails_itself_saves_the_job(tmp_path):
    options = "--log-dir=logs", JOB, "--snapshot=job.safetensors", "--stop", "forward:10"
    with Launch(tmp_path, *options) as launch:
        (rank,) = launch.stopped_at("forward:10", [0])
        shutil.rmtree(tmp_path / "logs")
        (tmp_path / "logs").touch()  # The next attempt's folder cannot be made.
        os.kill(rank, signal.SIGKILL)
        launch.end(1)
    assert saved_step(tmp_path / "job.safetensors") == 10


@pytest.mark.slow
def test_a_job_that_fails_after_its_finish_is_not_begun_again(tmp_path):
    with Launch(tmp_path, JOB, "--fail=end") as launch:
        launch.end(1)
    assert launch.output().count("started 'job'") == 1
    assert launch.lines("stopping: .* the job had finished")


@pytest.mark.parametrize("ranks", [slow(1), 2, slow(4)])
def test_sigterm_saves_the_last_step(ranks, tmp_path, other_node):
    arguments = f"--nproc-per-node={ranks}", JOB, "--pause=0.2", "--snapshot=job.safetensors"
    with Launch(tmp_path, *arguments) as launch:
        launch.wait_for((tmp_path / "training").exists)
        launch.process.terminate()
        launch.end(128 + signal.SIGTERM)
    step = saved_step(tmp_path / "job.safetensors")
    assert step > 5
    assert launch.lines("saved")[-1].startswith(f"saved step {step} of 'job'")
    subprocess.run(["gpumemctl", "snapshot", "job", tmp_path / "pools.safetensors"], check=True)
    assert saved_step(tmp_path / "pools.safetensors") == step
    finish_elsewhere(tmp_path, ranks, other_node, step)


@pytest.mark.parametrize(("ranks", "harm"), [(1, "signalled too"), slow(3, "stuck")])
def test_sigterm_saves_a_job_whose_ranks_cannot(ranks, harm, tmp_path):
    options = "--snapshot=job.safetensors", "--stop", "forward:10"
    with Launch(tmp_path, f"--nproc-per-node={ranks}", JOB, *options) as launch:
        launch.stopped_at("forward:10", range(ranks))
        others = launch.processes() if harm == "signalled too" else []  # As Slurm does.
        launch.process.terminate()
        for process in others:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGTERM)
        launch.end(128 + signal.SIGTERM)
    assert saved_step(tmp_path / "job.safetensors") == 10


@pytest.mark.slow
def test_a_scripts_own_handler_gets_the_signal_and_its_last_step_is_saved(tmp_path):
    with Launch(tmp_path, JOB, "--handler", "--pause=0.2", "--snapshot=job.safetensors") as launch:
        launch.wait_for((tmp_path / "training").exists)
        launch.process.terminate()
        launch.end(128 + signal.SIGTERM)
    assert saved_step(tmp_path / "job.safetensors") == int((tmp_path / "handled").read_text())


@pytest.mark.parametrize(
    ("how", "spares"),
    [
        pytest.param([], 1, id="script"),
        slow(["--run-path"], 0, id="run-path"),
        slow(["--no-python", sys.executable], 0, id="no-python"),
    ],
)
def test_nothing_outlives_a_launcher_that_is_killed(how, spares, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    with Launch(tmp_path, *how, JOB, "--stop", "forward:10", TMPDIR=str(temporary)) as launch:
        launch.stopped_at("forward:10", [0])
        launch.wait_for_spares(spares)
        assert list(temporary.glob("gpumemd-run-*"))
        for process in launch.processes():  # As `pkill -9 -f gpumemd.run` does.
            if re.search(b"gpumemd.run", Path(f"/proc/{process}/cmdline").read_bytes()):
                os.kill(process, signal.SIGKILL)
        launch.end(-signal.SIGKILL)
    assert not list(temporary.glob("gpumemd-run-*"))
    assert "job.copies" in pools()


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        slow(["--run-path"], "--run-path", id="run-path"),
        slow(
            ["--no-python", "sh", "-c", f'{sys.executable} "$@"; exit', "sh"],
            "--no-python",
            id="sh",
        ),
        slow(["--no-spares"], "--no-spares", id="no-spares"),
    ],
)
def test_a_job_without_spares_is_watched_and_restarted_cold(how, reason, tmp_path):
    with Launch(tmp_path, "--hang-timeout=4", *how, JOB, "--stop", "forward:10") as launch:
        launch.end(0)
    assert "in stuck_here" in launch.output()
    assert launch.lines(f"restart 1: the job hung .* 0 steps lost; .*; cold, since {reason}")
    assert bits(tmp_path, 1) == unbroken(1)


@pytest.mark.slow
def test_it_starts_a_daemon_and_another_after_that_one_has_died(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        control = functools.partial(
            subprocess.check_output, env=os.environ | {"GPUMEMD_DIR": directory}
        )
        with Launch(tmp_path, JOB, "--stop", "forward:10", GPUMEMD_DIR=directory) as launch:
            (rank,) = launch.stopped_at("forward:10", [0])
            daemon = json.loads(control(["gpumemctl", "status", "--json"]))["node"]["pid"]
            os.kill(daemon, signal.SIGKILL)
            eventually(lambda: daemon not in launch.processes())
            os.kill(rank, signal.SIGKILL)
            assert launch.process.wait() == 0, launch.output()
            control(["gpumemctl", "down"])
            launch.end(0)
    assert len(launch.lines(f"started a daemon in {directory}")) == 2
    assert launch.lines("restart 1: .* went on from step 10")
    assert bits(tmp_path, 1) == unbroken(1)


def test_it_waits_for_the_nodes_daemon_and_starts_none_in_its_place(daemon, tmp_path):
    """As in a pod, the launcher reaches only the sockets for clients."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        for name in "fd.sock", "client.sock":
            Path(directory, name).symlink_to(daemon / name)
        with Launch(tmp_path, JOB, "--stop", "forward:10", GPUMEMD_DIR=directory) as launch:
            (rank,) = launch.stopped_at("forward:10", [0])
            status = subprocess.check_output(["gpumemctl", "status", "--json"])
            os.kill(process := json.loads(status)["node"]["pid"], signal.SIGKILL)
            eventually(lambda: process not in processes_with("PATH="))
            os.kill(rank, signal.SIGKILL)
            launch.wait_for(lambda: launch.lines("waiting for the node's daemon"))
            subprocess.run(["gpumemctl", "up"], check=True)
            launch.end(0)
    assert launch.lines("restart 1: .* went on from step 10")
    assert not launch.lines("started a daemon")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--hang-timeout=0", JOB], 2, "'0' is not a positive number of seconds"),
        slow(["--max-deaths=0", JOB], 2, "it must be 1 or more"),
        slow(["trian.py"], 2, "there is no script 'trian.py'"),
        slow(["--no-python", "no-such-program"], 1, "no-such-program"),
        slow(["--nnodes=2", "--node-rank=2", JOB], 1, "--node-rank is 2, but --nnodes is 2"),
    ],
)
def test_a_mistake_is_named(arguments, status, message, tmp_path):
    with Launch(tmp_path, *arguments) as launch:
        launch.end(status)
    assert message in launch.output()
    assert "Traceback" not in launch.output()


@contextlib.contextmanager
def two_networks():
    """The command prefixes that enter two network namespaces, at 10.0.0.1 and 10.0.0.2."""
    if not shutil.which("ip") or subprocess.call(["unshare", "--net", "true"]) != 0:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    hold = ["unshare", "--net", "sh", "-c", "echo; read -r _"]
    with (
        subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first,
        subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second,
    ):
        assert first.stdout.readline() and second.stdout.readline()
        enter = [("nsenter", f"--net=/proc/{each.pid}/ns/net") for each in (first, second)]
        cable = f"ip link add wire type veth peer name wire netns {second.pid}"
        if subprocess.call([*enter[0], *cable.split()]) != 0:
            pytest.skip("needs a kernel with veth")
        for number, prefix in enumerate(enter, 1):
            setup = f"ip link set lo up; ip a add 10.0.0.{number}/24 dev wire; ip link set wire up"
            subprocess.run([*prefix, "sh", "-ec", setup], check=True)
        yield enter


def by_node_rank(node):
    """The first node has the higher address, so c10d alone would number them the other way."""
    return f"--node-rank={1 - node}", "--master-addr=10.0.0.2", "--master-port=29400"


def by_c10d(node):
    place = "--rdzv-backend=c10d", "--rdzv-endpoint=10.0.0.1:29400", "--rdzv-id=job"
    return *place, f"--local-addr=10.0.0.{node + 1}", f"--rdzv-conf=is_host={node == 0:d}"


@pytest.mark.parametrize(("meeting", "each"), [(by_node_rank, 1), slow(by_c10d, 2)])
def test_two_nodes_survive_a_kill_a_hang_and_a_preemption(
    meeting, each, daemon, other_node, tmp_path
):
    ranks = range(2 * each)
    with two_networks() as enter, contextlib.ExitStack() as stack:
        launches = [
            stack.enter_context(
                Launch(
                    *(tmp_path, "--nnodes=2", f"--nproc-per-node={each}", *meeting(node)),
                    *("--hang-timeout=6", JOB, "--pause=0.2", "--snapshot=job.safetensors"),
                    *("--stop", "update:3", "forward:4"),
                    command=(*enter[node], *COMMAND),
                    GPUMEMD_DIR=str(directory),
                    GLOO_SOCKET_IFNAME="wire",
                )
            )
            for node, directory in enumerate((daemon, other_node))
        ]
        processes = launches[0].stopped_at("update:3", ranks)
        assert processes[0] in launches[meeting is by_node_rank].processes()
        os.kill(processes[-1], signal.SIGKILL)
        launches[0].wait_for((tmp_path / "training").exists)
        # A restart counts on every node, whichever has caused it.
        counts = {(tmp_path / f"restarts.{rank}").read_text() for rank in ranks}
        assert counts == {"2"}
        # Only one node is told. The other's ranks save with its own.
        launches[1].process.terminate()
        launches[1].end(128 + signal.SIGTERM)
        launches[0].process.terminate()
        assert launches[0].process.wait() != 0
        launches[0].end(launches[0].process.returncode)
    output = "".join(launch.output() for launch in launches)
    assert f"rank {ranks[-1]} was killed by SIGKILL at step 3" in output
    assert output.count("in stuck_here") >= len(ranks)
    step = saved_step(tmp_path / "job.safetensors")
    assert step > 5 and all(launch.lines(f"saved step {step} ") for launch in launches)
    assert "was not saved: on several nodes" not in output
    subprocess.run(["gpumemctl", "delete", "job"], check=True)
    finish_elsewhere(tmp_path, len(ranks), daemon, step)


@pytest.mark.slow
@pytest.mark.skipif(
    not (ROOT / "deploy/slurm/train.sbatch").exists(), reason="needs the source tree"
)
def test_the_slurm_example_saves_its_job_at_the_warning(tmp_path):
    """A stand-in for srun runs its command once, on this node. docs/slurm.md names the script."""
    (commands := tmp_path / "bin").mkdir()
    for name, body in {
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
        "scontrol": "echo localhost",
        "gpumemd-run": f'exec {" ".join(COMMAND)} "$@"',
    }.items():
        (commands / name).write_text(f"#!/bin/sh\n{body}\n")
        (commands / name).chmod(0o755)
    with reserved_port() as port:
        slurm = {"SLURM_JOB_ID": str(port), "SLURM_JOB_NUM_NODES": "1", "SLURM_GPUS_ON_NODE": "1"}
    with Launch(
        *(tmp_path, JOB, "--pause=0.2", "--snapshot=job.safetensors"),
        command=("bash", ROOT / "deploy/slurm/train.sbatch"),
        PATH=f"{commands}:{os.environ['PATH']}",
        SLURM_JOB_NODELIST="localhost",
        MASTER_PORT=str(port),
        **slurm,
    ) as launch:
        launch.wait_for((tmp_path / "training").exists)
        launch.process.terminate()
        launch.end(128 + signal.SIGTERM)
    assert launch.lines(f"saved step {saved_step(tmp_path / 'job.safetensors')} ")
