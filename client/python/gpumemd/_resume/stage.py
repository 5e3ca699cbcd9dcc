"""An optimizer under resume: what it has staged, and the misuse that would lose it."""

import operator
import weakref
from collections.abc import Callable, Mapping

import torch
from torch.autograd.graph import increment_version

from gpumemd import _shards
from gpumemd.errors import Error
from gpumemd.optimizers import _planner
from gpumemd.optimizers._plan import Member, Plan, gradient_of
from gpumemd.optimizers.base import FusedOptimizer

version_of = operator.attrgetter("_version")


class Staging:
    """What a run asks of each of its optimizers."""

    def __init__(self) -> None:
        self.stepped = False
        self.released = False
        self._held: list[object] = []
        self._on_step: Callable[[bool], None] = lambda _: None

    @property
    def pending(self) -> bool:
        raise NotImplementedError

    def has_gradients(self) -> bool:
        raise NotImplementedError

    def check_commit(self) -> None:
        pass

    def after_commit(self) -> None:
        raise NotImplementedError

    def require_committed(self, action: str) -> None:
        if self.pending:
            raise Error(f"an update is staged and not committed; call run.commit() before {action}")

    def refuse(self, method: str) -> None:
        if not self.released:
            raise Error(
                f"{method} would change the optimizer outside a commit; call it before "
                "gpumemd.resume"
            )

    def release(self) -> None:
        """The run has ended: the optimizer may now be changed, but not stepped."""
        self.released = True
        self._discard()
        self._on_step = lambda _: None

    def _require_open(self) -> None:
        if self.released:
            raise Error(
                "this optimizer's run is closed, so nothing would commit the update; "
                "call gpumemd.resume again"
            )

    def _discard(self) -> None:
        self.stepped = False
        self._held = []


class Stage(Staging):
    def __init__(
        self,
        plan: Plan | None,
        members: list[Member],
        names: Mapping[int, str],
        find_mask: Callable[[torch.Tensor], torch.Tensor],
        on_step: Callable[[bool], None],
    ) -> None:
        """`names` is by the id of a parameter; `on_step` is told whether a loss scaler steps."""
        super().__init__()
        self._plan = plan
        self._members = {id(member.parameter): member for member in members}
        self._parameters = [member.parameter for member in members]
        self._names = names
        self._find_mask = find_mask
        self._on_step = on_step
        self._homes = [_shards.local(parameter).data_ptr() for parameter in self._parameters]
        self._gradients: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._masks: dict[torch.Tensor, torch.Tensor | None] = {}
        self._leftovers: list[tuple[torch.Tensor, weakref.ref[torch.Tensor]]] = []

    @property
    def pending(self) -> bool:
        return self.stepped or bool(self._masks)

    def mask_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        member = self._members.get(id(parameter))
        return None if member is None else member.state.get("mask")

    def checked_plans(self, optimizer: FusedOptimizer) -> list[Plan]:
        self._require_open()
        members = []
        for number, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                if planned := self._members.get(id(parameter)):
                    state = optimizer.state.get(parameter, {})
                    keys = optimizer._keys_of(parameter, group, state)
                    members.append(planned._replace(group=number, state=state, keys=keys))
                    self._check_gradient_dtype(planned)
                elif parameter.grad is not None:
                    raise Error(
                        f"{self._names.get(id(parameter), 'a parameter')!r} was frozen when the "
                        "job began, so it has no optimizer state; have it require a gradient at "
                        "gpumemd.resume, and freeze it afterwards"
                    )
        if self._plan is None:
            return []
        if not self._plan.matches(members):
            raise Error(f"{self._what_changed()} after gpumemd.resume; do that before it")
        return [self._plan]

    def _check_gradient_dtype(self, member: Member) -> None:
        dtype = _planner.gradient_dtype(member.parameter)
        if member.parameter.grad is not None and dtype != member.gradient_dtype:
            raise Error(
                f"{self._names[id(member.parameter)]!r} has a {dtype} gradient and room for a "
                f"{member.gradient_dtype} one; set its grad_dtype before gpumemd.resume"
            )

    def _what_changed(self) -> str:
        for parameter, home in zip(self._parameters, self._homes, strict=True):
            if _shards.local(parameter).data_ptr() != home:
                return f"{self._names[id(parameter)]!r} was moved out of the pool"
        return "the optimizer's parameters, state or momentum were replaced"

    def check_step(self, scaled: bool) -> None:
        self.require_committed("the next optimizer.step()")
        if not self.has_gradients():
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

    def hold_step(self, inputs: object) -> None:
        """Takes the gradients, so that no zero_grad or backward can change them."""
        self.stepped = True
        self._gradients = [g for g in map(gradient_of, self._parameters) if g is not None]
        self._versions = list(map(version_of, self._gradients))
        self._held.append(inputs)
        for parameter in self._parameters:
            parameter.grad = None

    def set_masks(self, masks: Mapping[torch.Tensor, torch.Tensor | None]) -> None:
        self._require_open()
        for parameter in masks:
            if id(parameter) not in self._members:
                name = self._names[id(parameter)]
                raise Error(f"{name!r} is frozen; prune it before gpumemd.resume")
        for parameter, mask in masks.items():
            assert self._plan is not None
            self._plan.set_mask(parameter, mask)
            self._masks[parameter] = mask

    def has_gradients(self) -> bool:
        return any(g is not None for g in map(gradient_of, self._parameters))

    def check_commit(self) -> None:
        if list(map(version_of, self._gradients)) != self._versions:
            raise Error(
                "a gradient was changed in place between optimizer.step() and run.commit(); "
                "change it before the step"
            )

    def after_commit(self) -> None:
        for parameter, mask in self._masks.items():
            assert self._plan is not None
            state = self._members[id(parameter)].state
            state.pop("mask", None)
            if mask is not None:
                state["mask"] = self._find_mask(parameter)
            self._plan.masks[self._plan.index_of[id(parameter)]] = state.get("mask")
        if self.pending:
            increment_version(self._parameters)
        self._discard()
        self._leftovers = [
            (parameter, weakref.ref(parameter.grad))
            for parameter in self._parameters
            if parameter.grad is not None
        ]

    def release(self) -> None:
        super().release()
        self._members = {}
        if self._plan is not None:
            self._plan.drop_memory()

    def _discard(self) -> None:
        super()._discard()
        self._gradients, self._versions, self._masks = [], [], {}

    def forget_leftovers(self) -> None:
        self._leftovers = []
