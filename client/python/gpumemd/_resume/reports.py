"""What a run tells its user: how it has started, and what puts its state at risk."""

import math
import os
import time

from gpumemd import _log
from gpumemd._launcher import reporter
from gpumemd._resume import abi
from gpumemd._resume.opener import Opener

_REMINDER_SECONDS = 60


def start(
    opener: Opener, device: object, rank: int, found: abi.RunInfo, progress: abi.RunProgressInfo
) -> None:
    """Rank 0 prints one line for the job. The other ranks only log theirs."""
    name = opener.name
    message = _start_line(opener, f"{name!r} at step {found.step} on {device}", found, progress)
    _log.announce(message, is_warning=progress.steps_lost > 0, must_show=rank == 0)
    reporter.note_open(name, opener.own_file, rank, found.step, progress.steps_lost)
    if progress.diverged_at >= 0:
        _log.warning(
            f"{name!r} diverged at step {progress.diverged_at}, and may again unless that step's "
            "batch is skipped or its cause removed; see run.diverged_at"
        )
    if found.deaths > 1:
        _log.warning(
            f"{found.deaths} processes in a row have died at step {found.step} of {name!r}; that "
            "step or its batch may be the cause"
        )


def _start_line(
    opener: Opener, where: str, found: abi.RunInfo, progress: abi.RunProgressInfo
) -> str:
    note, lost = _text(progress.request_note), progress.steps_lost
    snapshot = f"the snapshot {os.fsdecode(found.snapshot)!r}" if found.snapshot else ""
    if progress.request == abi.REQUEST_APPLIED:
        if opener.fresh:
            line = f"started {where} afresh"
        else:
            line = f"went back to {where}, from {snapshot or 'the checkpoint that was loaded'}"
        return f"{line}, {note}" if note else line
    if snapshot:
        line = f"restored {where}, from {snapshot}"
    elif found.resumed:
        copy = "the live copy" if abi.SOURCES[progress.source] == "live" else "a host copy"
        line = f"resumed {where}, from {copy}, committed {_duration(found.age_seconds)} ago"
    elif found.step:
        line = f"started {where}, from the checkpoint that was loaded"
    else:
        line = f"started {where}"
        if opener.files:
            paths = " or ".join(repr(os.fsdecode(path)) for path in opener.files)
            line += f", having found no steps at {paths}"
    if found.repaired:
        line += ", after finishing an interrupted update"
    if found.lost:
        line += f", since {_text(found.lost)}"
    if lost or found.resumed:
        line += f"; {lost} step{'' if lost == 1 else 's'} lost"
    return f"{line}; {note}" if note else line


class Troubles:
    """Logs a divergence or a loss of protection when it appears, and then each minute."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._told_at: dict[str, float] = {}

    def note(self, progress: abi.RunProgressInfo) -> None:
        if progress.divergence or progress.unprotected or self._told_at:
            self._follow("divergence", progress.divergence)
            if self._follow("protection", progress.unprotected):
                _log.warning(f"job {self._name!r} is protected again")

    def _follow(self, kind: str, trouble: bytes | None) -> bool:
        """Returns whether trouble of that kind has just ended."""
        if not trouble:
            return self._told_at.pop(kind, None) is not None
        if time.monotonic() >= self._told_at.get(kind, -math.inf) + _REMINDER_SECONDS:
            self._told_at[kind] = time.monotonic()
            _log.error(_text(trouble))
        return False


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"
