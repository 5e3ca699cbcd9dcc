"""A run's snapshots: one at a time, on request and by period."""

import contextlib
import operator
import os

import torch

from gpumemd import _log, _native
from gpumemd._collectives.native import NativeCommunicator
from gpumemd._native import Handle, library
from gpumemd._resume import stored_state
from gpumemd._resume.agreement import gather
from gpumemd._resume.period import Period
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.snapshots import Snapshot, StrPath


class Snapshotter:
    """`own_file` is the absolute path of the file that the job keeps up to date, if it has one."""

    def __init__(self, own_file: bytes | None, every: int | None) -> None:
        if every is not None and (own_file is None or operator.index(every) < 1):
            raise InvalidArgumentError(
                "`snapshot_every` needs a path as `snapshot`, and must be 1 or more steps"
            )
        self._path = None if own_file is None else os.fsdecode(own_file)
        self._every = every
        self._period: Period | None = None
        self._is_overdue = False
        self._writer: Handle | None = None
        self._last: Snapshot | None = None
        self._last_own: Snapshot | None = None
        # The record and the description of this process's last commit.
        self.state: tuple[bytes, bytes] | None = None
        self._state_tried = False

    def require_same_on(self, ranks: NativeCommunicator) -> None:
        """Collective. A rank that wrote a snapshot alone would wait for the others."""
        own = f"{self._path is None} {self._every and operator.index(self._every)}"
        if ranks.size > 1 and len(set(gather(ranks, own))) > 1:
            raise InvalidArgumentError(
                "only some ranks pass `snapshot`, or they differ in `snapshot_every`; pass the "
                "same on all, since each writes its part of the file"
            )

    def begin(self, ranks: NativeCommunicator, step: int, is_new: bool, gave_up: bool) -> None:
        """`gave_up` says that the file may hold a state which the user no longer wants.

        The next commit then replaces it, since a start on another node would take it.
        """
        if self._path is not None:
            self._is_overdue = gave_up
            if self._every is None:
                self._period = Period(self._path, ranks, step, is_new)

    def start(
        self, run: Handle, step: int, stream: int | None, path: StrPath, staging: str
    ) -> Snapshot:
        if staging not in ("auto", "host"):
            raise InvalidArgumentError(f'staging is {staging!r}; it must be "auto" or "host"')
        encoded = _native.encode_path(path)
        if self._last is not None and not self._last.done():
            _log.info(f"waiting for the snapshot of step {self._last.step} before the next")
        self.wait()
        if self._writer is None:
            self._writer = Handle("snapshot_writer", library.gpumemd_snapshot_writer_create)
        library.gpumemd_snapshot_writer_start(self._writer, run, encoded, staging == "host", stream)
        self._last = Snapshot(self._writer, os.fsdecode(encoded), step)
        self._try_state()
        return self._last

    def _try_state(self) -> None:
        """Once, so that the user does not first learn of a refusal when the node is lost."""
        if self.state is None or self._state_tried:
            return
        self._state_tried = True
        try:
            stored_state.load(*self.state, torch.device("cpu"))
        except Error as error:
            _log.warning(f"resume will refuse this job's snapshots as things stand: {error}")

    def after_commit(self, run: Handle, step: int, stream: int | None) -> None:
        """A failure is logged, since stopping the job would not make its state any safer."""
        is_writing = self._last is not None and not self._last.done()
        try:
            if self._period is not None:
                is_due = self._period.is_due(step, is_writing)
            else:
                is_due = self._every is not None and step % self._every == 0
            if is_due or self._is_overdue:
                self._start_own(run, step, stream)
        except Error as error:
            _log.warning(f"step {step} was not saved: {error}")

    def _start_own(self, run: Handle, step: int, stream: int | None) -> Snapshot:
        assert self._path is not None
        self._is_overdue, self._last_own = False, None
        if self._period is not None:
            self._period.restart()
        self._last_own = self.start(run, step, stream, self._path, "auto")
        return self._last_own

    def save_now(self, run: Handle, step: int, stream: int | None) -> None:
        """Collective. Returns once the job's own file, if it has one, holds the last commit."""
        if self._path is None:
            return
        self.wait()
        last = self._last_own
        if last is None or last.step != step or last._error is not None:
            self._start_own(run, step, stream).wait()

    def wait(self) -> None:
        if self._last is not None:
            with contextlib.suppress(Error):  # It has been logged.
                self._last.wait()

    def require_saved(self, step: int) -> None:
        """Before the pool is deleted: raises, once, if a snapshot that was asked for has failed."""
        self.wait()
        last, self._last = self._last, None
        if last is not None and last is not self._last_own and last.step == step:
            last.wait()

    def release(self) -> None:
        if self._last is not None:
            self._last._give_up()
        self._last = self._last_own = self._writer = None
