"""Decides what a launch does about deaths, hangs and signals. It knows nothing of PyTorch."""

import collections
import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpumemd._launcher import daemon, plan, stacks, status
from gpumemd._launcher.history import Attempt, History, count
from gpumemd._launcher.processes import Processes
from gpumemd._launcher.status import Status
from gpumemd.errors import Error

# How long live ranks get to reach a commit at which they save the job. On one node the daemon's
# copy serves if they do not. On several there is no other way, so they get most of a usual grace.
_SECONDS_TO_BEGIN_SAVING = {"one node": 3.0, "several": 20.0}
_SECONDS_TO_AWAIT_DAEMON = 120.0


def say(message: str) -> None:
    """The job goes on if nobody reads it, as when the terminal or `tee` has gone."""
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stream:
        stream.write(os.fsencode(f"gpumemd-run: {message}\n"))


class Limits(NamedTuple):
    max_deaths: int
    hang_timeout: float | None
    start_timeout: float
    monitor_interval: float


class Supervisor:
    def __init__(self, limits: Limits, processes: Processes) -> None:
        self.processes = processes
        # Whether a signal has ended the launch, so that no restart waits for the ranks to stop.
        self.is_ending = False
        self._limits = limits
        self._history = History()
        self._ranks: list[int] = []
        self._is_alone = True
        # The step that this launcher has brought each job's snapshot to.
        self._saved: dict[str, int] = {}
        # The jobs that earlier attempts have finished, and whether this one has begun one again.
        self._finished: set[str] = set()
        self._has_begun_again = False
        self._skipped: collections.Counter[str] = collections.Counter()
        self._daemon_directory = daemon.own_directory()
        # When `watch` last looked for a hang, and since when it has done so without a long pause.
        self._watched = self._watching_since = time.monotonic()

    @property
    def attempt(self) -> Attempt:
        return self._history.attempts[-1]

    def begin_attempt(self, ranks: Iterable[int], nodes: int) -> None:
        self._ranks, self._is_alone = list(ranks), nodes == 1
        if attempts := self._history.attempts:
            last = self.attempt.last_open
            earlier = {name: job for name, job in self.attempt.jobs.items() if job is not last}
            self._finished |= {name for name, job in earlier.items() if _has_finished(job)}
            shutil.rmtree(self.attempt.folder, ignore_errors=True)
            try:
                self._bring_daemon_back()
            except Error as error:  # It may be back by the time that the ranks need it.
                say(f"restarting without a daemon: {error}")
        folder = self.processes.folder / f"attempt.{len(attempts)}"
        folder.mkdir(parents=True)
        os.environ[plan.FOLDER] = str(folder)
        self._history.begin(folder)
        self._watched = time.monotonic()

    @property
    def restarts(self) -> int:
        return len(self._history.attempts) - 1

    def _bring_daemon_back(self) -> None:
        """A new daemon in place of the node's would hide that one, and the job's state with it."""
        if daemon.answers():
            return
        if self._daemon_directory is not None:
            start_daemon(self._daemon_directory)
            return
        say("waiting for the node's daemon, which does not answer")
        deadline = time.monotonic() + _SECONDS_TO_AWAIT_DAEMON
        while not daemon.answers():
            if time.monotonic() > deadline:
                raise Error(f"the node's daemon has been away for {_SECONDS_TO_AWAIT_DAEMON:.0f} s")
            time.sleep(0.1)

    def watch(self) -> None:
        """Call it often while the ranks run."""
        self._follow()
        self.processes.forget_ended_ranks()
        if self._finished and not self.attempt.cause:
            self._look_for_finished_job()
        # Until then, a spare's imports would take cores from the ranks' own start.
        if any(record.first_commit for record in self.attempt.records):
            self.processes.keep_spares()
        if self._limits.hang_timeout is not None and not self.attempt.cause:
            self._look_for_hang(self._limits.hang_timeout)

    def _look_for_finished_job(self) -> None:
        """A script of several jobs may skip those that are done, or find them in snapshots."""
        for name, job in self.attempt.jobs.items():
            if name in self._finished and job.first_step == 0:
                self._has_begun_again = True
                self.attempt.cause = f"the restart began {name!r} again"
                self.processes.kill_ranks()

    def _look_for_hang(self, timeout: float) -> None:
        """A scheduler that suspends the job stops the launcher too, and that time is no hang."""
        now = time.monotonic()
        if now - self._watched > self._limits.monitor_interval + timeout / 2:
            self._watching_since = now
        self._watched = now
        seconds = self.attempt.silence()
        if min(seconds, now - self._watching_since) > timeout + self._allowance():
            self._end_hang(seconds)

    def _allowance(self) -> float:
        """A first step is slow: it loads kernels, compiles, and has the loader catch up."""
        records = [record for record in self.attempt.records if not record.closed]
        if not records:
            return self._limits.start_timeout
        return 0.0 if any(r.first_commit for r in records) else self._history.slowest_start()

    def _follow(self) -> None:
        self._history.refresh()
        if line := self._history.restart_line():
            say(line)

    def _end_hang(self, seconds: float) -> None:
        self.attempt.cause = f"the job hung for {seconds:.0f} s"
        self.attempt.ended = time.monotonic()
        # The other nodes' launchers need their ranks alive to print them too.
        found = stacks.collect(str(self.attempt.folder), 0.5 if self._is_alone else 2.0)
        for rank in self._ranks:
            stack = found.get(rank, "").rstrip() or "It gave none: it is stopped, or not Python."
            say(f"no commit for {seconds:.0f} s; the stack of rank {rank}:\n{stack}")
        self.processes.kill_ranks()

    def end_attempt(self, cause: str) -> None:
        """Call it once the ranks have ended. A cause that is already known stays."""
        self.processes.end_ranks()
        if self._history.attempts:
            self.attempt.cause = self.attempt.cause or cause
            self.attempt.ended = self.attempt.ended or time.monotonic()
            self.attempt.is_over = True
            self._follow()

    def may_restart(self, restarts_left: int) -> bool:
        """Call it after a failed attempt. If the job is to end, it says why."""
        deaths, job = self._history.count_death(), self.attempt.last_open
        if skipped := self.attempt.skipped:
            self._skipped[skipped] += 1
            self.attempt.cause += f" after its commit ({skipped})"
        if self._has_begun_again:
            say(
                f"stopping: {self.attempt.cause}, which had finished; have the script skip the "
                "jobs that are done, or give each a snapshot, and launch it again"
            )
            return False
        if job is not None and _has_finished(job):
            reason = "the job had finished, and a restart would begin it again"
        elif self._skipped[skipped] >= self._limits.max_deaths > deaths:
            times = count(self._skipped[skipped], "attempt")
            reason = f"that has ended {times}, while each restart skips that code (--max-deaths)"
        elif deaths >= self._limits.max_deaths:
            reason = f"{count(deaths, 'attempt')} ended there (--max-deaths)"
        elif restarts_left <= 0:
            reason = "no restarts are left (--max-restarts)"
        else:
            return True
        say(f"stopping: {self.attempt.cause} {self._history.where}, and {reason}")
        return False

    def ask_ranks_to_save(self, all_live: Callable[[], bool]) -> None:
        """Ranks that have saved wait inside their commit until `release_ranks`."""
        if not self._history.attempts:
            return
        self._history.refresh()
        records = [each for each in self.attempt.records if each.snapshot and not each.closed]
        for record in records:
            record.saving = status.ASKED
        patience = _SECONDS_TO_BEGIN_SAVING["one node" if self._is_alone else "several"]
        deadline = time.monotonic() + patience
        while all_live() and (states := {each.saving for each in records if not each.closed}):
            is_late = time.monotonic() > deadline or status.ANSWERED in states
            if is_late and status.WRITING not in states:
                break
            time.sleep(0.01)
        for name, record in {each.name.decode(): each for each in records}.items():
            if (step := max(r.saved_step for r in records if r.name == record.name)) >= 0:
                self._note_saved(name, record, step)

    def release_ranks(self) -> None:
        for record in self.attempt.records if self._history.attempts else ():
            record.saving = status.RELEASED

    def save_from_daemon(self) -> None:
        """Brings up to date each snapshot that lacks its job's last step."""
        if self._history.attempts:
            self._history.refresh()
        for name, job in self._history.jobs.items():
            # A job at step 0 has nothing to lose, and its file would bind the mended script.
            if not job.snapshot or job.step in (0, self._saved.get(name)):
                continue
            if not self._is_alone:
                if job.saved_step >= 0:  # Another node's launcher has asked for it.
                    self._note_saved(name, job, job.saved_step)
                elif name not in self._saved and not daemon.has_lost(name, job.rank):
                    say(f"{name!r} was not saved: on several nodes, that takes live ranks")
                    self._saved[name] = job.step
                continue
            try:
                self._bring_daemon_back()
                if not daemon.has_lost(name, job.rank):
                    self._note_saved(
                        name, job, daemon.write_snapshot(name, os.fsdecode(job.snapshot))
                    )
            except Error as error:
                say(f"{name!r} was not saved: {error}")

    def _note_saved(self, name: str, job: Status, step: int) -> None:
        if self._saved.get(name) != step:
            say(f"saved step {step} of {name!r} to {os.fsdecode(job.snapshot)}")
        self._saved[name] = step

    def report_end(self, has_failed: bool) -> None:
        for name, job in self._history.jobs.items() if has_failed else ():
            if job.step and not daemon.has_lost(name, job.rank):
                say(f"the state of {name!r} stays with the daemon; start the job again to go on")
        say(self._history.summary())


def _has_finished(job: Status) -> bool:
    return bool(job.closed) and daemon.has_lost(job.name.decode(), job.rank)


def start_daemon(directory: str | None = None) -> None:
    say(f"started a daemon in {daemon.start(directory)}; it keeps jobs until `gpumemctl down`")
