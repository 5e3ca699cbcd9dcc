"""Lets FusedAdam and DistributedFusedAdam go on from each other's snapshots.

A file has the same whole tensors for both, so only the description of their state differs.
"""

from typing import Any

import torch

from gpumemd._resume import abi, optimizers, trees
from gpumemd._resume.inventory import OPTIMIZER, Inventory, short_name
from gpumemd._resume.stored_job import MismatchError, StoredJob
from gpumemd._resume.table import Entry
from gpumemd._resume.trees import Skeleton

_FUSED, _SHARDED = "a FusedAdam", "a DistributedFusedAdam"


def convert(stored: StoredJob, inventory: Inventory, label: str, optimizer: Any) -> None:
    """If the script has the other of the two, describes the snapshot as that one would have."""
    description, what = stored.description, f"optimizer {label}"
    now = inventory.signature[what]
    if {description.signature.get(what), now} != {_FUSED, _SHARDED}:
        return
    stored_compact = any(
        entry.name.partition("/")[0].endswith(("_codes", "short_remainder"))
        for entry in stored.table.entries
    )
    if stored_compact or optimizer.compact:
        was = description.signature[what]
        kinds = (each.replace(_FUSED, "a compact FusedAdam") for each in (was, now))
        raise MismatchError(what, *kinds)
    description.signature[what] = description.first_signature[what] = now
    members = description.skeletons[OPTIMIZER, label]
    if now == _SHARDED:
        stored.to_shard[label] = _drop_wholes(stored, members["state"])
        members["state"] = trees.DICT, None, []
        return
    layout, names = description.layouts.pop(label), _parameter_names(members["param_groups"])
    trained = {row[0] for row in (*(layout["members"] or ()), *layout["parked"])}
    weights, states = {entry.name: entry for entry in stored.table.entries}, []
    for number, name in enumerate(names):
        parameter = inventory.parameters.get(name)
        if parameter is None or name not in weights or not parameter.numel():
            continue
        keys = optimizer._keys_of(parameter, {}, {}).names if number in trained else []
        keys += ["mask"] if number in layout["masked"] else []
        items = [
            ((trees.KEY, key), (trees.TENSOR, _add_whole(stored, optimizer, weights[name], key)))
            for key in filter(None, keys)
        ]
        if items:
            states.append(((trees.TENSOR, name), (trees.DICT, None, items)))
    members["state"] = trees.DICT, None, states


def _items(skeleton: Skeleton) -> dict[Any, Skeleton]:
    """Those of a dict that holds tensors, by key or by the key's name."""
    return {key[1]: item for key, item in skeleton[2]} if skeleton[0] == trees.DICT else {}


def _parameter_names(groups: Skeleton) -> list[str]:
    lists = [_items(group).get("params", (trees.VALUE,)) for group in groups[2]]
    return [name for each in lists if each[0] != trees.VALUE for _, name in each[2]]


def _drop_wholes(stored: StoredJob, state: Skeleton) -> list[str]:
    """Takes a FusedAdam's state out of the table. Returns the names of the masked parameters."""
    states = {owner: _items(each) for owner, each in _items(state).items()}
    names = {item[1] for items in states.values() for item in items.values()}
    stored.table.entries[:] = [each for each in stored.table.entries if each.name not in names]
    return [owner for owner, items in states.items() if "mask" in items]


def _add_whole(stored: StoredJob, optimizer: Any, weight: Entry, key: str) -> str:
    """Lists that part of a parameter's state as FusedAdam keeps it, and returns its name."""
    name = f"{optimizers.folder_of(optimizer, key)}/{short_name(weight.name)}"
    dtype = {"step": torch.int64, "remainder": torch.int16}.get(key, torch.float32)
    # The restorer gives a mask its layout.
    shape, strides = ((), ()) if key in ("step", "mask") else (weight.shape, weight.strides)
    stored.table.entries.append(Entry(name, dtype, shape, strides, abi.STATE_OPTIMIZER))
    stored.description.forms[name] = {"owner": weight.name, "mask": key == "mask"}
    return name
