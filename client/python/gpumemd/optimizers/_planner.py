"""Keeps an optimizer's plans in step with its tensors."""

import warnings
from typing import TYPE_CHECKING

import torch

from gpumemd import _shards, _torch, _torch_reader
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers import _plan, _state
from gpumemd.optimizers._plan import Gradients, Member, Plan

if TYPE_CHECKING:
    from gpumemd.optimizers.base import FusedOptimizer


def member_of(optimizer: "FusedOptimizer", parameter: torch.Tensor, group: int) -> Member:
    """Checks the parameter, and completes its state."""
    what = f"{_plan.describe(parameter)} of group {group}"
    _plan.check_parameter(parameter, what)
    dtype = gradient_dtype(parameter)
    if dtype not in _torch.FLOATS:
        raise InvalidArgumentError(f"{what} has a {dtype} gradient; use {_torch.FLOAT_NAMES}")
    state = optimizer.state[parameter]
    keys = optimizer._keys_of(parameter, optimizer.param_groups[group], state)
    _state.conform(parameter, state, keys)
    return Member(parameter, group, state, keys, dtype)


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    if parameter.grad is not None:
        return parameter.grad.dtype
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


class Planner:
    def __init__(self) -> None:
        self._plans: dict[torch.device, Plan] = {}
        # While these digests hold, the one plan fits and its gradients are usable as they are.
        self._digests: tuple[object, ...] = ()
        self._watched: list[torch.Tensor] = []
        self._warned = False

    def forget(self) -> None:
        self._plans, self._digests, self._watched = {}, (), []

    def current(self, optimizer: "FusedOptimizer") -> list[tuple[Plan, Gradients]]:
        """A plan for each device that has something to step, with its gradients."""
        if self._digests:
            digests, gradients = self._read(optimizer)
            if digests == self._digests:
                return [(plan, gradients) for plan in self._plans.values()]
        self._digests = ()
        if optimizer._stage is not None:
            plans = optimizer._stage.checked_plans(optimizer)
        else:
            plans = [self._plan_for(optimizer, members) for members in _members(optimizer)]
        self._plans = {plan.device: plan for plan in plans}
        work = [(plan, plan.gradients()) for plan in plans]
        if len(work) == 1 and not work[0][1].copies:
            listed = (p for group in optimizer.param_groups for p in group["params"])
            others = [p for p in listed if id(p) not in plans[0].index_of]
            self._watched = plans[0].parameters + others
            digests, _ = self._read(optimizer)
            self._digests = digests if all(digests) else ()
        return work

    def _read(self, optimizer: "FusedOptimizer") -> tuple[tuple[object, ...], Gradients]:
        groups = optimizer.param_groups
        held = _torch_reader.digest_addresses([*(g["params"] for g in groups), optimizer.state])
        layouts, addresses = _torch_reader.digest_layouts(self._watched, "grad")
        masters = optimizer.master_weights, optimizer.store_param_remainders
        needs = masters, [optimizer._keys(group) for group in groups]
        return (held, layouts, needs), Gradients(addresses, [])

    def _plan_for(self, optimizer: "FusedOptimizer", members: list[Member]) -> Plan:
        plan = self._plans.get(_shards.local(members[0].parameter).device)
        if plan is not None and plan.matches(members):
            return plan
        self.warn_of_missing_masters(members)
        return Plan(members, optimizer._rule)

    def warn_of_missing_masters(self, members: list[Member]) -> None:
        narrow = (m for m in members if m.parameter.dtype != torch.float32 and not m.keys.master)
        if not self._warned and (first := next(narrow, None)):
            self._warned = True
            warnings.warn(
                f"{first.parameter.dtype} parameters lose updates smaller than their rounding; "
                "pass master_weights=True to keep them in float32",
                stacklevel=7,
            )


def _members(optimizer: "FusedOptimizer") -> list[list[Member]]:
    """By device."""
    found: dict[torch.device, list[Member]] = {}
    seen = set()
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if not optimizer.state.get(parameter):
                if parameter.grad is None:
                    continue
                if _torch.is_capturing(parameter.device):
                    raise Error(
                        "a CUDA graph would create the optimizer's state anew at each replay; "
                        "take one step before you capture"
                    )
            if id(parameter) in seen:
                raise InvalidArgumentError("a parameter is listed twice; give each one once")
            seen.add(id(parameter))
            member = member_of(optimizer, parameter, number)
            found.setdefault(_shards.local(parameter).device, []).append(member)
    return list(found.values())
