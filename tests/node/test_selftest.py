"""gpumemctl selftest, on a sound node and on one with real faults."""

import contextlib
import json
import os
import pathlib
import re
import signal
import subprocess
import threading
import time

import pytest
from admin_harness import run
from node_harness import FAKE_UUIDS, MIB, PATIENCE, eventually, kill_and_wait

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
LIVES = ("start", "SIGKILL after a commit", "SIGKILL inside a step")


class SelfTest:
    """One run, whose processes can be told from all others by a mark in their environment."""

    def __init__(self, environment, arguments):
        mark = os.urandom(8).hex()
        self.mark = f"SELFTEST_MARK={mark}".encode()
        self.process = subprocess.Popen(
            ["gpumemctl", "selftest", *arguments.split()],
            env=environment | {"SELFTEST_MARK": mark},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background jobs inherit it ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        )

    def members(self, task=""):
        found = []
        for folder in pathlib.Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                wanted = f"--selftest-member\0{task}".encode() in (folder / "cmdline").read_bytes()
                if wanted and self.mark in (folder / "environ").read_bytes():
                    found.append(int(folder.name))
        return found

    def output(self, status):
        printed, _ = self.process.communicate(timeout=5 * PATIENCE)
        print(printed)
        assert self.process.returncode == status
        assert not self.members()
        return printed

    def checks(self, status):
        """Each result, under its check and subject."""
        self.report = json.loads(self.output(status))
        return {(each["check"], each["subject"]): each for each in self.report["checks"]}


@pytest.fixture
def start():
    started = []

    def run(environment, arguments):
        started.append(SelfTest(environment, arguments))
        return started[-1]

    yield run
    for test in started:
        test.process.kill()
        test.process.communicate()


def results(checks, name):
    return {subject: each["result"] for (check, subject), each in checks.items() if check == name}


def failures(checks):
    return {key: each["detail"] for key, each in checks.items() if each["result"] == "failed"}


@contextlib.contextmanager
def scribbling(node):
    """Keeps overwriting a word in each large segment of a host node, as bad memory would."""
    done = threading.Event()

    def scribble():
        while not done.wait(0.001):
            for path in pathlib.Path(f"/proc/{node.daemon.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if "memfd:gpumemd" in os.readlink(path) and path.stat().st_size >= 4 * MIB:
                        with path.open("r+b", buffering=0) as segment:
                            os.pwrite(segment.fileno(), b"\x55\x55\x55\x45", MIB)

    thread = threading.Thread(target=scribble)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def await_requests(members):
    """Whether each sleeps in ppoll, and for longer than a call to the daemon takes."""
    for _ in range(50):
        places = [pathlib.Path(f"/proc/{pid}/wchan").read_text() for pid in members]
        if any("poll" not in place or "ep_poll" in place or "epoll" in place for place in places):
            return False
        time.sleep(0.01)
    return True


def job_pools(node):
    """Those that have memory, and so outlive their processes."""
    pools = node.pools().items()
    return [name for name, pool in pools if "-job" in name and int(pool["sizeBytes"])]


def test_two_at_once_pass_on_the_host_and_leave_other_pools_alone(host_node, start):
    owner = host_node.opener("selftest-mine", "durable")
    owner.write("t", 7)
    owner.exit()
    before = host_node.pools()
    for_programs = start(host_node.environment, "--size 1MiB --ranks 3 --host --json")
    for_people = start(host_node.environment, "--size 100001")

    checks = for_programs.checks(0)
    report = for_programs.report
    assert (report["memory"], report["ranks"], report["gpus"]) == ("host", 3, [])
    assert (report["passed"], report["skipped"], report["failed"]) == (9, 7, 0)
    assert results(checks, "pools") == {"host": "passed"}
    assert results(checks, "copies") == {"host to host": "passed", "between GPUs": "skipped"}
    assert results(checks, "job") == dict.fromkeys(LIVES, "passed")
    assert "step 7 from the live copy" in checks["job", LIVES[1]]["detail"]
    assert "from a host copy" in checks["job", LIVES[2]]["detail"]
    for name, factor in zip(COLLECTIVES, (4 / 3, 2 / 3, 2 / 3), strict=True):
        plain = checks["collectives", f"plain {name}"]
        assert (plain["result"], plain["backend"]) == ("passed", "Gloo")
        assert plain["busbw"] == pytest.approx(plain["algbw"] * factor)
        for kind in ("registered", "symmetric"):
            assert checks["collectives", f"{kind} {name}"]["result"] == "skipped"
            assert "only NCCL registers" in checks["collectives", f"{kind} {name}"]["detail"]

    printed = for_people.output(0)
    assert printed.startswith("This tests host memory and Gloo, and no GPU: ")
    assert re.search(r"\n9 passed, \d skipped, 0 failed", printed)
    assert host_node.pools() == before


@pytest.mark.parametrize(
    ("name", "subject", "size"),
    [
        ("pools", "host", "32MiB"),
        ("copies", "host to host", "64MiB"),
        ("collectives", "registered all_reduce", "8MiB"),
        ("job", "start", "16MiB"),
    ],
)
def test_memory_that_changes_by_itself_fails_each_check(host_node, start, name, subject, size):
    with scribbling(host_node):
        checks = start(host_node.environment, f"--only {name} --size {size} --json").checks(1)
    wrong = [key for key, detail in failures(checks).items() if "elements are wrong" in detail]
    assert (name, subject) in wrong
    assert not host_node.pools()


def test_a_job_that_loses_its_state_fails_although_it_could_start_over(host_node, start):
    test = start(host_node.environment, "--only job --size 32MiB --json")
    eventually(lambda: job_pools(host_node))
    # The ranks go on to their last commit, answer, and wait to be killed.
    test.process.send_signal(signal.SIGSTOP)
    members = test.members("job")
    eventually(lambda: await_requests(members))
    for pid in members:
        kill_and_wait(pid)
    host_node.ctl("delete", "--force", min(job_pools(host_node), key=len))
    test.process.send_signal(signal.SIGCONT)
    checks = test.checks(1)
    assert list(failures(checks)) == [("job", LIVES[1])]
    assert "began at step 0 from nothing" in checks["job", LIVES[1]]["detail"]
    assert checks["job", LIVES[2]]["result"] == "skipped"
    assert not host_node.pools()


@pytest.mark.parametrize(
    ("fault", "words"),
    [(signal.SIGSTOP, "silent ranks: "), (signal.SIGKILL, "died of signal 9")],
    ids=["hang", "death"],
)
def test_a_rank_that_stops_fails_its_check_and_the_rest_still_run(host_node, start, fault, words):
    test = start(host_node.environment, "--only collectives,job --size 2MiB --timeout 6s --json")
    os.kill(eventually(lambda: test.members("collectives"))[0], fault)
    checks = test.checks(1)
    (((check, _), detail),) = failures(checks).items()
    assert check == "collectives"
    assert words in detail
    assert len(results(checks, "collectives")) == 9
    assert results(checks, "job") == dict.fromkeys(LIVES, "passed")
    assert not host_node.pools()


def test_a_full_quota_is_a_failure_that_names_it(host_node, start):
    host_node.start('[defaults]\nquota = { host = "4MiB" }')
    checks = start(host_node.environment, "--only pools,copies --size 8MiB --json").checks(1)
    assert list(failures(checks)) == [("pools", "host"), ("copies", "host to host")]
    assert all("quota" in detail for detail in failures(checks).values())
    assert not host_node.pools()


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing_behind(host_node, start, interrupt):
    test = start(host_node.environment, "--only job --ranks 3 --json")
    eventually(lambda: len(job_pools(host_node)) == 6)
    # As from someone who holds the keys down.
    while test.process.poll() is None:
        os.killpg(test.process.pid, interrupt)
        time.sleep(0.0001)
    checks = test.checks(128 + interrupt)
    assert test.report["interrupted"]
    assert not failures(checks)
    assert ("job", LIVES[2]) not in checks
    assert not host_node.pools()


def test_after_its_own_sigkill_its_processes_end_and_its_pools_expire(host_node, start):
    test = start(host_node.environment, "--only job --json")
    eventually(lambda: len(job_pools(host_node)) == 4)
    test.process.kill()
    eventually(lambda: not test.members())
    assert {host_node.pools()[name]["ttl"] for name in job_pools(host_node)} == {"120s"}


def test_without_a_daemon_it_fails_and_says_how_to_start_one(tmp_path, start):
    checks = start(os.environ, f"--dir {tmp_path} --json").checks(1)
    assert list(checks) == [("node", "daemon and driver")]
    assert "gpumemctl up" in checks["node", "daemon and driver"]["detail"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--size 1", "from 64KiB"),
        ("--size 50%", "from 64KiB"),
        ("--size lots", "is not a size"),
        ("--timeout never", "from 1s"),
        ("--ranks 1", "see --help"),
        ("--only network", "see --help"),
    ],
)
def test_refuses_bad_arguments(host_node, arguments, message):
    done = run(host_node, "gpumemctl", "selftest", *arguments.split())
    assert done.returncode == 2
    assert message in done.stderr


def test_tries_eight_fake_gpus_and_each_pair_that_are_peers(eight_gpu_node, start):
    node = eight_gpu_node
    (node.gpus.directory / "apart-6").touch()
    checks = start(node.environment, "--only pools,copies --size 1MiB --json").checks(0)
    gpus = [f"cuda:{ordinal}" for ordinal in range(8)]
    assert results(checks, "pools") == dict.fromkeys(gpus, "passed")
    assert results(checks, "copies") == {
        f"{a} to {b}": "skipped" if a != b and "cuda:6" in (a, b) else "passed"
        for a in gpus
        for b in gpus
    }
    assert "no peer access" in checks["copies", "cuda:0 to cuda:6"]["detail"]
    assert not node.pools()


def test_a_peer_that_gets_no_access_fails_its_copy_alone(fake_node, start):
    (fake_node.gpus.directory / "crowded-0").touch()
    (fake_node.gpus.directory / "bounce").touch()
    checks = start(fake_node.environment, "--only copies --size 1MiB --json").checks(1)
    assert results(checks, "copies") == {
        "cuda:0 to cuda:0": "passed",
        "cuda:0 to cuda:1": "failed",
        "cuda:1 to cuda:0": "passed",
        "cuda:1 to cuda:1": "passed",
    }
    assert "kernels have no access" in checks["copies", "cuda:0 to cuda:1"]["detail"]


def test_memory_on_another_gpu_with_the_same_ordinal_is_not_adopted(fake_node, start):
    astray = fake_node.environment | {"CUDA_VISIBLE_DEVICES": "1", "FAKE_ALLOCATE_ON": "0"}
    checks = start(astray, "--only pools --size 2MiB --json").checks(1)
    assert "lies on another device" in failures(checks)["pools", "cuda:0"]
    assert not fake_node.pools()


def test_a_gpu_in_mig_mode_hides_no_other(eight_gpu_node, start):
    node = eight_gpu_node
    (node.gpus.directory / "mig-2").touch()
    del node.environment["CUDA_VISIBLE_DEVICES"]
    node.start()
    whole = [*FAKE_UUIDS[:2], *FAKE_UUIDS[3:]]
    test = start(node.environment, "--only pools --size 1MiB --json")
    assert list(results(test.checks(0), "pools").values()) == ["passed"] * 7
    assert [gpu["uuid"] for gpu in test.report["gpus"]] == whole

    chosen = node.environment | {"CUDA_VISIBLE_DEVICES": "1,2"}
    detail = failures(start(chosen, "--only pools --size 1MiB --json").checks(1))["node", "GPUs"]
    assert FAKE_UUIDS[1] in detail
    assert "name only served GPUs" in detail


def test_a_served_gpu_that_cuda_has_lost_is_a_failure(fake_node, start):
    (fake_node.gpus.directory / "faulty-1").touch()
    del fake_node.environment["CUDA_VISIBLE_DEVICES"]
    checks = start(fake_node.environment, "--only pools --size 1MiB --json").checks(1)
    assert list(failures(checks)) == [("node", "GPUs")]
    assert f"serves {FAKE_UUIDS[1]}, which" in checks["node", "GPUs"]["detail"]


def test_one_bad_gpu_does_not_hide_the_others(fake_node, start):
    fake_node.ctl("drain", "0")
    checks = start(fake_node.environment, "--only pools,copies --size 2MiB --json").checks(1)
    assert ("pools", "cuda:0") in failures(checks)
    assert all("cuda:0" in subject for _, subject in failures(checks))
    assert checks["pools", "cuda:1"]["result"] == "passed"
    assert checks["copies", "cuda:1 to cuda:1"]["result"] == "passed"


def test_an_interruption_frees_the_fake_gpus(fake_node, start):
    test = start(fake_node.environment, "--only pools --size 32MiB --json")
    eventually(fake_node.pools)
    test.process.send_signal(signal.SIGINT)
    assert not failures(test.checks(128 + signal.SIGINT))
    assert not fake_node.pools()


def test_gpus_that_cuda_cannot_start_are_a_failure(fake_node, start):
    absent = fake_node.environment | {"CUDA_VISIBLE_DEVICES": "99"}
    checks = start(absent, "--only pools --size 2MiB --json").checks(1)
    assert list(failures(checks)) == [("node", "GPUs")]
    assert "cannot start CUDA" in checks["node", "GPUs"]["detail"]


def test_says_that_ranks_share_the_only_gpu(fake_node, start):
    one = fake_node.environment | {"CUDA_VISIBLE_DEVICES": "1"}
    printed = start(one, "--only copies --size 2MiB").output(0)
    assert "The 2 ranks share one GPU" in printed
    assert "mean nothing" in printed
    assert "CUDA shows 1 of the node's 2" in printed
    assert "2 passed, 2 skipped, 0 failed" in printed


@pytest.mark.gpu
def test_passes_on_real_gpus(daemon, start):
    test = start(os.environ, "--json")
    checks = test.checks(0)
    gpus = [f"cuda:{ordinal}" for ordinal in range(len(test.report["gpus"]))]
    assert test.report["memory"] == "gpu"
    assert test.report["ranks_share_gpus"] == (len(gpus) == 1)
    assert results(checks, "pools") == dict.fromkeys(gpus, "passed")
    assert checks["copies", "cuda:0 to cuda:0"]["result"] == "passed"
    assert results(checks, "job") == dict.fromkeys(LIVES, "passed")
    for name in COLLECTIVES:
        assert checks["collectives", f"plain {name}"]["backend"].startswith("NCCL 2.")
        registered = checks["collectives", f"registered {name}"]
        used = set(registered["paths"]) <= {"network", "peer", "NVLS"}
        assert registered["result"] == ("passed" if used else "skipped")
    if any("as peers" in note for note in test.report["notes"]):
        assert checks["collectives", "symmetric all_reduce"]["result"] == "passed"
    assert subprocess.check_output(["gpumemctl", "pools"], text=True) == "no pools\n"


@pytest.mark.gpu
def test_a_hung_nccl_is_a_failure_and_the_job_still_runs(daemon, start):
    test = start(os.environ, "--only collectives,job --timeout 20s --json")

    def registers():
        return "-registered-" in subprocess.check_output(["gpumemctl", "pools"], text=True)

    eventually(registers)
    os.kill(test.members("collectives")[-1], signal.SIGSTOP)
    checks = test.checks(1)
    assert [check for check, _ in failures(checks)] == ["collectives"]
    assert results(checks, "job") == dict.fromkeys(LIVES, "passed")
    assert subprocess.check_output(["gpumemctl", "pools"], text=True) == "no pools\n"
