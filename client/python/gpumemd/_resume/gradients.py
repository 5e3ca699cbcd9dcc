"""Gradients are no part of a job's state, so a step must not use any from before a commit.

To notice such a step at no cost to the others, each parameter group has two *probes*: parameters
whose gradients are followed through backward. If a backward passes them by, parameters that it
did reach become probes too. A version counter cannot tell zeroing a gradient from adding to
it, so a probe looks at the values, on the device and without waiting.
"""

import itertools
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from gpumemd import _module_zeroing, _shards, _torch, _torch_reader
from gpumemd._resume import cuda_graphs, optimizers
from gpumemd._resume.overrides import Override
from gpumemd.errors import Error
from gpumemd.optimizers._zero.stand_ins import ShardedGradient


class _Probe:
    """`target` is the tensor to which autograd adds: the parameter, or FSDP2's gathered one."""

    def __init__(self, optimizer: Any, name: str, parameter: Any, target: torch.Tensor) -> None:
        self.name, self.target = name, target
        self._optimizer, self._parameter = optimizer, parameter
        self._device = parameter.device
        # Whether autograd has added to it since the last step; since the last commit, outside a
        # CUDA graph; and ever inside one.
        self.unused = self.eager = self.captured = False
        self._stepped_on: tuple[Any, int] | None = None
        self._left: tuple[Any, int] | None = None
        # Whether the gradient still has values from before the commit; None for certainly not.
        self._carried: torch.Tensor | None = None
        self._next: torch.Tensor | None = None
        self._summed = False
        mark: Any = unserializable_hook
        self._hooks = (
            target.register_hook(mark(lambda _: self._before_sum())),  # type: ignore[no-untyped-call, unused-ignore]
            target.register_post_accumulate_grad_hook(lambda _: self._after_sum()),  # type: ignore[no-untyped-call, unused-ignore]
        )

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _mark(self) -> tuple[Any, int] | None:
        gradient = self._parameter.grad
        return None if gradient is None else (weakref.ref(gradient), gradient._version)

    def _is_unchanged(self, mark: tuple[Any, int] | None) -> bool:
        gradient = self._parameter.grad
        if mark is None or gradient is None:
            return False
        return mark[0]() is gradient and mark[1] == gradient._version

    def _is_reduced(self) -> bool:
        """Whether a sharded optimizer has taken gradients into its own buffer."""
        return bool(vars(self._optimizer).get("_took_gradients"))

    def _still_carried(self) -> torch.Tensor | None:
        gradient = self._parameter.grad
        if self._carried is None or self._is_reduced():
            return self._carried
        if gradient is None or self._left is None or self._left[0]() is not gradient:
            return None
        values = gradient._values() if gradient.is_sparse else _shards.local(gradient)
        return values.detach().any() & self._carried

    def _before_sum(self) -> None:
        # torch.autograd.grad comes here too, but adds nothing.
        self._next = None if _torch.is_capturing(self._device) else self._still_carried()

    def _after_sum(self) -> None:
        capturing = _torch.is_capturing(self._device)
        self.unused = self.eager = not capturing
        self.captured |= capturing
        self._carried, self._next, self._summed = self._next, None, True

    def note_step(self) -> None:
        self.unused, self._stepped_on, self._carried = False, self._mark(), None

    def changed_since_step(self) -> bool:
        had_gradient = self._stepped_on is not None
        return self.unused or (had_gradient and not self._is_unchanged(self._stepped_on))

    def note_commit(self) -> None:
        self._left, self.eager, self._summed = self._mark(), False, False
        self._carried = _TRUE if self._left is not None or self._is_reduced() else None

    @property
    def has_gradient(self) -> bool:
        return self._parameter.grad is not None

    def summed_across(self) -> torch.Tensor | None:
        """Whether backward has added to values from before the commit; None for certainly not."""
        return self._carried if self._summed else None

    def suspicion(self) -> torch.Tensor | None:
        """Whether a step would now use values from before the commit; None for certainly not."""
        waited = self.unused and self._is_unchanged(self._left)
        if self._summed or (waited and not cuda_graphs.exist(self._device)):
            return self._still_carried()
        return None


_TRUE = torch.ones((), dtype=torch.bool, device="cpu")


class Gradients:
    """Those of one optimizer's parameters."""

    def __init__(self, optimizer: Any, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._probes: dict[int, _Probe] = {}
        self._reached: set[int] = set()  # The ids of the further probes' parameters.
        self._stepped = False
        self._refilled_by_graph = False
        # For suspicions that are on their way from the GPU: the name, the flag and its event.
        self._verdicts: deque[tuple[str, torch.Tensor, Any]] = deque()
        self._has_waited = False
        self.lacks_probes = True
        # For each of the optimizer's parameters, whether the last commit dropped its gradient.
        self.dropped = b""
        self._script_zeroes = False
        # The modules that have since set their gradients to None, by id.
        self._cleared: dict[int, torch.nn.Module] = {}
        self._override = None
        if optimizers.is_own(optimizer):
            self._override = Override(optimizer, "zero_grad", self._zero_grad)
            _module_zeroing.add(self._before_module_zeroes)

    def _zero_grad(
        self, zero_grad: Callable[[bool], None], set_to_none: bool | None = None
    ) -> None:
        if set_to_none is None:
            set_to_none = vars(self._optimizer).get("set_grad_none", True)
        if not set_to_none:
            self._script_zeroes = True
            self._give_back(optimizers.parameters_of(self._optimizer))
        self.dropped = b""
        zero_grad(set_to_none)

    def _before_module_zeroes(self, module: torch.nn.Module, set_to_none: bool) -> None:
        if 1 not in self.dropped:
            return
        if set_to_none:
            self._cleared[id(module)] = module  # Walking it can wait, and is seldom needed.
        else:
            self._give_back(module.parameters())

    def _give_back(self, parameters: Iterable[torch.Tensor]) -> None:
        """A script that zeroes its gradients in place counts on having them."""
        self._settle_cleared()
        for parameter in self._take_dropped(parameters):
            self._script_zeroes = True
            restore(parameter, present=True)

    def _settle_cleared(self) -> None:
        """A gradient that the script would have dropped itself does not come back."""
        while self._cleared:
            self._take_dropped(self._cleared.popitem()[1].parameters())

    def _take_dropped(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Returns those whose gradients a commit has dropped, and forgets that it has."""
        if 1 not in self.dropped:
            return []
        ids = set(map(id, parameters))
        flagged = list(zip(optimizers.parameters_of(self._optimizer), self.dropped, strict=False))
        self.dropped = bytes(flag and id(p) not in ids for p, flag in flagged)
        return [p for p, flag in flagged if flag and id(p) in ids]

    def choose_probes(self, names: Mapping[int, str], fsdp: Mapping[int, Any]) -> None:
        """Both mappings are by the id of a parameter."""
        old, self._probes, self.lacks_probes = self._probes, {}, False
        for group in self._optimizer.param_groups:
            trained = [p for p in group["params"] if p.requires_grad and p.is_leaf]
            reached = [p for p in trained if id(p) in self._reached] if self._reached else []
            for parameter in {id(p): p for p in trained[:1] + reached + trained[-1:]}.values():
                key, target = id(parameter), parameter
                if key in fsdp:  # FSDP2 makes its gathered parameter at the first forward.
                    target = getattr(fsdp[key], "_unsharded_param", None)
                if key in old and old[key].target is target:
                    self._probes[key] = old.pop(key)
                elif target is not None and target.requires_grad:
                    name = names.get(key, "/a parameter").partition("/")[2]
                    self._probes[key] = _Probe(self._optimizer, name, parameter, target)
                else:
                    self.lacks_probes = True
        for probe in old.values():
            probe.remove()

    def release(self) -> None:
        if self._override is not None:
            self._override.remove()
            _module_zeroing.remove(self._before_module_zeroes)
            self._override = None
        while self._probes:
            self._probes.popitem()[1].remove()

    @property
    def unused(self) -> bool:
        """Whether backward has made gradients that no step has used and that are still there."""
        listed = optimizers.parameters_of(self._optimizer)
        return any(probe.unused and probe.eager for probe in self._probes.values()) and any(
            parameter.grad is not None for parameter in listed
        )

    def check_step(self) -> None:
        self._check(_Probe.suspicion, "optimizer.step()")

    def check_sums(self) -> None:
        """For a commit, where nothing tells when the script has used its gradients."""
        self._check(_Probe.summed_across, "the weights' update")

    def _check(self, suspicion: Callable[[_Probe], torch.Tensor | None], update: str) -> None:
        """On a GPU it waits for the answer only the first time, and later raises a step late."""
        for probe in self._probes.values():
            if (flag := suspicion(probe)) is None:
                continue
            event = None
            if flag.is_cuda and self._has_waited:
                flag, event = flag.to("cpu", non_blocking=True), torch.cuda.Event()  # type: ignore[no-untyped-call, unused-ignore]
                event.record(torch.cuda.current_stream(self._device))
            self._verdicts.append((probe.name, flag, event))
        self._has_waited |= bool(self._verdicts)
        while self._verdicts and (self._verdicts[0][2] is None or self._verdicts[0][2].query()):
            name, flag, _ = self._verdicts.popleft()
            if flag:
                self._verdicts.clear()
                raise Error(
                    f"the gradient of {name!r} was accumulated across a commit, so a kill would "
                    f"lose part of it; commit only after {update}, and drop used or stale "
                    "gradients with zero_grad()"
                )

    def note_step(self) -> None:
        self._stepped = True
        for probe in self._probes.values():
            probe.note_step()

    def before_commit(self) -> bool:
        """Drops the gradients that one of our optimizers has just used.

        Returns whether a CUDA graph refills the gradients, which must then stay where they are.
        """
        probes, optimizer = self._probes.values(), self._optimizer
        stepped, self._stepped = self._stepped, False
        eager = any(probe.eager for probe in probes)
        self._refilled_by_graph = (
            self._refilled_by_graph
            or any(probe.captured for probe in probes)
            or (stepped and not eager and cuda_graphs.exist(self._device))
        )
        if (
            stepped
            and optimizers.is_own(optimizer)
            and (not optimizers.is_sharded(optimizer) or optimizer._lends())
            and not (self._refilled_by_graph or self._script_zeroes)
            and not any(probe.changed_since_step() for probe in probes)
        ):
            parameters = optimizers.parameters_of(optimizer)
            self.dropped, self._cleared = presence(parameters), {}
            for parameter in itertools.compress(parameters, self.dropped):
                parameter.grad = None
        self._settle_cleared()
        if not (stepped or self._refilled_by_graph or any(each.has_gradient for each in probes)):
            self._probe_reached()
        return self._refilled_by_graph

    def _probe_reached(self) -> None:
        parameters = optimizers.parameters_of(self._optimizer)
        reached = list(itertools.compress(parameters, presence(parameters)))
        if reached:
            self._reached, self.lacks_probes = {id(reached[0]), id(reached[-1])}, True

    def note_commit(self) -> None:
        for probe in self._probes.values():
            probe.note_commit()


def without_optimizer(model: torch.nn.Module, device: torch.device) -> Gradients:
    """Those of a model whose weights the script updates by hand."""
    groups = [{"params": list(model.parameters())}]
    return Gradients(types.SimpleNamespace(param_groups=groups), device)


def presence(parameters: Iterable[torch.Tensor]) -> bytes:
    """For each, whether it has a dense gradient.

    An optimizer steps on a gradient that was zeroed in place, and passes over a missing one.
    """
    return _torch_reader.have_dense_gradients(parameters, ShardedGradient)


def restore(parameter: torch.Tensor, present: bool) -> None:
    """Gives a successor's parameter zeros where the commit saw a gradient, and else none."""
    gradient = parameter.grad
    fits = gradient is not None and (gradient.shape, gradient.device) == (
        parameter.shape,
        parameter.device,
    )
    if gradient is not None and fits and (present or cuda_graphs.exist(parameter.device)):
        gradient.detach().zero_()
    elif present:
        dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        parameter.grad = torch.zeros_like(parameter, dtype=dtype)
    elif gradient is not None:
        parameter.grad = None
