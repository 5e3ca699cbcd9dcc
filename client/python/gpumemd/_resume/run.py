"""A job that is open: its commits, its batches and its end."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from gpumemd import _log, _torch
from gpumemd._native import Handle, library
from gpumemd._resume import abi, abort_watch, cuda_graphs, finishing, generators, reports
from gpumemd._resume.agreement import on_all_or_none
from gpumemd._resume.feed import Feed
from gpumemd._resume.inventory import Inventory
from gpumemd._resume.job import Job
from gpumemd._resume.opener import Opener
from gpumemd._resume.snapshotter import Snapshotter
from gpumemd._resume.table import Table
from gpumemd._resume.takeover import take_over
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.pool import Pool
from gpumemd.snapshots import Snapshot, StrPath

_Batch = TypeVar("_Batch")

_open_runs: weakref.WeakSet["Run"] = weakref.WeakSet()


class Run:
    """A job whose state outlives its process. Get one from `gpumemd.resume`.

    Attributes:
        name: The job's name.
        pool: This rank's pool.
        resumed: Whether state was found, in the pools or in a snapshot.
        source: The copy that was taken: "live", "host" or "snapshot". None for a new job.
        steps_lost: How many steps the last process had committed beyond that copy.
        restored_from: The snapshot that was taken, or None.
        repaired: Whether release 0.1.0 left the job inside a commit, which is now complete.
        deaths: How many processes in a row have died at the step that was found.
    """

    pool: Pool

    def __init__(self, opener: Opener, job: Job, handle: Handle, snapshotter: Snapshotter) -> None:
        self.name = opener.name
        self._opener = opener
        self._job = job
        self._open_handle: Handle | None = handle
        self._process = os.getpid()
        self._snapshotter = snapshotter
        self._thread = threading.current_thread()
        self._troubles = reports.Troubles(self.name)
        self._is_saved = self._is_finished = False
        self._why_closed = "; call gpumemd.resume again"
        job.connect(handle)
        found = self._describe()
        self._feed = Feed(job, found.step)
        self._batches = self._feed.batches
        self.restored_from = os.fsdecode(found.snapshot) or None
        self.resumed = bool(found.resumed or found.snapshot)
        self.repaired = bool(found.repaired)
        self.deaths: int = found.deaths
        self.source: str | None = None
        self.steps_lost = 0
        self._last_progress = abi.RunProgressInfo(copied_step=-1, diverged_at=-1)
        self._stop_watch = weakref.finalize(self, abort_watch.start(job.device, job.group.size))
        self._unhook = weakref.finalize(self, job.unhook)
        self._unhook.atexit = False

    def _start(
        self, inventory: list[Inventory], initialize: Callable[[Any], object] | None
    ) -> None:
        """Takes the first scan out of the list, since it keeps the script's old memory alive."""
        job, action = self._job, f"resume {self.name!r}"
        found = self._describe()
        if self.resumed:
            must_begin, is_edited = take_over(
                self.name, job, inventory[0], self._handle, found, self._batches
            )
            self._feed.note_restored()
        else:
            with on_all_or_none(job.group, action):
                if self._opener.lineage or found.step:
                    job.edits.check_checkpoint(self.name, self._opener.arguments, job.group.rank)
                    job.edits.carry_out(self.name, (found.step, 0))
                job.prepare_new(self.name, inventory[0], initialize)
            job.placement.attach(Table([], job.settings(), b""))
            job.start(self.name, inventory[0])
            job.way_back.start_new_job()
            must_begin, is_edited = True, False
        inventory.clear()
        cuda_graphs.retire_stale(job.device)
        own = self.name + (f".rank{job.group.rank}" if job.group.rank else "")
        self.pool = Pool(Handle("pool", library.gpumemd_run_pool, self._handle), own)
        if must_begin:
            with on_all_or_none(job.group, action):
                record = self._record(is_first=not self.resumed)
            self._send(library.gpumemd_run_begin, *record)
        if not self._opener.host_copies and not self.resumed:
            self.protect()
        if job.device.type == "cuda":
            torch.cuda.empty_cache()  # The memory that the model has left.
        self._job_id = finishing.job_id(self._handle)
        progress = self._progress()
        reports.start(self._opener, self.pool.device, job.group.rank, self._describe(), progress)
        self.source, self.steps_lost = abi.SOURCES[progress.source], progress.steps_lost
        gave_up = progress.request == abi.REQUEST_APPLIED and bool(progress.request_note)
        self._snapshotter.begin(job.group, self.step, not self.resumed, gave_up or is_edited)
        self._feed.hold()
        _open_runs.add(self)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.close()
        else:
            self.abort()

    @property
    def step(self) -> int:
        """The next step to do. Each commit adds one."""
        return self._feed.step

    @property
    def epoch(self) -> int:
        """How many epochs `batches` has completed."""
        return self._batches.epoch

    @property
    def batch_index(self) -> int:
        """The place in its epoch of the batch that `batches` has given, or else of the next."""
        return self._feed.batch_index

    @property
    def lineage(self) -> str:
        """The last commit, its history and its settings. Keep it in a checkpoint, for `resume`."""
        return f"{finishing.lineage_of(self._handle)}\n{self._job.edits.arguments()}"

    @property
    def diverged_at(self) -> int | None:
        """The step that made the state non-finite, here or in the process that this one follows.

        It waits for the queued commits.
        """
        step = self._progress(wait=True).diverged_at
        return None if step < 0 else int(step)

    @property
    def copied_step(self) -> int | None:
        """The newest step that all ranks are known to have a host copy of. It does not wait."""
        step = self._progress().copied_step
        return None if step < 0 else int(step)

    @property
    def copy_every(self) -> int:
        """The commits from one host copy to the next, at present."""
        return int(self._progress().copy_every)

    @property
    def _handle(self) -> Handle:
        if self._open_handle is None:
            raise Error(f"run {self.name!r} is closed{self._why_closed}")
        if os.getpid() != self._process:
            raise Error(f"run {self.name!r} belongs to the parent of this forked process")
        return self._open_handle

    def _describe(self) -> abi.RunInfo:
        info = abi.RunInfo()
        library.gpumemd_run_describe(self._handle, ctypes.byref(info))
        return info

    def _stream(self) -> int | None:
        return _torch.current_stream(self._job.device)

    def _progress(self, wait: bool = False) -> abi.RunProgressInfo:
        """Logs whatever puts the job at risk. An ended run gives its last."""
        if self._open_handle is None:
            return self._last_progress
        info = abi.RunProgressInfo()
        library.gpumemd_run_progress(self._handle, wait, ctypes.byref(info))
        self._troubles.note(info)
        self._last_progress = info
        return info

    def commit(self) -> None:
        """Makes the state as it is now the one that a successor goes on from.

        Call it last in the loop's body. On a GPU it returns once the work is queued.
        """
        self._feed.step = self._describe().step
        self._feed.check_commit()
        self._job.check_commit()
        try:
            self._send(library.gpumemd_run_commit, *self._record())
        finally:
            # The native run may have committed just before a KeyboardInterrupt.
            self._feed.step = self._describe().step
        self._job.note_commit()
        self._progress()
        self._snapshotter.after_commit(self._handle, self.step, self._stream())

    def _record(self, is_first: bool = False) -> tuple[bytes, dict[str, Any]]:
        """Returns a commit's record, and the generators' states in it."""
        states = generators.capture(self._job.device)
        more = {"batches": self._batches.capture(), "generators": states, "is_first": is_first}
        return self._job.record(more), states

    def _send(self, commit: Callable[..., None], record: bytes, states: dict[str, Any]) -> None:
        job = self._job
        try:
            commit(self._handle, record, len(record), self._stream())
        except InvalidArgumentError as error:
            if (largest := job.largest_extra()) is None:
                raise
            raise InvalidArgumentError(f"{error}. The largest is extra[{largest!r}]") from None
        self._snapshotter.state = record, job.placement.table.description
        job.late.note_commit(states, in_body=self._feed.in_body)

    def protect(self) -> None:
        """Copies the last commit to host memory now, and waits for that. Collective.

        Call it before a change that no commit will follow, such as merging an adapter. With
        `host_copies=False` it writes the job's snapshot instead.
        """
        if self._opener.host_copies:
            library.gpumemd_run_protect(self._handle)
        else:
            self._snapshotter.save_now(self._handle, self.step, self._stream())
        self._progress()

    def snapshot(self, path: StrPath, *, staging: str = "auto") -> Snapshot:
        """Starts writing the last commit to a safetensors file, while training goes on.

        Every rank calls it, with one path on a file system that they share, before the tensors
        change again. With `staging="host"` it returns only once the step is in host memory.
        """
        return self._snapshotter.start(self._handle, self.step, self._stream(), path, staging)

    def batches(self, loader: Iterable[_Batch], steps: int | None = None) -> Iterator[_Batch]:
        """The loader's batches, from the first that no commit has consumed.

        With `steps`, it goes through as many epochs as it takes for `step` to get there.
        Without, it ends with the current epoch. A sampler's or a dataset's `set_epoch` is called
        for you.
        """
        return self._feed.open(loader, steps)

    def close(self, *, _save: bool = False) -> None:
        """Waits for the queued commits and ends the run. The pools stay for a successor.

        The model, the optimizers and `extra` get copies of their tensors, so that nothing done to
        them later reaches the job.
        """
        if self._open_handle is not None:
            if _save:  # This makes it collective.
                self._snapshotter.save_now(self._handle, self.step, self._stream())
                self._is_saved = True
            self._close()
            self._release(leave_pool=True)

    def _close(self) -> None:
        self._end(library.gpumemd_run_close)
        if self._job.late.stepped:
            _log.warning(
                f"an optimizer has stepped since the last commit of {self.name!r}, so a successor "
                "will not get that step; call run.commit() first"
            )

    def abort(self) -> None:
        """Like `close`, but it does not wait for a snapshot, and it counts as a death."""
        if self._open_handle is not None:
            self._release(leave_pool=True)

    def finish(self) -> None:
        """Brings the job's `snapshot` up to date, and then deletes its pools. Collective.

        The model and the optimizers keep their values. It may follow `close`.
        """
        if self._open_handle is not None and not self._save_last_commit():
            self.close()
        if self._open_handle is not None:
            self._end(library.gpumemd_run_finish)
            self._is_finished = True
            self._release(leave_pool=True)
        elif not self._is_finished:
            finishing.finish_closed(
                self._opener, self._job, self._job_id, self.step, self._is_saved
            )
            self._is_finished = True

    def _save_last_commit(self) -> bool:
        """Returns False if the tensors have changed or diverged, so that a copy must serve."""
        self._snapshotter.require_saved(self.step)
        try:
            self._snapshotter.save_now(self._handle, self.step, self._stream())
        except Error as error:
            if error.code != "ABORTED" and not self._progress(wait=True).divergence:
                raise finishing.not_saved(self.name, error) from None
            return False
        return True

    def _end(self, end: Callable[..., None]) -> None:
        self._feed.step = self._describe().step
        self._snapshotter.wait()
        with contextlib.suppress(Error):  # `end` reports it.
            self._progress(wait=True)
        end(self._handle, self._stream())

    def _release(self, leave_pool: bool) -> None:
        job = self._job
        _explain(sys.exc_info()[1] or getattr(sys, "last_value", None))
        self._snapshotter.release()
        self._unhook()
        self._open_handle = None
        if "pool" in vars(self):
            self.pool.close()
        self._feed.close()
        _open_runs.discard(self)
        try:
            if leave_pool:
                job.leave_pool()
                cuda_graphs.retire_stale(job.device)
        except RuntimeError as error:  # The GPU is full, or has faulted.
            effect = (
                "the deleted pool counts against your quota until the model is freed"
                if self._is_finished
                else "writing to it still changes the job's live copy"
            )
            _log.warning(f"cannot copy the model out of job {self.name!r} ({error}), so {effect}")
        finally:
            job.release()
            self._stop_watch()  # Last, since the above waits for the queued commits.


def end_earlier_run(name: str) -> None:
    """Closes the run that this thread has open under that name, as a notebook's cell leaves it."""
    for run in list(_open_runs):
        if (run.name, run._process, run._thread) == (name, os.getpid(), threading.current_thread()):
            run._why_closed = ", since gpumemd.resume has been called again with its name"
            try:
                run.close()
            except Error:  # The new run takes whatever copy is sound.
                run.abort()


@atexit.register
def _close_open_runs() -> None:
    """Lets queued commits finish, and tells a clean exit from a death."""
    crashed = getattr(sys, "last_value", None) is not None
    for run in list(_open_runs):
        if run._process == os.getpid():
            try:
                if not crashed:
                    run._close()
            except Error as error:
                _log.warning(f"job {run.name!r} stays at its last commit: {error}")
            run._release(leave_pool=False)


def _explain(error: BaseException | None) -> None:
    """PyTorch's own message names neither the pool nor a remedy."""
    if isinstance(error, RuntimeError) and "storage that is not resizable" in str(error):
        _log.error(
            "a weight, an optimizer's state or a buffer over 1 MiB lives in the job's pool, where "
            "resize_() cannot grow it; assign a new tensor instead, as in "
            "`self.cache = self.cache.new_empty(size)`"
        )
