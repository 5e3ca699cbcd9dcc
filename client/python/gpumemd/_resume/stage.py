"""An optimizer under resume: what it has staged, and the misuse that would lose it."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from gpumemd.errors import Error
from gpumemd.optimizers._plan import Plan, State, gradient_of
from gpumemd.pool import Pool

version_of = operator.attrgetter("_version")


class Stage:
    def __init__(
        self,
        plan: Plan,
        states: Mapping[torch.Tensor, State],
        names: Mapping[int, str],
        pool: Pool,
        on_step: Callable[[bool], None],
    ) -> None:
        """`names` is by the id of a parameter; `on_step` is told whether a GradScaler steps."""
        self._plan = plan
        self._states = states
        self._names = names
        self._pool = pool
        self._on_step = on_step
        self._homes = [parameter.data_ptr() for parameter in plan.members]
        self._gradients: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._scalars: Sequence[torch.Tensor | None] = ()
        self._pruned: list[torch.Tensor] = []
        self._leftovers: list[tuple[torch.Tensor, weakref.ref[torch.Tensor]]] = []
        self.stepped = False
        self.released = False

    @property
    def pending(self) -> bool:
        return self.stepped or bool(self._pruned)

    def require_committed(self, action: str) -> None:
        if self.pending:
            raise Error(f"an update is staged and not committed; call run.commit() before {action}")

    def checked_plan(
        self, groups: Sequence[Mapping[str, Any]], states: Mapping[torch.Tensor, State]
    ) -> Plan:
        self._require_open()
        if not self._plan.matches(groups, states):
            raise Error(f"{self._what_changed()} after gpumemd.resume; do that before it")
        for parameter in self._plan.others:
            if parameter.grad is not None:
                raise Error(
                    f"{self._names[id(parameter)]!r} was frozen when the job began, so it has no "
                    "optimizer state; have it require a gradient at gpumemd.resume, and freeze it "
                    "afterwards"
                )
        return self._plan

    def _require_open(self) -> None:
        if self.released:
            raise Error(
                "this optimizer's run is closed, so nothing would commit the update; "
                "call gpumemd.resume again"
            )

    def _what_changed(self) -> str:
        for parameter, home in zip(self._plan.members, self._homes, strict=True):
            if parameter.data_ptr() != home:
                return f"{self._names[id(parameter)]!r} was moved out of the pool"
        return "the optimizer's parameters or state were replaced"

    def check_step(self, gradients: Sequence[torch.Tensor | None], scaled: bool) -> None:
        self.require_committed("the next optimizer.step()")
        if gradients and all(gradient is None for gradient in gradients):
            raise Error(
                "no parameter has a gradient. Each step takes them, so where you refill the same "
                "tensors, as a CUDA graph does, assign them to `grad` again; or leave out this step"
            )
        for parameter, leftover in self._leftovers:
            if parameter.grad is not None and parameter.grad is leftover():
                raise Error(
                    f"the gradient of {self._names[id(parameter)]!r} was accumulated across a "
                    "commit, so a kill would lose part of it; commit only after optimizer.step(), "
                    "or drop the gradient with optimizer.zero_grad()"
                )
        self._on_step(scaled)

    def hold_step(
        self, gradients: Sequence[torch.Tensor | None], scalars: Sequence[torch.Tensor | None]
    ) -> None:
        """Takes the gradients, so that no zero_grad or backward can change them."""
        self.stepped = True
        self._gradients = [gradient for gradient in gradients if gradient is not None]
        self._versions = list(map(version_of, self._gradients))
        self._scalars = scalars
        for parameter in self._plan.members:
            parameter.grad = None

    def prune(self, parameter: torch.Tensor, stride: int) -> None:
        self._require_open()
        if id(parameter) not in self._plan.index_of:
            raise Error(f"{self._names[id(parameter)]!r} is frozen; prune it before gpumemd.resume")
        self._plan.prune(parameter, stride)
        self._pruned.append(parameter)

    def has_gradients(self) -> bool:
        return any(g is not None for g in map(gradient_of, self._plan.members))

    def check_commit(self) -> None:
        if list(map(version_of, self._gradients)) != self._versions:
            raise Error(
                "a gradient was changed in place between optimizer.step() and run.commit(); "
                "change it before the step"
            )

    def after_commit(self) -> None:
        for parameter in self._pruned:
            mask = self._pool.tensor(f"masks/{self._names[id(parameter)]}")
            self._states[parameter]["mask"] = mask
            self._plan.masks[self._plan.index_of[id(parameter)]] = mask
        if self.pending:
            increment_version(self._plan.members)
        self._discard()
        self._leftovers = [
            (parameter, weakref.ref(parameter.grad))
            for parameter in self._plan.members
            if parameter.grad is not None
        ]

    def release(self) -> None:
        """The run has ended: the optimizer may now be changed, but not stepped."""
        self.released = True
        self._discard()
        self._plan.drop_memory()
        self._on_step = lambda _: None

    def _discard(self) -> None:
        self.stepped = False
        self._gradients, self._versions, self._scalars, self._pruned = [], [], (), []

    def forget_leftovers(self) -> None:
        self._leftovers = []
