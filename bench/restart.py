"""From a kill back to training: gpumemd-run beside torchrun."""

import contextlib
import functools
import importlib.util
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from harness import Bench, private_daemon

LAUNCHERS = {"gpumemd-run": "gpumemd.run", "torchrun": "torch.distributed.run"}
PATIENCE_SECONDS = 180
SECONDS_BETWEEN_KILLS = 30
# The peer repeats itself from one kill to the next, so two periods stand for a whole run.
KILLS_OF_THE_PEER = 2

_Found = TypeVar("_Found")


class Event(NamedTuple):
    process: int
    at: float
    name: str


class Launch:
    """restart_job.py under a launcher."""

    def __init__(self, process: "subprocess.Popen[bytes]", folder: Path) -> None:
        self._process, self._folder = process, folder

    def events(self) -> list[Event]:
        lines = (self._folder / "log").read_text().split("\n")[:-1]
        return [Event(int(p), float(at), name) for p, at, name in (x.split(" ", 2) for x in lines)]

    def steps(self, but_of: int = 0, after: float = 0) -> list[Event]:
        return [
            e for e in self.events() if e.name.isdigit() and e.process != but_of and e.at > after
        ]

    def has_spare(self) -> bool:
        threads = Path(f"/proc/{self._process.pid}/task")
        with contextlib.suppress(OSError):
            children = " ".join(path.read_text() for path in threads.glob("*/children")).split()
            return any(Path(f"/proc/{c}/comm").read_text() == "gpumemd-spare\n" for c in children)
        return False

    def wait_for(self, find: Callable[[], _Found]) -> _Found:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := find()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("the job has ended or is stuck:\n" + self.output())
            time.sleep(0.1)
        return found

    def output(self) -> str:
        return (self._folder / "output").read_text()

    def signal_rank(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):  # Its successor has yet to log a line.
            os.kill(self.events()[-1].process, number)

    def ask_for_checkpoint(self) -> None:
        (self._folder / "save").touch()

    def print_restarts_that_were_not_warm(self) -> None:
        for line in self.output().splitlines():
            if "gpumemd-run: restart" in line and not line.endswith("; warm"):
                print(f"  {line}")


@contextlib.contextmanager
def launched(bench: Bench, launcher: str, *options: str) -> Iterator[Launch]:
    size = "124M" if bench.full_size else "tiny"
    script = Path(__file__).with_name("restart_job.py")
    # As docs/launcher.md sets up plain torchrun.
    settings = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "log").touch()
        command = [sys.executable, "-m", LAUNCHERS[launcher], "--standalone", "--max-restarts=999"]
        with (folder / "output").open("w") as output:
            process = subprocess.Popen(
                [*command, "--local-addr=127.0.0.1", script, folder, bench.device, size, *options],
                env=os.environ | settings,
                stdout=output,
                stderr=output,
            )
        job = Launch(process, folder)
        try:
            yield job
        finally:
            if job.events():
                job.signal_rank(signal.SIGCONT)
            process.terminate()
            process.wait()


@contextlib.contextmanager
def side_by_side(bench: Bench, jobs: dict[str, tuple[str, ...]]) -> Iterator[dict[str, Launch]]:
    """Starts a job with those options under each launcher, and stops its rank after a step.

    They share the wait for their first start. Only one at a time is then to be continued.
    """
    with private_daemon(), contextlib.ExitStack() as stack:
        started = {name: stack.enter_context(launched(bench, name, *jobs[name])) for name in jobs}
        for job in started.values():
            job.wait_for(job.steps)
            job.signal_rank(signal.SIGSTOP)
        yield started


def kill_and_follow(job: Launch) -> dict[str, float]:
    """The seconds of each phase from a SIGKILL to the end of the successor's first step."""
    job.signal_rank(signal.SIGCONT)
    job.wait_for(functools.partial(job.steps, after=time.monotonic() + 0.3))
    victim = job.steps()[-1].process
    killed = time.monotonic()
    os.kill(victim, signal.SIGKILL)
    while Path(f"/proc/{victim}").exists():
        time.sleep(0.002)
    gone = Event(victim, time.monotonic(), "the process's end, until the launcher has noticed")
    step = job.wait_for(functools.partial(job.steps, victim, killed))[0]
    job.signal_rank(signal.SIGSTOP)
    events = [e for e in job.events() if e.process == step.process and e.at < step.at]
    ends = [Event(0, killed, ""), gone, *events, step._replace(name="the first step")]
    return {end.name: end.at - start.at for start, end in itertools.pairwise(ends)}


def report_restarts(bench: Bench, title: str, times: list[float]) -> float:
    median = statistics.median(times)
    spread = f"({len(times)} of {min(times):.2f} to {max(times):.2f})"
    bench.report(f"{title}: kill to next step's end", median, "s", spread)
    return median


def report_phases(bench: Bench, title: str, rounds: list[dict[str, float]]) -> float:
    total = report_restarts(bench, title, [sum(phases.values()) for phases in rounds])
    for phase in rounds[0]:
        bench.report(f"  {phase}", statistics.median(each[phase] for each in rounds), "s")
    return total


def measure_restart(bench: Bench, title: str, options: tuple[str, ...]) -> None:
    rounds: dict[str, list[dict[str, float]]] = {launcher: [] for launcher in LAUNCHERS}
    with side_by_side(bench, dict.fromkeys(LAUNCHERS, options)) as jobs:
        ours = jobs["gpumemd-run"]
        for _ in range(bench.kills):
            for launcher in "torchrun", "gpumemd-run":
                # With few cores, the spare's imports would slow the peer's.
                if launcher == "gpumemd-run" or len(os.sched_getaffinity(0)) < 8:
                    ours.wait_for(ours.has_spare)
                rounds[launcher].append(kill_and_follow(jobs[launcher]))
                print(f"  A kill under {launcher}: {sum(rounds[launcher][-1].values()):.2f} s.")
        totals = {name: report_phases(bench, f"{title}, {name}", rounds[name]) for name in jobs}
        bench.report(f"{title}: sooner by", totals["torchrun"] / totals["gpumemd-run"], "times")
        ours.print_restarts_that_were_not_warm()


def measure_transformers(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        print("  Skipped: it needs transformers and accelerate.")
        return
    measure_restart(bench, "transformers", ("--transformers",))


def measure_profile(bench: Bench) -> None:
    """What is left in a warm restart of a job with DDP, a loader's workers and torch.compile."""
    with side_by_side(bench, {"gpumemd-run": ("--ddp", "--profile")}) as jobs:
        job, rounds = jobs["gpumemd-run"], []
        for _ in range(bench.kills):
            job.wait_for(job.has_spare)
            rounds.append(kill_and_follow(job))
        report_phases(bench, "compiled GPT-2, gpumemd-run", rounds)
        job.print_restarts_that_were_not_warm()


def sleep_until(at: float) -> None:
    time.sleep(max(at - time.monotonic(), 0))


def run_for(job: Launch, seconds: float, kills: int) -> tuple[float, list[float]]:
    """Kills the rank at even intervals, and asks for a checkpoint halfway between the kills.

    Returns the steps a second by which the job has advanced, and the seconds from each kill to
    the end of the next step.
    """
    job.signal_rank(signal.SIGCONT)
    first = job.wait_for(functools.partial(job.steps, after=time.monotonic()))[0]
    victims = []
    for period in range(kills):
        sleep_until(first.at + period * seconds / kills)
        job.ask_for_checkpoint()
        sleep_until(first.at + (period + 0.5) * seconds / kills)
        last = job.steps()[-1]
        victims.append((last.process, time.monotonic()))
        job.signal_rank(signal.SIGKILL)
        print(f"  A kill after {victims[-1][1] - first.at:.0f} s, at step {last.name}.")
    sleep_until(first.at + seconds)
    # A job that is still starting has the step that it will start from.
    last = job.wait_for(functools.partial(job.steps, after=first.at + seconds))[0]
    rate = (int(last.name) - int(first.name)) / seconds
    return rate, [job.steps(victim, at)[0].at - at for victim, at in victims]


def measure_goodput(bench: Bench) -> None:
    seconds = bench.minutes * 60
    gap = min(SECONDS_BETWEEN_KILLS, seconds)
    lengths = {"gpumemd-run": seconds, "torchrun": min(seconds, KILLS_OF_THE_PEER * gap)}
    print(
        f"  Killed every {gap:.0f} s: gpumemd-run for {seconds:.0f} s, and torchrun, with a "
        f"torch.save as often, for {lengths['torchrun']:.0f} s. Unbroken: {gap:.0f} s. "
        "The shares compare steps a second."
    )
    with side_by_side(bench, {"gpumemd-run": (), "torchrun": ("--checkpoints",)}) as jobs:
        ours = jobs["gpumemd-run"]
        ours.wait_for(ours.has_spare)
        unbroken, _ = run_for(ours, gap, kills=0)
        bench.report(f"unbroken, {gap:.0f} s", unbroken, "steps/s")
        for launcher, job in jobs.items():
            rate, restarts = run_for(job, lengths[launcher], round(lengths[launcher] / gap))
            job.signal_rank(signal.SIGSTOP)
            title = f"killed, {launcher}, {lengths[launcher]:.0f} s"
            bench.report(title, 100 * rate / unbroken, "%", f"({rate:.2f} steps/s)")
            report_restarts(bench, f"  {launcher}", restarts)
            job.print_restarts_that_were_not_warm()


SECTIONS = {
    "restart": functools.partial(measure_restart, title="GPT-2", options=()),
    "restart-ddp": functools.partial(measure_restart, title="GPT-2 in DDP", options=("--ddp",)),
    "restart-transformers": measure_transformers,
    "restart-profile": measure_profile,
    "goodput": measure_goodput,
}
