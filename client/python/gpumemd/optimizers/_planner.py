"""Keeps an optimizer's plans in step with its tensors."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import torch

from gpumemd import _shards, _torch, _torch_reader
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers import _plan, _state
from gpumemd.optimizers._plan import Gradients, Matrix, Member, Plan, Ranks


class Optimizer(Protocol):
    """What a planner reads of a fused optimizer."""

    _rule: ClassVar[int]
    master_weights: bool
    store_param_remainders: bool
    compact: bool

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...

    @property
    def state(self) -> Mapping[torch.Tensor, Any]: ...

    def _keys(self, group: dict[str, Any]) -> _state.Keys: ...

    def _keys_of(
        self, parameter: torch.Tensor, group: dict[str, Any], state: Mapping[str, Any]
    ) -> _state.Keys: ...

    def _matrix_of(self, parameter: torch.Tensor, group: dict[str, Any]) -> Matrix: ...

    def _ranks_for(self, members: list[Member]) -> Ranks: ...

    def _ranks_key(self) -> object: ...


def member_of(optimizer: Optimizer, parameter: torch.Tensor, group: int, number: int = 0) -> Member:
    """Checks the parameter, and completes its state."""
    what = f"{_plan.describe(parameter)} of group {group}"
    _plan.check_parameter(parameter, what)
    dtype = gradient_dtype(parameter)
    if dtype not in _torch.FLOATS:
        raise InvalidArgumentError(f"{what} has a {dtype} gradient; use {_torch.FLOAT_NAMES}")
    state = optimizer.state[parameter]
    keys = optimizer._keys_of(parameter, optimizer.param_groups[group], state)
    matrix = optimizer._matrix_of(parameter, optimizer.param_groups[group])
    _state.conform(parameter, state, keys)
    return Member(parameter, group, state, keys, dtype, matrix, number)


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    if parameter.grad is not None:
        return parameter.grad.dtype
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


class Planner:
    def __init__(self) -> None:
        self._plans: dict[torch.device, Plan] = {}
        # While this holds, the one plan fits the optimizer's tensors.
        self._digest: object = None
        self._watched: list[torch.Tensor] = []
        self._weights = 0  # The digest of their layouts and addresses.
        # For each of those, the layout in which its gradient was last usable as it was.
        self._layouts = _torch_reader.zeros(0)
        self._addresses = _torch_reader.zeros(0)  # Of their gradients. Each step fills it anew.
        self._warned = False
        # For each device, the ranks that share its matrices, after what they were found for.
        self._ranks: dict[torch.device, tuple[object, Ranks]] = {}
        self._ranks_key: object = None  # As it was when the plans were made.

    def forget(self) -> None:
        self._plans, self._digest, self._watched = {}, None, []

    def current(self, optimizer: Optimizer) -> list[tuple[Plan, Gradients]]:
        """A plan for each device that has something to step, with its gradients."""
        before = list(self._plans.values())
        if self._digest and self._digest == _digest(optimizer) and not before[0].lost:
            weights = _torch_reader.read_parameters(self._watched, self._layouts, self._addresses)
            if weights == self._weights:
                return [(before[0], Gradients(self._addresses, []))]
        self._digest = None
        if self._ranks_key != optimizer._ranks_key():
            self._plans = {}
        plans = [self._plan_for(optimizer, members) for members in _members(optimizer)]
        self._plans = {plan.device: plan for plan in plans}
        self._ranks_key = optimizer._ranks_key()  # Finding the ranks may have changed it.
        work = [(plan, plan.gradients()) for plan in plans]
        if plans != before:
            self._watched = []
        if len(work) == 1 and not work[0][1].copies:
            self._watch(optimizer, plans[0])
        return work

    def _watch(self, optimizer: Optimizer, plan: Plan) -> None:
        listed = (p for group in optimizer.param_groups for p in group["params"])
        watched = plan.parameters + [p for p in listed if id(p) not in plan.index_of]
        if len(watched) != len(self._watched):
            self._layouts = _torch_reader.zeros(len(watched))
        self._watched, self._addresses = watched, _torch_reader.zeros(len(watched))
        self._weights = _torch_reader.read_parameters(watched, self._layouts, self._addresses, True)
        self._digest = _digest(optimizer) if self._weights else None

    def _plan_for(self, optimizer: Optimizer, members: list[Member]) -> Plan:
        plan = self._plans.get(_shards.local(members[0].parameter).device)
        if plan is not None and plan.matches(members):
            return plan
        self.warn_of_missing_masters(members)
        # One rank may have to plan anew by itself, as when it has moved a weight. Finding the ranks
        # is collective, so it is done only for a change that all of them see.
        matrices = [(member.number, member.matrix) for member in members if member.matrix.rows]
        device = _shards.local(members[0].parameter).device
        known, ranks = self._ranks.get(device, (None, Ranks()))
        if known != (matrices, optimizer._ranks_key()):
            ranks = optimizer._ranks_for(members)
        plan = Plan(members, optimizer._rule, ranks)
        self._ranks[device] = (matrices, optimizer._ranks_key()), ranks._replace(agree=True)
        return plan

    def warn_of_missing_masters(self, members: list[Member]) -> None:
        narrow = (m for m in members if m.parameter.dtype != torch.float32 and not m.keys.master)
        if not self._warned and (first := next(narrow, None)):
            self._warned = True
            warnings.warn(
                f"{first.parameter.dtype} parameters lose updates smaller than their rounding; "
                "pass master_weights=True to keep them in float32",
                stacklevel=9,
            )


def _digest(optimizer: Optimizer) -> object:
    """Of which tensors it has, where its state is, and which it needs; None if that is unknown."""
    groups = optimizer.param_groups
    held = _torch_reader.digest_state([group["params"] for group in groups], optimizer.state)
    forms = optimizer.master_weights, optimizer.store_param_remainders, optimizer.compact
    keys = [optimizer._keys(group) for group in groups]
    return (held, forms, keys, optimizer._ranks_key()) if held else None


def _members(optimizer: Optimizer) -> list[list[Member]]:
    """By device."""
    found: dict[torch.device, list[Member]] = {}
    seen = set()
    numbers = itertools.count()
    for index, group in enumerate(optimizer.param_groups):
        for parameter, number in zip(group["params"], numbers, strict=False):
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
            member = member_of(optimizer, parameter, index, number)
            found.setdefault(_shards.local(parameter).device, []).append(member)
    return list(found.values())
