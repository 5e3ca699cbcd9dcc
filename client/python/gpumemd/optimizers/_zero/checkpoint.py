"""A saved state, checked and sorted by parameter."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpumemd.errors import InvalidArgumentError
from gpumemd.optimizers._state import expanded

ARRAYS = ("exp_avg", "exp_avg_sq", "master")
_KEY = "gpumemd_sharding"
_VERSION = 1


def add_order(saved: dict[str, Any], order: list[int]) -> None:
    """A restart with the same buckets sums in the same order, and so gives the same bits."""
    saved[_KEY] = {"version": _VERSION, "order": order}


def saved_order(saved: Mapping[str, Any], count: int) -> list[int]:
    sharding = saved.get(_KEY, {"version": _VERSION, "order": []})
    if sharding.get("version") != _VERSION:
        raise InvalidArgumentError(
            f"the checkpoint has version {sharding.get('version')!r}, and this gpumemd reads "
            f"{_VERSION}; upgrade it"
        )
    return [number for number in sharding["order"] if 0 <= number < count]


def saved_states(
    saved: Any, groups: Sequence[Mapping[str, Any]]
) -> dict[torch.Tensor, dict[str, Any]]:
    """Reads our form, which is torch.optim.AdamW's, and those of Apex's two Adams."""
    if not isinstance(saved, Mapping) or "state" not in saved or "buckets" in saved["state"]:
        raise InvalidArgumentError(
            "this is not an optimizer's whole state; give every rank what state_dict() returned "
            "on the first, and save Apex's in its format 2"
        )
    sizes = [[len(group["params"]) for group in side] for side in (saved["param_groups"], groups)]
    if sizes[0] != sizes[1]:
        raise InvalidArgumentError(
            f"the saved groups have {sizes[0]} parameters and the optimizer's {sizes[1]}; make the "
            "optimizer as it was made then"
        )
    states = {}
    for theirs, ours in zip(saved["param_groups"], groups, strict=True):
        step = theirs.get("step", saved["state"].get("step", 0))
        for number, parameter in zip(theirs["params"], ours["params"], strict=True):
            if state := saved["state"].get(number):
                states[parameter] = _checked(parameter, {"step": step, **expanded(state)}, number)
    return states


def _checked(parameter: torch.Tensor, state: dict[str, Any], number: int) -> dict[str, Any]:
    if "param" in state:
        state["master"] = state.pop("param")
    if not 0 <= float(state["step"]) < 2**63:
        raise InvalidArgumentError(f"the saved step of parameter {number} is not a count")
    for name in ARRAYS:
        value = state.get(name)
        if value is None and (name == "master" or int(state["step"]) == 0):
            continue
        if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
            raise InvalidArgumentError(
                f"the saved {name} of parameter {number} is not a tensor of shape "
                f"{tuple(parameter.shape)}; load an Adam checkpoint of this model"
            )
    return state
