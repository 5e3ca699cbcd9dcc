"""A successor's part of gpumemd.resume: reads what was found, checks it and restores it."""

import ctypes
import dataclasses
import functools
import os
import pickle
from typing import Any

from gpumemd import _log
from gpumemd._native import Handle
from gpumemd._resume import (
    abi,
    adam_kinds,
    collector,
    format1,
    generators,
    groups,
    optimizers,
    stored_job,
    stored_state,
    table,
    trees,
)
from gpumemd._resume.agreement import gather, on_all_or_none
from gpumemd._resume.batches import Batches
from gpumemd._resume.extras import ATTRIBUTES, MODULE_STATE
from gpumemd._resume.inventory import OPTIMIZER, STATES, Inventory
from gpumemd._resume.job import Job
from gpumemd._resume.restore import Restorer
from gpumemd._resume.settings import EditError
from gpumemd._resume.stored_job import Description, MismatchError, StoredJob
from gpumemd.errors import Error


@collector.paused()
def take_over(
    name: str, job: Job, inventory: Inventory, run: Handle, found: abi.RunInfo, batches: Batches
) -> tuple[bool, bool]:
    """Collective. Returns whether gpumemd_run_begin must commit, and whether there was an edit."""
    action, same_objects = f"resume {name!r}", job.was_in(name)
    untouched: dict[str, Any] = {}
    try:
        with on_all_or_none(job.group, action):
            stored, is_format1 = _checked(name, job, inventory, run, found, untouched)
            orders = _orders_of_states(stored, job)
            restorer = Restorer(
                stored, inventory, job.optimizers, job.device, job.relocates, same_objects
            )
        if is_format1:
            format1.add_layouts(stored, job)
        for buckets, order in zip(job.bucket_orders, stored.record["bucket_orders"], strict=False):
            buckets.replay(order)
        with on_all_or_none(job.group, action):
            planned = restorer.plan(job.overrides)
        is_foreign = is_format1 or stored.from_snapshot
        if is_foreign:
            job.placement.attach(planned._replace(settings=job.facts))
        else:
            job.placement.attach_stored(planned)
    except Error:
        for key, state in untouched.items():
            job.extras.access[key].write(state)
        raise
    job.note_description(
        stored.description, None if stored.is_rewritten else stored.table.description
    )
    with on_all_or_none(job.group, action):
        restorer.restore(job.placement, job.extras, orders)
        if is_format1:
            format1.finish(stored, job)
        job.extras.forget_iteration()
        _restore_modes(stored, inventory, same_objects)
        batches.restore(stored.record["batches"])
        try:
            is_edited = job.edits.carry_out(name, (found.step, batches.epoch))
        except EditError as error:
            left = "The job's state is untouched"
            if found.snapshot:
                left = (
                    "Any pools that the job had are gone, since it has given them up for the "
                    f"snapshot {os.fsdecode(found.snapshot)!r}. That file is untouched"
                )
            error.args = (f"{error}. {left}",)
            raise
        generators.restore(stored.record["generators"], job.device)
    job.unlisted.restore(stored.record.get("schedulers", ()), not stored.record["is_first"])
    job.start(name, inventory, stored.record["dropped"])
    job.way_back.restore(stored.record)
    # New settings are committed at once, so that no copy which a successor may take lacks them.
    is_edited = _on_any_rank(job, is_edited)
    return is_foreign or is_edited, is_edited


def _orders_of_states(stored: StoredJob, job: Job) -> dict[str, list[int]]:
    """For each object of `extra` whose schedulers' groups are in another order, that order."""
    orders = {}
    for each in job.edits.schedulers:
        if each.label in stored.group_orders:
            orders[each.root] = order = stored.group_orders[each.label]
            if any(o.root == each.root and o.label != each.label for o in job.edits.schedulers):
                what = (
                    f"the order of the groups of optimizer {each.label}, whose scheduler shares "
                    f"the state of extra[{each.root!r}] with another optimizer's,"
                )
                raise MismatchError(what, str(sorted(order)), str(order))
    return orders


def _on_any_rank(job: Job, is_so: bool) -> bool:
    """Collective."""
    return any(gather(job.group, "yes" * is_so)) if job.group.size > 1 else is_so


def _checked(
    name: str,
    job: Job,
    inventory: Inventory,
    run: Handle,
    found: abi.RunInfo,
    untouched: dict[str, Any],
) -> tuple[StoredJob, bool]:
    """Returns the job, and whether it has format 1."""
    state, listed = ctypes.string_at(found.state, found.state_bytes), table.read(run)
    is_format1 = state.startswith(stored_state.FORMAT_1)
    try:
        if found.snapshot:
            loads: Any = functools.partial(stored_state.loads, device=job.device)
            record, described = stored_state.load(
                state, listed.description, job.device, job.extras.find
            )
        else:
            loads = pickle.loads
            pickled = stored_state.pickle_in(state, f"job {name!r}")
            record = stored_state.loads_trusted(pickled, job.extras.find)
            described = None if is_format1 else loads(listed.description)
        if is_format1:
            stored = format1.convert(listed, record, bool(found.snapshot), job, inventory)
        else:
            description = _description(described)
            stored = StoredJob(listed, description, record, bool(found.snapshot), loads)
            _check_format2(stored, job, inventory, job.was_in(name))
        for kept in stored.description.skeletons[STATES, ""]:
            if kept not in job.extras.access:
                raise MismatchError(f"the state of {kept!r}", "present", None)
        is_new_rank = bool(found.snapshot) and job.group.rank >= found.snapshot_ranks
        for replaced in job.edits.check(functools.partial(_state_of, stored), is_new_rank):
            stored.description.skeletons[STATES, ""].pop(replaced, None)
            stored.is_rewritten = True
        if found.snapshot:
            _try_states(stored, job, untouched)
            _fit_ranks(stored, job, found.snapshot_ranks)
    except Error as error:
        if found.snapshot:
            lost = found.lost.decode(errors="replace")
            prefix = f"{lost}; and " if lost else ""
            path = os.fsdecode(found.snapshot)
            error.args = (f"{prefix}job {name!r} cannot use the snapshot {path!r}: {error}",)
        elif isinstance(error, MismatchError | EditError):
            error.args = (f"cannot resume {name!r}: {error}",)
        raise
    return stored, is_format1


def _check_format2(stored: StoredJob, job: Job, inventory: Inventory, same_objects: bool) -> None:
    # From a snapshot, an object of another class may take a state if it is able to.
    stored_job.check_facts(
        stored.table.settings, job.policy.facts if stored.from_snapshot else job.facts
    )
    job.facts = {**stored.table.settings, **job.facts}
    for label, optimizer in job.optimizers.items() if stored.from_snapshot else ():
        adam_kinds.convert(stored, inventory, label, optimizer)
    groups.match_loose_parameters(stored, inventory, same_objects)
    stored_job.check_signature(stored, inventory, same_objects)
    if not stored.from_snapshot:
        stored_job.check_shards(stored, inventory)
    groups.match(stored, inventory, same_objects)
    job.edits.load(stored.description.settings, stored.record["varying"], stored.group_orders)


def _state_of(stored: StoredJob, name: str) -> Any:
    """That of an item of `extra`, without its tensors."""
    skeleton = stored.description.skeletons[STATES, ""].get(name)
    return skeleton and trees.fill(skeleton, None, lambda _: None, stored.record["values"])


def _description(fields: Any) -> Description:
    names = {field.name for field in dataclasses.fields(Description)}
    if not isinstance(fields, dict) or fields.keys() != names:
        raise Error(
            "the table's description is damaged; pass fresh=True to start over", "DATA_LOSS"
        )
    return Description(**fields)


def _try_states(stored: StoredJob, job: Job, untouched: dict[str, Any]) -> None:
    """Only an object can tell whether a state fits it, and pools are discarded for a snapshot.

    Notes in `untouched` what each had before.
    """
    for name, skeleton in stored.description.skeletons[STATES, ""].items():
        if skeleton[0] != trees.VALUE or name.endswith((MODULE_STATE, ATTRIBUTES)):
            continue
        untouched[name] = job.extras.copied(job.extras.states[name])
        try:
            job.extras.access[name].write(job.extras.copied(stored.record["values"][skeleton[1]]))
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"extra[{name!r}] refuses its saved state ({error!r}); build it as it was"
            ) from error


def _fit_ranks(stored: StoredJob, job: Job, ranks_then: int) -> None:
    """Makes a snapshot's record fit this process."""
    record, device, rank, ranks = stored.record, job.device, job.group.rank, job.group.size
    if device.type != "cuda":
        record["generators"].pop("cuda", None)
    if rank >= ranks_then:
        # Or two ranks would draw the same numbers.
        record["generators"] = generators.capture(device)
    if ranks == ranks_then:
        return
    job.attributes.takes_constants = False
    for (kind, _), members in stored.description.skeletons.items():
        for key in list(members) if kind == OPTIMIZER else ():
            if optimizers.tells_place(key):
                del members[key]
    position = record["batches"]
    record["batches"] = {"epoch": position["epoch"]}
    if position["consumed"]:
        _log.warning(
            f"the snapshot is of {ranks_then} rank(s) and the job has {ranks}, so their "
            f"batches differ: epoch {position['epoch']} starts again"
        )


def _restore_modes(stored: StoredJob, inventory: Inventory, same_objects: bool) -> None:
    """Repeats the job's calls of train() and eval(), and otherwise leaves the script its choice."""
    description = stored.description
    for name, training in zip(description.modules, stored.record["training"], strict=True):
        changed = description.first_training.get(name) != training
        if name in inventory.modules and (changed or same_objects):
            inventory.modules[name].training = bool(training)
