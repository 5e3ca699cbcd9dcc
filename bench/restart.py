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


@contextlib.contextmanager
def launched(bench: Bench, launcher: str, *options: str) -> Iterator[Launch]:
    size = "124M" if bench.full_size else "tiny"
    script = Path(__file__).with_name("restart_job.py")
    # As docs/launcher.md sets up plain torchrun.
    settings = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
    with private_daemon(), tempfile.TemporaryDirectory() as name:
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
        try:
            yield Launch(process, folder)
        finally:
            process.terminate()
            process.wait()


def kill_and_follow(job: Launch) -> dict[str, float]:
    """The seconds of each phase from a SIGKILL to the end of the successor's first step."""
    victim = job.steps()[-1].process
    killed = time.monotonic()
    os.kill(victim, signal.SIGKILL)
    step = job.wait_for(functools.partial(job.steps, victim, killed))[0]
    events = [e for e in job.events() if e.process == step.process and e.at < step.at]
    ends = [Event(0, killed, ""), *events, step._replace(name="the first step")]
    return {end.name: end.at - start.at for start, end in itertools.pairwise(ends)}


def measure_restart(bench: Bench, title: str, options: tuple[str, ...]) -> None:
    totals = {}
    for launcher in LAUNCHERS:
        with launched(bench, launcher, *options) as job:
            job.wait_for(job.steps)
            rounds = []
            for _ in range(bench.kills):
                if launcher == "gpumemd-run":
                    job.wait_for(job.has_spare)
                time.sleep(0.5)
                rounds.append(kill_and_follow(job))
            starts = [line for line in job.output().splitlines() if "gpumemd-run: restart" in line]
        times = [sum(phases.values()) for phases in rounds]
        totals[launcher] = statistics.median(times)
        spread = f"({min(times):.2f} to {max(times):.2f})"
        bench.report(f"{title}, {launcher}: kill to next step's end", totals[launcher], "s", spread)
        for phase in rounds[0]:
            bench.report(f"  {phase}", statistics.median(each[phase] for each in rounds), "s")
        for line in starts:
            if not line.endswith("; warm"):
                print(f"  {line}")
    bench.report(f"{title}: sooner by", totals["torchrun"] / totals["gpumemd-run"], "times")


def measure_transformers(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        print("  Skipped: it needs transformers and accelerate.")
        return
    measure_restart(bench, "transformers", ("--transformers",))


def steps_made(bench: Bench, launcher: str, is_killed: bool, *options: str) -> int:
    """The steps by which the job has advanced at the end, counting from its first."""
    seconds, gap = lengths(bench)
    with launched(bench, launcher, *options) as job:
        job.wait_for(job.steps)
        # Checkpoints are written at the multiples of `gap`, and the kills come halfway between.
        start = (time.monotonic() // gap + 1) * gap
        kills = [start + (n + 0.5) * gap for n in range(round(seconds / gap))] * is_killed
        for at in kills:
            time.sleep(max(at - time.monotonic(), 0))
            with contextlib.suppress(ProcessLookupError):  # Its successor has yet to log a line.
                os.kill(job.events()[-1].process, signal.SIGKILL)
        time.sleep(max(start + seconds - time.monotonic(), 0))
        # A job that is still starting has the step that it will start from.
        last = job.wait_for(functools.partial(job.steps, after=start + seconds))[0]
        return int(last.name) - int(job.steps(after=start)[0].name)


def lengths(bench: Bench) -> tuple[float, float]:
    """The seconds of a run, and between its kills."""
    seconds = bench.minutes * 60
    return seconds, min(SECONDS_BETWEEN_KILLS, seconds)


def measure_goodput(bench: Bench) -> None:
    seconds, gap = lengths(bench)
    print(f"  Three runs of {seconds:.0f} s. Two are killed every {gap:.0f} s.")
    unbroken = steps_made(bench, "gpumemd-run", False)
    bench.report("unbroken", unbroken, "steps")
    for title, launcher, options in (
        ("killed, gpumemd-run", "gpumemd-run", ()),
        (
            f"killed, torchrun, torch.save every {gap:.0f} s",
            "torchrun",
            (f"--checkpoint-every={gap}",),
        ),
    ):
        steps = steps_made(bench, launcher, True, *options)
        bench.report(title, 100 * steps / unbroken, "%", f"({steps} steps)")


SECTIONS = {
    "restart": functools.partial(measure_restart, title="GPT-2", options=()),
    "restart-ddp": functools.partial(measure_restart, title="GPT-2 in DDP", options=("--ddp",)),
    "restart-transformers": measure_transformers,
    "goodput": measure_goodput,
}
