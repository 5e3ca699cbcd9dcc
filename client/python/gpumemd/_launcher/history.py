"""The attempts of a launch on one node, and the lines that tell the user of them."""

import collections
import dataclasses
import math
import time
from pathlib import Path

from gpumemd._launcher.status import Status


@dataclasses.dataclass
class Attempt:
    """One start of the node's ranks."""

    folder: Path
    began: float = dataclasses.field(default_factory=time.monotonic)
    why_cold: str = ""
    ended: float = 0.0
    cause: str = ""
    is_over: bool = False  # Whether all its processes have gone.
    _mapped: set[Path] = dataclasses.field(default_factory=set)
    _records: dict[Path, Status] = dataclasses.field(default_factory=dict)

    def refresh(self) -> None:
        for path in self.folder.glob("*.status"):
            if path not in self._records:
                self._records[path] = Status.map(path)
                self._mapped.add(path)
        for path in list(self._mapped):
            # A copy holds no descriptor, and a launch may have thousands of records.
            if self._records[path].closed or self.is_over:
                self._records[path] = Status.from_buffer_copy(self._records[path])
                self._mapped.remove(path)

    @property
    def records(self) -> list[Status]:
        """One for each call of `resume` on each rank, the oldest first."""
        return sorted(self._records.values(), key=lambda record: record.opened)

    @property
    def jobs(self) -> dict[str, Status]:
        """For each job, the record of the rank that is furthest behind. The newest job is last."""
        newest = {(record.name, record.rank): record for record in self.records}
        jobs: dict[str, Status] = {}
        for record in newest.values():
            name = record.name.decode()
            if name not in jobs or record.step < jobs[name].step:
                jobs[name] = record
        return jobs

    @property
    def job(self) -> Status | None:
        """The job that was at work last."""
        return max(self.jobs.values(), key=lambda r: r.last_commit or r.opened, default=None)

    @property
    def last_open(self) -> Status | None:
        """A job that was never closed, or else the one that was closed last."""
        return max(self.jobs.values(), key=lambda record: record.closed or math.inf, default=None)

    @property
    def skipped(self) -> str:
        """The first exception that has ended a rank in code that a restart skips, or ""."""
        paths = sorted(self.folder.glob("*.skipped"), key=lambda path: path.stat().st_mtime_ns)
        return paths[0].read_text() if paths else ""

    def silence(self) -> float:
        """The seconds since any rank's last sign of progress."""
        records = self.records
        last = max((max(r.opened, r.last_commit, r.closed) for r in records), default=self.began)
        return time.monotonic() - last

    @property
    def start(self) -> str:
        """Whether it has started warm or cold, and why. The rank that did worst counts."""
        told = [path.read_text() for path in self.folder.glob("start.*") if path.stem == "start"]
        told += [f"cold, since {self.why_cold}"] * bool(self.why_cold)
        return min(told, key=lambda text: (text == "warm", text), default="warm")


class History:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self.attempts: list[Attempt] = []
        # The newest record of each job, from whichever attempt.
        self.jobs: dict[str, Status] = {}
        self._place: tuple[str, int] | None = None
        self._deaths: collections.Counter[tuple[str, int] | None] = collections.Counter()
        # The attempt whose end has yet to be told, and its place.
        self._untold: tuple[Attempt, tuple[str, int] | None] | None = None

    @property
    def where(self) -> str:
        return _where(self._place)

    def begin(self, folder: Path) -> None:
        self._untold = (self.attempts[-1], self._place) if self.attempts else None
        self.attempts.append(Attempt(folder))

    def refresh(self) -> None:
        """An attempt that has not got to `resume` is at the step where the last one ended."""
        attempt = self.attempts[-1]
        attempt.refresh()
        self.jobs |= attempt.jobs
        if (job := attempt.job) is not None:
            self._place = job.name.decode(), job.step

    def slowest_start(self) -> float:
        """The most seconds that an attempt has taken to its first commit, or else to `resume`."""
        firsts = ((each.records[0], each.began) for each in self.attempts if each.records)
        return max(((r.first_commit or r.opened) - began for r, began in firsts), default=0.0)

    def count_death(self) -> int:
        """Returns how many attempts have died at this step."""
        self._deaths[self._place] += 1
        return self._deaths[self._place]

    def restart_line(self) -> str | None:
        """Returns it once, when the new attempt has made a commit or has ended."""
        attempt = self.attempts[-1]
        job = attempt.job
        if self._untold is None or not (attempt.is_over or (job is not None and job.first_commit)):
            return None
        (last, place), self._untold = self._untold, None
        parts = [f"restart {len(self.attempts) - 1}: {last.cause} {_where(place)}"]
        if job is not None and place is not None and place[0] != job.name.decode():
            parts.append(f"went on with {job.name.decode()!r} from step {job.first_step}")
        elif job is not None:
            lost = max(job.steps_lost, place[1] - job.first_step if place else 0)
            parts.append(f"went on from step {job.first_step}, {count(lost, 'step')} lost")
        if job is not None and job.first_commit:
            parts.append(f"the next step was done after {job.first_commit - last.ended:.1f} s")
        else:
            parts.append(f"it ended after {attempt.ended - last.ended:.1f} s with no commit")
        return "; ".join([*parts, attempt.start])

    def summary(self) -> str:
        """Training is the time from `resume` to the last commit, less that of steps done again."""
        training = 0.0
        resumed_at: dict[str, int] = {}
        for attempt in reversed(self.attempts):
            for name, job in attempt.jobs.items():
                kept = min(job.step, resumed_at.get(name, job.step))
                if kept > job.first_step:
                    share = (kept - job.first_step) / (job.step - job.first_step)
                    training += (job.last_commit - job.opened) * share
                resumed_at[name] = min(job.first_step, kept)
        total = time.monotonic() - self._began
        restarts = count(max(len(self.attempts) - 1, 0), "restart")
        if not self.jobs:
            return f"ended after {total:.1f} s and {restarts}; no rank got through gpumemd.resume"
        return f"{training / total:.0%} of {total:.1f} s went to training, with {restarts}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _where(place: tuple[str, int] | None) -> str:
    return "before any step" if place is None else f"at step {place[1]}"
