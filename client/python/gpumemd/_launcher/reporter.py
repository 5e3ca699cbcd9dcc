"""A job's side of gpumemd-run: reports its commits, and saves it when the launcher asks.

Under any other launcher, these functions do nothing.
"""

import atexit
import contextlib
import os
import sys
import time
from typing import Any

from gpumemd import _log
from gpumemd._launcher import plan, skipped_code, stacks, status
from gpumemd._launcher.status import Status
from gpumemd._resume.agreement import gather
from gpumemd.errors import Error

# Several ranks must save the same step, so about this often they ask each other whether to.
SECONDS_BETWEEN_POLLS = 1.0

_reporters: dict[str, "_Reporter"] = {}
_at_last_commit: skipped_code.Lines = {}


def note_resume() -> None:
    """Call it before `resume` has changed anything: a spare may yet have to start anew."""
    if (folder := os.environ.get(plan.FOLDER)) is not None:
        if (observer := _observer()) is not None:
            observer.note_resume()
        with contextlib.suppress(OSError):  # `note_open` reports it.
            stacks.listen(folder)


def note_open(name: str, snapshot: bytes | None, rank: int, step: int, steps_lost: int) -> None:
    if (folder := os.environ.get(plan.FOLDER)) is None:
        return
    record = Status(rank, step, steps_lost, step, saved_step=-1, opened=time.monotonic())
    record.name, record.snapshot = name.encode(), snapshot or b""
    try:
        record = record.publish(folder)
    except OSError as error:  # It still takes part in the other ranks' polls.
        _log.warning(f"gpumemd-run will not see this rank's commits: {error}")
    _reporters[name] = _Reporter(record)


def note_commit(name: str) -> None:
    """Collective."""
    global _at_last_commit  # noqa: PLW0603
    if (reporter := _reporters.get(name)) is not None:
        _at_last_commit = skipped_code.current_lines()
        reporter.note_commit(name)


def note_close(name: str) -> None:
    if (reporter := _reporters.pop(name, None)) is not None:
        reporter.record.closed = time.monotonic()


@atexit.register
def _note_skipped_code() -> None:
    error, folder = getattr(sys, "last_value", None), os.environ.get(plan.FOLDER)
    if error is not None and folder and (place := skipped_code.describe(error, _at_last_commit)):
        with contextlib.suppress(OSError):
            plan.write_file(os.path.join(folder, f"{os.getpid()}.skipped"), place)


def _observer() -> Any:
    """The hook has loaded its own copy of this package, if it has run in this process."""
    return getattr(sys.modules.get("_gpumemd_launcher.spare"), "observer", None)


class _Reporter:
    def __init__(self, record: Status) -> None:
        self.record = record
        self._has_snapshot = bool(record.snapshot)
        self._last_poll = record.step, record.opened
        self._next_poll = record.step + 1

    def note_commit(self, name: str) -> None:
        record = self.record
        record.step += 1
        record.last_commit = time.monotonic()
        if not record.first_commit:
            record.first_commit = record.last_commit
            if (observer := _observer()) is not None:
                try:
                    observer.note_commit()
                except Exception as error:  # It looks into every module, whatever that may hold.
                    _log.warning(f"this rank will get no spare, and restart cold: {error!r}")
        if self._has_snapshot and (record.step >= self._next_poll or record.saving == status.ASKED):
            # That module imports this one, and is loaded since a run is open.
            runs = sys.modules["gpumemd._resume.run"]._open_runs
            run = next(each for each in runs if each.name == name)
            if self._is_asked(run._job.group):
                self._save(run)

    def _is_asked(self, ranks: Any) -> bool:
        """Whether any rank's launcher has asked. Rank 0's pace sets the step of the next poll."""
        step, now = self.record.step, self.record.last_commit
        is_asked = bool(self.record.saving == status.ASKED)
        if ranks.size == 1:
            self._next_poll = sys.maxsize
            return is_asked
        if step < self._next_poll:
            return False
        steps, seconds = step - self._last_poll[0], now - self._last_poll[1]
        gap = max(1, int(steps * min(SECONDS_BETWEEN_POLLS / max(seconds, 1e-9), 2)))
        answers = [each.split() for each in gather(ranks, f"{is_asked:d} {gap}")]
        self._last_poll, self._next_poll = (step, now), step + int(answers[0][1])
        return any(asked == "1" for asked, _ in answers)

    def _save(self, run: Any) -> None:
        record = self.record
        if record.saving == status.ASKED:
            record.saving = status.WRITING
        try:
            run._snapshotter.save_now(run._handle, run.step, run._stream())
            record.saved_step = run.step
        except Error as error:
            _log.warning(f"step {run.step} was not saved: {error}")
        # The launcher's signal is to find the rank here, at the step that the file has.
        if record.saving in (status.ASKED, status.WRITING):
            record.saving = status.ANSWERED
        while record.saving == status.ANSWERED:
            time.sleep(0.01)
