"""What a job has stored, and whether the script that has found it is the same."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gpumemd import _shards
from gpumemd._resume.inventory import Group, HolderLabel, Inventory, short_name
from gpumemd._resume.table import Table
from gpumemd._resume.trees import Skeleton
from gpumemd.errors import Error


@dataclasses.dataclass
class Description:
    """What the table's tensors belong to. It is stored once for each table.

    The first five are an Inventory's, and `first_signature` is that of the job's first scan.
    """

    skeletons: dict[HolderLabel, dict[str, Skeleton]]
    forms: dict[str, dict[str, Any]]
    signature: dict[str, str]
    scratch_buffers: list[tuple[str, str]]
    layouts: dict[str, dict[str, Any]]  # Of the sharded optimizers.
    # The names that go with the record's "requires_grad", "gradients" and "training".
    parameters: list[str]
    trained: list[str]
    modules: list[str]
    first_signature: dict[str, str]
    first_training: dict[str, bool]
    resized: list[str]
    on_gpu: bool
    groups: dict[str, list[Group]]
    first_groups: dict[str, list[Group]]
    settings: dict[tuple[Any, ...], tuple[Any, ...]]  # See Edits.stored.


@dataclasses.dataclass
class StoredJob:
    table: Table
    description: Description
    record: dict[str, Any]
    from_snapshot: bool
    loads: Callable[[bytes], Any]  # For a pickle inside the description.
    # The script's tensors that are known already to be the table's, by name.
    found: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    # For each sharded optimizer that has no layout yet, the names of its masked parameters.
    to_shard: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # For each optimizer whose groups the script has in another order, the numbers that they had.
    group_orders: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    # The script's names for the parameters that are named by their place, where that has changed.
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    # Whether the description is no longer the one that the table has pickled.
    is_rewritten: bool = False


class MismatchError(Error):
    """The script differs from the one that started the job."""

    def __init__(self, what: str, was: str | None, now: str | None) -> None:
        super().__init__(
            f"{what} was {was or 'absent'} and is now {now or 'absent'}. The job's state is "
            "untouched: build the model and the rest as they were, use another name, or pass "
            "`fresh` to start over"
        )
        self.what, self.was = what, was


# Our optimizers go on from the state of PyTorch's, though not the reverse.
_TAKE_OVER = (("a AdamW", "a FusedAdam"), ("a Muon", "a fused Muon"))


def check_shards(stored: StoredJob, inventory: Inventory) -> None:
    """Pools hold each rank's own part of a weight, so only a snapshot fits another sharding."""
    shapes = {entry.name: entry.shape for entry in stored.table.entries}
    for name, parameter in inventory.parameters.items():
        was_sharded = "placements" in stored.description.forms.get(name, {})
        own = tuple(_shards.local(parameter).shape)
        if (was_sharded or _shards.is_sharded(parameter)) and shapes.get(name, own) != own:
            raise Error(
                f"this rank's part of {short_name(name)} was {list(shapes[name])} and is now "
                f"{list(own)}. The job's state is untouched: shard the model as it was, or give "
                "its snapshot as `fallback` to a job of another name"
            )


def full_signature(inventory: Inventory) -> dict[str, str]:
    flags = {name: parameter.requires_grad for name, parameter in inventory.parameters.items()}
    return inventory.signature | _frozen_or_not(flags)


def _frozen_or_not(requires_grad: Mapping[str, object]) -> dict[str, str]:
    return {_flag_of(name): str(bool(flag)) for name, flag in requires_grad.items()}


def _flag_of(name: str) -> str:
    return f"requires_grad of {short_name(name)}"


def check_facts(stored: Mapping[str, str], own: Mapping[str, str]) -> None:
    """A fact that only one side could tell is passed over."""
    for what, now in own.items():
        if stored.get(what, now) != now:
            raise MismatchError(what, stored[what], now)


def check_signature(stored: StoredJob, inventory: Inventory, is_same_objects: bool) -> None:
    """Each fact must be as at the job's start or as at the commit.

    Objects that have been in this job before may also have what changed after the commit.
    """
    description, own = stored.description, full_signature(inventory)
    names = [stored.renamed.get(name, name) for name in description.parameters]
    flags = dict(zip(names, stored.record["requires_grad"], strict=True))
    moved = {_flag_of(old): _flag_of(new) for old, new in stored.renamed.items()}
    description.first_signature = {
        moved.get(what, what): text for what, text in description.first_signature.items()
    }
    committed = description.signature | _frozen_or_not(flags)
    for what in committed | own:
        now, then, first = own.get(what), committed.get(what), description.first_signature.get(what)
        kind = what.partition(" ")[0]
        if now == then:
            continue
        if kind == "weight":
            # Whatever added or removed a parameter has changed the model's code too.
            allowed = now == first and None not in (now, then)
        elif kind in ("buffer", "requires_grad"):
            varies = kind == "buffer" and first != then
            allowed = now == first or is_same_objects or varies
        else:
            allowed = (then, now) in _TAKE_OVER
        if not allowed:
            raise MismatchError(what, then, now)
