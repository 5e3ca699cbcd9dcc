"""gpumemd.resume."""

import atexit
import ctypes
import functools
import operator
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from gpumemd import _abi, _log, _native, _torch
from gpumemd._native import Handle, library
from gpumemd._resume import abort_watch, generators, stored_state
from gpumemd._resume.agreement import on_all_or_none
from gpumemd._resume.batches import Batches
from gpumemd._resume.job import Job, Optimizer, default_group
from gpumemd._resume.late_changes import LateChanges
from gpumemd._resume.loader import Source
from gpumemd._resume.snapshotter import Snapshotter
from gpumemd._resume.stage import Staging
from gpumemd.communicator import native_communicator
from gpumemd.errors import Error, InvalidArgumentError, RunFinishedError
from gpumemd.pool import Pool
from gpumemd.snapshots import Snapshot, StrPath, _encode_path

_Batch = TypeVar("_Batch")

_PICKLE_PROTOCOL = 5

_open_runs: weakref.WeakSet["Run"] = weakref.WeakSet()


class NoStateError(Exception):
    """A job that had to exist is new. The model and the optimizers are as they were."""


def resume(
    name: str,
    model: torch.nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    extra: Mapping[str, Any] | None = None,
    *,
    group: object = None,
    fresh: bool = False,
    standby: bool = False,
    device: object = None,
    initialize: Callable[[Any], object] | None = None,
    first_step: int = 0,
    snapshot: StrPath | None = None,
    snapshot_every: int | None = None,
    fallback: StrPath | None = None,
    _must_exist: bool = False,
) -> "Run":
    """Keeps a job's state in the durable pool `name`, and goes on from its last whole step.

    The first time, the model's tensors and the optimizers' state move into the pool. Later they
    are attached to what is there, with no copy, and `extra` and the random generators are set to
    what the last commit saw.

    Args:
        name: The job's pool.
        model: One module; wrap several in a ModuleDict. It may be on the meta device.
        optimizer: One of gpumemd.optimizers, or several, which then commit as one.
        extra: Dicts, torch.Generators and objects with `state_dict`, such as schedulers and a
            loss scaler: 16 MiB in all, pickled.
        group: The job's ranks, as a torch process group or a gpumemd Communicator. By default it
            is a DistributedFusedAdam's, or torch's default group if there is one. This call,
            `commit` and `finish` are then collective.
        fresh: Discards any state that the job has.
        standby: Waits for the job's live writer to end, where it would otherwise be refused.
        device: Where to train. By default it is where the model is, or for a meta model the
            current GPU if there is one.
        initialize: Called with the model, once it is in the pool, when the job is new. A meta
            model needs it.
        first_step: The `step` of a new job, for one that starts from a checkpoint.
        snapshot: A file that is replaced by a snapshot every `snapshot_every` steps.
        fallback: A snapshot to go on from if the job's pools are gone, unless `snapshot` holds a
            later step.
    """
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    optimizers = list(map(_unwrapped, given))
    group = default_group(optimizers) if group is None else group
    with on_all_or_none(native_communicator(group, "cpu"), f"resume {name!r}"):
        if not isinstance(model, torch.nn.Module):
            raise InvalidArgumentError("the model must be a Module; wrap several in a ModuleDict")
        if not isinstance(extra, Mapping | None):
            raise InvalidArgumentError(
                'extra must map names to objects, as in {"scheduler": scheduler}'
            )
        if not 0 <= operator.index(first_step) < 2**62:
            raise InvalidArgumentError(f"first_step is {first_step}; it must be 0 or more")
        snapshotter = Snapshotter(snapshot, snapshot_every)
        job = Job(model, optimizers, extra or {}, device)
        paths = snapshot, fallback
        job.fallback.paths = [_encode_path(path) for path in paths if path is not None]
        job.fallback.first_is_own = snapshot is not None
        _pickle(job.extras.capture())  # Fails before a pool exists.
        client = _native.connect()
    job.join(group)
    flags = _abi.RUN_FRESH * bool(fresh) | _abi.RUN_STANDBY * bool(standby)
    try:
        handle = job.open(client, name, flags, operator.index(first_step))
    except Error as error:
        if standby and error.code == "ALREADY_EXISTS":
            raise RunFinishedError(str(error)) from None
        raise
    fill = functools.partial(initialize, model) if initialize else None
    return Run(name, job, handle, fill, snapshotter, _must_exist)


class Run:
    """A job that changes one whole step at a time. Get one from `gpumemd.resume`.

    Attributes:
        name: The job's name.
        pool: This rank's pool.
        resumed: Whether state was found, in the pool or in a snapshot.
        restored_from: That snapshot, or None.
        repaired: Whether the last process was killed inside a commit, which is now complete.
        deaths: How many processes in a row have died at the step that was found.
    """

    def __init__(
        self,
        name: str,
        job: Job,
        handle: Handle,
        initialize: Callable[[], object] | None,
        snapshotter: Snapshotter,
        must_exist: bool,
    ) -> None:
        self.name = name
        self._job = job
        self._open_handle: Handle | None = handle
        self._process = os.getpid()
        self._batches = Batches()
        self._snapshotter = snapshotter
        self._stages: list[Staging] = []
        self._late = LateChanges(job.extras, job.device)
        # The step at which `batches` gave the batch that the loop has in hand.
        self._batch_step: int | None = None
        own = name + (f".rank{job.group.rank}" if job.group.rank else "")
        self.pool = Pool(Handle("pool", library.gpumemd_run_pool, handle), own)
        found = self._describe()
        self._commits: int = found.step
        self.restored_from = os.fsdecode(found.snapshot) or None
        self.resumed = bool(found.resumed or found.snapshot)
        self.repaired = bool(found.repaired)
        self.deaths: int = found.deaths
        self._voted = False
        self._stop_watch = weakref.finalize(self, abort_watch.start(job.device, job.group.size))
        try:
            if self.resumed:
                self._take_over(found)
            elif must_exist:
                raise NoStateError
            else:
                self._begin(initialize)
        except BaseException:
            # Once this rank has voted, a peer may have decided, and needs this pool to follow.
            if not found.resumed and not (self._voted and job.group.size > 1):
                self.pool.delete()
            self._release(leave_pool=False)
            raise
        job.tensors.note_versions()
        _open_runs.add(self)

    def _begin(self, initialize: Callable[[], object] | None) -> None:
        job = self._job
        blank = [entry for entry in job.tensors.entries() if entry.tensor.is_meta]
        if blank and initialize is None:
            raise Error(
                f"job {self.name!r} has no state, and {blank[0].name!r} is on the meta device; "
                "pass `initialize`, a function that fills in the model"
            )
        self._stages = job.attach(self._handle, self.pool, True, self._on_step)
        if initialize is not None:
            job.tensors.fill(initialize, blank)
            job.restart_shards()
        self._record(library.gpumemd_run_begin)
        if job.device.type == "cuda":
            torch.cuda.empty_cache()  # The memory that the model has left.
        unused = "".join(f", not from {os.fsdecode(path)!r}" for path in job.fallback.paths)
        _log.info(f"started {self.name!r} at step {self.step} on {self.pool.device}{unused}")

    def _take_over(self, found: _abi.RunInfo) -> None:
        job = self._job
        if self.restored_from is None:
            stored = ctypes.string_at(found.state, found.state_bytes)
            state = pickle.loads(stored_state.pickle_in(stored, f"job {self.name!r}"))
        else:
            state = job.fallback.take_state()
        self._stages = job.attach(self._handle, self.pool, False, self._on_step)
        job.extras.restore(state["extra"])
        job.restore_optimizers(state["optimizers"])
        self._batches.restore(state["batches"])
        generators.restore(state["generators"], job.device)
        if self.restored_from is not None:
            self._record(library.gpumemd_run_begin)
            _log.info(
                f"restored {self.name!r} at step {self.step} on {self.pool.device}, from the "
                f"snapshot {self.restored_from!r}"
                + (f", since {found.lost.decode(errors='replace')}" if found.lost else "")
            )
            return
        _log.info(
            f"resumed {self.name!r} at step {self.step} on {self.pool.device}, from state "
            f"committed {_duration(found.age_seconds)} ago"
            + (", after finishing an interrupted update" if self.repaired else "")
        )
        if self.deaths > 1:
            _log.warning(
                f"{self.deaths} processes in a row have died at step {self.step} of "
                f"{self.name!r}; that step or its batch may be the cause"
            )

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
        return self._commits

    @property
    def epoch(self) -> int:
        """How many epochs `batches` has completed."""
        return self._batches.epoch

    @property
    def _handle(self) -> Handle:
        if self._open_handle is None:
            raise Error(f"run {self.name!r} is closed; call gpumemd.resume again")
        if os.getpid() != self._process:
            raise Error(f"run {self.name!r} belongs to the parent of this forked process")
        return self._open_handle

    def _describe(self) -> _abi.RunInfo:
        info = _abi.RunInfo()
        library.gpumemd_run_describe(self._handle, ctypes.byref(info))
        return info

    def commit(self) -> None:
        """Carries out the staged updates and records all other state, as one transaction.

        Call it last in the loop's body. On a GPU it returns once the work is queued.
        """
        job = self._job
        self._catch_up()
        if self._batch_step not in (None, self.step):
            raise Error(
                "this batch has been committed, and a successor would start at the next; commit "
                "once a batch, and choose what to train by run.step"
            )
        if not any(stage.pending for stage in self._stages) and any(
            stage.has_gradients() for stage in self._stages
        ):
            raise Error(
                "there are gradients and no staged step, and a successor would not get them; "
                "commit only after optimizer.step(), also when you accumulate gradients"
            )
        for stage in self._stages:
            stage.check_commit()
        job.extras.check_commit()
        job.tensors.check_in_place()
        try:
            self._record(library.gpumemd_run_commit)
        finally:
            self._catch_up()
        self._snapshotter.after_commit(self._handle, self.step, _torch.current_stream(job.device))

    def snapshot(self, path: StrPath, *, staging: str = "auto") -> Snapshot:
        """Starts writing the last commit to a safetensors file, while training goes on.

        Every rank calls it, with one path on a file system that they share. The step is first
        copied on the GPU if it fits, else to pinned memory; `staging="host"` always does that.
        """
        self._catch_up()
        stream = _torch.current_stream(self._job.device)
        return self._snapshotter.start(self._handle, self.step, stream, path, staging)

    def _catch_up(self) -> None:
        """Follows the native run, which may have committed just before a KeyboardInterrupt."""
        commits = self._describe().step
        if commits == self._commits:
            return
        self._job.tensors.warn_of_outside_writes()
        for stage in self._stages:
            stage.after_commit()
        self._job.tensors.note_versions()
        self._commits = commits

    def _record(self, commit: Callable[..., None]) -> None:
        job = self._job
        job.tensors.collect_buffers()
        parts = {
            "extra": job.extras.capture(),
            "optimizers": job.capture_optimizers(),
            "batches": self._batches.capture(),
            "generators": (generator_states := generators.capture(job.device)),
        }
        self._snapshotter.state = state = stored_state.FORMAT + _pickle(parts)
        self._voted = True
        try:
            commit(self._handle, state, len(state), _torch.current_stream(job.device))
        except InvalidArgumentError as error:
            sizes = {name: len(_pickle(part)) for name, part in job.extras.capture().items()}
            largest = max(sizes, key=sizes.__getitem__, default=None)
            raise InvalidArgumentError(f"{error}. The largest is extra[{largest!r}]") from None
        self._late.note_commit(generator_states)

    def batches(self, loader: Iterable[_Batch], steps: int | None = None) -> Iterator[_Batch]:
        """The loader's batches, from the first that no commit has consumed.

        With `steps`, it goes through as many epochs as it takes for `step` to get there.
        Without, it ends with the current epoch. A sampler's `set_epoch` is called for you.
        """
        done = steps is not None and self.step >= steps
        if done and not self._batches.awaits(steps):
            return iter(())
        if self._batches.abandoned and any(s.pending or s.has_gradients() for s in self._stages):
            raise Error(
                "the last loop was left in the middle of a step; call run.abort() and "
                "gpumemd.resume to go back to the last commit"
            )
        self._late.guess = False
        return self._iterate(self._batches.select(loader, steps), steps)

    def _iterate(self, source: Source, steps: int | None) -> Iterator[Any]:
        while self._open_handle is not None and (steps is None or self.step < steps):
            stamped = self._batches.next(source)
            if stamped is None:
                if steps is None:
                    return
                continue
            self._batch_step = before = self.step
            self._batches.abandoned = True
            try:
                yield stamped.batch
            finally:
                self._batch_step = None
            self._batches.abandoned = False
            for stage in self._stages:
                stage.require_committed("the next batch")
            if self.step != before:
                self._late.check_end_of_body()

    def _on_step(self, scaled: bool) -> None:
        if scaled and not self._job.extras.has_scaler:
            raise Error("a successor would lose the loss scale; put the scaler in `extra`")
        if not any(stage.stepped for stage in self._stages):
            self._late.check_first_step()

    def close(self) -> None:
        """Waits for the queued commits and ends the run. The pool stays for a successor.

        The model and the optimizers get copies of their tensors, so that nothing done to them
        later reaches the job.
        """
        if self._open_handle is not None:
            self._end(library.gpumemd_run_close, "run.close(), or use run.abort()")
            self._release(leave_pool=True)

    def abort(self) -> None:
        """Like `close`, but drops whatever is not committed, and counts as a death."""
        if self._open_handle is not None:
            self._release(leave_pool=True)

    def finish(self) -> None:
        """Ends the job and deletes its pool. The model and optimizers keep their values."""
        self._snapshotter.require_saved(self.step)
        self._end(library.gpumemd_run_finish, "run.finish()")
        self._release(leave_pool=False)
        for optimizer in self._job.optimizers:
            optimizer._stage = None

    def _end(self, end: Callable[..., None], action: str) -> None:
        self._catch_up()
        for stage in self._stages:
            stage.require_committed(action)
        self._snapshotter.wait()
        end(self._handle, _torch.current_stream(self._job.device))

    def _release(self, leave_pool: bool, exiting: bool = False) -> None:
        self._snapshotter.release()
        for stage in self._stages:
            stage.release()
        self._job.release()
        self._open_handle = None
        self.pool.close()
        self._batches.stop_workers()
        _open_runs.discard(self)
        try:
            if leave_pool:
                self._job.detach()
            if not exiting:
                self._job.detach_shards()
        except RuntimeError as error:  # The GPU is full, or has faulted.
            _log.warning(
                f"cannot copy the model out of job {self.name!r} ({error}), so writing to it "
                "still changes the job"
            )
        self._stop_watch()  # Last, since the above waits for the queued commits.


@atexit.register
def _close_open_runs() -> None:
    """Lets queued commits finish, and tells a clean exit from a death."""
    crashed = getattr(sys, "last_value", None) is not None
    for run in list(_open_runs):
        if run._process == os.getpid():
            try:
                if not crashed:
                    run._end(library.gpumemd_run_close, "the program ends")
            except Error as error:
                _log.warning(f"job {run.name!r} stays at its last commit: {error}")
            run._release(leave_pool=False, exiting=True)


def _unwrapped(optimizer: Any) -> Any:
    accelerate = sys.modules.get("accelerate.optimizer")
    wrapped = accelerate is not None and isinstance(optimizer, accelerate.AcceleratedOptimizer)
    return optimizer.optimizer if wrapped else optimizer


def _pickle(state: object) -> bytes:
    try:
        return pickle.dumps(state, _PICKLE_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InvalidArgumentError(
            f"cannot record the state of `extra` or param_groups ({error}); keep only values that "
            "can be pickled in them"
        ) from error


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"
