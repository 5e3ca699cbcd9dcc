"""gpumemd.resume: checks its arguments, opens the job, and returns its Run."""

import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from gpumemd import _native
from gpumemd._collectives import torch_groups
from gpumemd._collectives.group import native_communicator
from gpumemd._resume.agreement import on_all_or_none
from gpumemd._resume.job import Job, default_group
from gpumemd._resume.opener import Opener
from gpumemd._resume.run import Run, end_earlier_run
from gpumemd._resume.settings import EditPolicy
from gpumemd._resume.snapshotter import Snapshotter
from gpumemd.errors import Error, InvalidArgumentError, RunFinishedError
from gpumemd.snapshots import StrPath


class NoStateError(Exception):
    """A job that had to exist is new. The model and the optimizers are as they were."""


def resume(
    name: str,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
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
    copy_every: int | None = None,
    host_copies: bool = True,
    allow_non_finite: str | Iterable[str] = (),
    changed: str | None = None,
    go_back: bool | StrPath = False,
    lineage: str | None = None,
    ttl: float | datetime.timedelta | None = None,
    _must_exist: bool = False,
    _keep_first_state: bool = False,
    _checkpoint_is_named: bool = False,
    _free_settings: Sequence[str] = (),
    _facts: Mapping[str, str] | None = None,
) -> Run:
    """Keeps a job's state in the durable pool `name`, and goes on from its newest usable commit.

    The first time, the tensors of the model, the optimizers and `extra` move into the pool. Later
    they are attached to what is there, and all other state is set to what the commit saw.

    Args:
        name: The job's pool.
        model: One module; wrap several in a ModuleDict. It may be on the meta device.
        optimizer: Any optimizer, several, or none.
        extra: Whatever else has state, by name: modules, tensors, dicts, lists, random generators,
            optimizers, and objects with `state_dict`, such as schedulers and a loss scaler.
        group: The job's ranks, as a torch process group or a gpumemd Communicator. By default it
            is a DistributedFusedAdam's, or torch's default group if there is one. This call,
            `commit`, `protect` and `finish` are then collective.
        fresh: Gives up any state that the job has. Like `go_back`, it applies once for each
            launch, and not at a launcher's restarts.
        standby: Waits for the job's live writer to end, where it would otherwise be refused.
        device: Where to train; the model is moved there. By default it is where the model is, or
            for a meta model the current GPU if there is one.
        initialize: Called with the model when the job is new. A meta model needs it.
        first_step: The step of a checkpoint that the script has loaded. The job starts there
            unless it has a later state of its own.
        snapshot: A file that is replaced by a snapshot every `snapshot_every` steps, or else every
            five minutes, and by `finish`. The job goes on from it if its pools are gone.
        fallback: A snapshot to start from if the job has no later state. It is never written.
        copy_every: One commit in this many is copied to host memory. By default it is the least
            that keeps copying under 0.5% of the time and under one core.
        host_copies: False keeps only the live copy and `snapshot`.
        allow_non_finite: The tensors that may gain NaNs and infinities, as names in the model's
            state dict or as fnmatch patterns. A parameter's name covers its optimizer state.
        changed: What to do if the script builds its optimizers or schedulers with other settings
            than the job began with: "apply" the new ones or "keep" the old. By default it is an
            error.
        go_back: Gives up all later state: for the snapshot at this path, or with True for the
            checkpoint that the script has loaded.
        lineage: What `run.lineage` was when that checkpoint was written.
        ttl: The seconds after which the job's pools are deleted, once no process holds them.
    """
    given = (
        [] if optimizer is None else optimizer if isinstance(optimizer, Sequence) else [optimizer]
    )
    group = default_group(given) if group is None else group
    torch_groups.expect_gpu(device)
    with on_all_or_none(native_communicator(group, "cpu"), f"resume {name!r}"):
        if not isinstance(model, torch.nn.Module):
            raise InvalidArgumentError("the model must be a Module; wrap several in a ModuleDict")
        if not isinstance(extra, Mapping | None):
            raise InvalidArgumentError(
                'extra must map names to objects, as in {"scheduler": scheduler}'
            )
        opener = Opener(
            *(name, snapshot, host_copies, fallback, fresh, standby, go_back),
            *(first_step, lineage, copy_every, ttl, _keep_first_state, _checkpoint_is_named),
        )
        snapshotter = Snapshotter(opener.own_file, snapshot_every)
        if not standby:
            end_earlier_run(name)
        policy = EditPolicy(changed, _free_settings, _facts or {})
        job = Job(model, given, extra or {}, device, _patterns(allow_non_finite), policy)
        inventory = [job.scan()]
        job.check(inventory[0])
        client = _native.connect()
    job.join(group)
    snapshotter.require_same_on(job.group)
    if go_back is True:  # Opening gives up the later state, so an edit must be refused first.
        with on_all_or_none(job.group, f"resume {name!r}"):
            if opener.arguments:
                job.edits.for_trial().check_checkpoint(name, opener.arguments, job.group.rank)
    try:
        run = Run(opener, job, opener.open(client, job), snapshotter)
    except Error as error:
        if standby and error.code == "ALREADY_EXISTS":
            raise RunFinishedError(str(error)) from None
        raise
    try:
        if _must_exist and not run.resumed:
            raise NoStateError
        run._start(inventory, initialize)
    except BaseException:
        inventory.clear()
        run._release(leave_pool=True)
        raise
    return run


def _patterns(given: Any) -> list[str]:
    patterns = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidArgumentError(f"allow_non_finite is {given!r}; give the names of tensors")
    return patterns
