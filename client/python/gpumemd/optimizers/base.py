"""What the fused optimizers share."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch.autograd.graph import increment_version
from torch.nn.parameter import is_lazy

from gpumemd import _abi, _shards, _torch
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers import _compact, _hooks, _planner, _state
from gpumemd.optimizers._plan import Gradients, Matrix, Member, Plan, Ranks, Scalars
from gpumemd.optimizers._state import Keys

Group = dict[str, Any]

_SHARED = (
    "set_grad_none",
    "capturable",
    "master_weights",
    "store_param_remainders",
    "accumulate_in_fp32",
    "compact",
    "_first_options",
)


class Options(NamedTuple):
    """A gpumemd_group_options, but for the learning rate."""

    beta1: float = 0
    beta2: float = 0
    epsilon: float = 0
    weight_decay: float = 0
    dampening: float = 0
    flags: int = 0

    def unscaling(self, unscales: bool) -> "Options":
        """If `unscales`, the update also writes the unscaled gradients back."""
        flag = _abi.GROUP_UNSCALE_GRADIENTS
        return self._replace(flags=self.flags | flag) if unscales else self


def flags_of(group: Group, **switches: object) -> int:
    """Those of the switches that are on, and of the group's `maximize`."""
    switches["maximize"] = group.get("maximize")
    return sum(getattr(_abi, f"GROUP_{name.upper()}") for name, on in switches.items() if on)


def those_set(**options: Any) -> Group:
    """For options that a group has only if they are set.

    torch.distributed.checkpoint demands each of a group's keys of the checkpoint that it loads.
    """
    return {name: value for name, value in options.items() if value}


def loss_of(closure: Callable[[], Any] | None) -> Any:
    """Runs a step's closure, if it has one."""
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class NativeOptimizer(torch.optim.Optimizer):
    """What FusedOptimizer and DistributedFusedAdam share: groups, learning rates and loss scaling.

    The native step unscales, clips and checks for an overflow by itself.
    """

    _step_supports_amp_scaling = True
    _step_checks_overflow = True
    profile_hook_step = staticmethod(_hooks.hooked_when_observed)
    # The attributes that shape the update, besides the groups' options.
    _settings: ClassVar[tuple[str, ...]] = ("max_grad_norm",)
    # The groups' options that only some rules have.
    _takes: ClassVar[tuple[str, ...]] = ()
    compact = False

    def __init__(
        self,
        params: Iterable[Any],
        defaults: Group,
        *,
        max_grad_norm: float | None,
        compact: bool,
        maximize: bool,
        capturable: bool,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm >= 0:
            raise InvalidArgumentError(f"max_grad_norm is {max_grad_norm}; it must be 0 or more")
        self.max_grad_norm = max_grad_norm
        self.compact = compact
        self.capturable = capturable
        # Each group's options as it was added, before any schedule changed them.
        self._first_options: list[Group] = []
        defaults |= those_set(maximize=maximize)
        self._check_group(defaults)
        super().__init__(params, defaults)

    def _options(self, group: Group) -> Options:
        raise NotImplementedError

    def _adopt(self, group: Group) -> None:
        """Prepares a group that has just been added. If this raises, the group is removed."""
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        _check_options(type(self).__name__, group, self._takes)
        if group.get("compact", self.compact) != self.compact:
            raise InvalidArgumentError("compact is the optimizer's option, not a group's; move it")
        if self.compact and group.get("amsgrad"):
            raise InvalidArgumentError(
                "amsgrad's maximum would grow with the rounding errors of compact state; use one "
                "or the other"
            )

    def add_param_group(self, param_group: Group) -> None:
        self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        own = {name: getattr(self, name) for name in self._settings}
        self._first_options.append(copy.deepcopy({key: group[key] for key in self.defaults} | own))
        try:
            self._adopt(group)
        except BaseException:
            self.param_groups.pop()
            self._first_options.pop()
            raise

    def _loaded_group(self, saved: Group) -> Group:
        """Returns a checked copy of a state dict's group, with defaults for what it lacks."""
        group = {**self.defaults, **saved}
        # A schedule's last step may have left any learning rate.
        self._check_group({**group, "lr": 0})
        return group

    def _group_numbers(self) -> dict[torch.Tensor, int]:
        """Returns the number of each parameter's group."""
        return {p: i for i, group in enumerate(self.param_groups) for p in group["params"]}

    def _loss_scaling(self) -> tuple[Any, Any, Any]:
        """Returns the scale, found_inf and overflow flag that a loss scaler sets for one step."""
        own = vars(self)
        return own.get("grad_scale"), own.get("found_inf"), own.get("overflow_flag")

    def _max_norm(self, checks_overflow: bool) -> float:
        """Returns the native step's limit: infinity only checks the norm, and 0 skips it."""
        return self.max_grad_norm or (math.inf if checks_overflow else 0)

    def _group_rows(
        self, device: torch.device, unscales: bool
    ) -> tuple[list[tuple[Any, ...]], list[torch.Tensor | float]]:
        """Returns a gpumemd_group_options for each group, and the learning rates that they use.

        Keep the rates until the step has been queued, since a row may hold a rate's address.
        """
        rates = [self._learning_rate(group, device) for group in self.param_groups]
        others = [self._options(group).unscaling(unscales) for group in self.param_groups]
        rows = [
            (0, *other, rate.data_ptr()) if isinstance(rate, torch.Tensor) else (rate, *other, None)
            for rate, other in zip(rates, others, strict=True)
        ]
        return rows, rates

    def _learning_rate(self, group: Group, device: torch.device) -> torch.Tensor | float:
        if self.capturable and not _torch.is_capturing(device):
            self._move_learning_rate(group)
        rate = group["lr"]
        if isinstance(rate, torch.Tensor) and rate.is_cuda:
            return _shards.local(rate).to(device, torch.float32)
        if self.capturable and group["params"] and _torch.is_capturing(group["params"][0].device):
            raise Error(
                "a CUDA graph would fix the learning rate, which is not on the GPU; take one step "
                'before the capture, and change the rate with group["lr"].fill_()'
            )
        return float(rate)

    def _move_learning_rate(self, group: Group) -> None:
        if group["params"] and (device := group["params"][0].device).type == "cuda":
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device)

    def _require_capturable(self, device: torch.device) -> None:
        if not self.capturable and _torch.is_capturing(device):
            raise Error("a CUDA graph would fix the learning rate; pass capturable=True")

    @property
    def last_grad_norm(self) -> torch.Tensor:
        """The last step's norm, on the device; NaN if it neither clipped nor checked."""
        return self._last_report()[0].clone()

    @property
    def last_step_skipped(self) -> torch.Tensor:
        """Whether the last step was skipped for an overflow, on the device."""
        return self._last_report()[1] != 0

    def _last_report(self) -> torch.Tensor:
        raise NotImplementedError


class FusedOptimizer(NativeOptimizer):
    """The base of the fused optimizers. Each takes these options by keyword.

    Parameters are float32, float16 or bfloat16, and state is float32 unless it is compact. A step
    never waits for the GPU, and gives the same bits on every run. It changes gradients only to
    undo a loss scale.

    Args:
        max_grad_norm: Clips the norm of all gradients, and skips the step if it is not finite.
        master_weights: Keeps float32 copies of 16-bit parameters. They follow outside writes.
        store_param_remainders: Keeps only the 16 bits of a master that a bfloat16 parameter lacks,
            which is smaller and faster. After an outside write they are stale, by under a rounding.
        compact: Keeps moments in 8 bits, and gives a bfloat16 parameter a master of 8 more.
        maximize: Climbs the gradient.
        accumulate_in_fp32: Has autograd keep 16-bit parameters' gradients in float32.
        capturable: Keeps learning rates on the device, so that a CUDA graph may hold the step.
        fused, foreach: PyTorch's; they change nothing.
    """

    _rule: ClassVar[int]
    # Those of its own that a copy needs, but a state dict or a resumed job does not.
    _unsaved: ClassVar[tuple[str, ...]] = ()
    _can_be_compact: ClassVar[bool] = True

    def __init__(
        self,
        params: Iterable[Any],
        defaults: Group,
        set_grad_none: bool,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        store_param_remainders: bool = False,
        compact: bool = False,
        maximize: bool = False,
        accumulate_in_fp32: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
    ) -> None:
        if accumulate_in_fp32 and not hasattr(torch.Tensor, "grad_dtype"):
            raise Error("accumulate_in_fp32 needs Tensor.grad_dtype; use PyTorch 2.10 or later")
        if compact and not self._can_be_compact:
            raise InvalidArgumentError(
                f"{type(self).__name__} has no compact state; use FusedAdam, FusedSGD or Muon"
            )
        self.set_grad_none = set_grad_none
        self.master_weights = master_weights
        self.store_param_remainders = store_param_remainders
        self.accumulate_in_fp32 = accumulate_in_fp32
        self._start()
        super().__init__(
            params,
            defaults,
            max_grad_norm=max_grad_norm,
            compact=compact,
            maximize=maximize,
            capturable=capturable,
        )

    def _start(self) -> None:
        self._planner = _planner.Planner()
        self._report: torch.Tensor | None = None
        self._captured: list[object] = []  # What CUDA graphs refer to.

    def _keys(self, group: Group) -> Keys:
        """The state that the rule needs."""
        raise NotImplementedError

    def _named_options(self, group: Group) -> dict[bytes, float]:
        """Those that Options has no field for, as gpumemd_named_option names them."""
        return {}

    def _keys_of(self, parameter: torch.Tensor, group: Group, state: Mapping[str, Any]) -> Keys:
        master = None
        if parameter.dtype == torch.bfloat16 and (self.compact or self.store_param_remainders):
            master = "short_remainder" if self.compact else "remainder"
        elif parameter.dtype != torch.float32 and (
            self.master_weights or self.store_param_remainders
        ):
            master = "master"
        compact = self.compact and _compact.fits(parameter)
        return self._keys(group)._replace(master=master, compact=compact)

    def _matrix_of(self, parameter: torch.Tensor, group: Group) -> Matrix:
        return Matrix()

    def _ranks_for(self, members: list[Member]) -> Ranks:
        """The ranks that share the work on the members' matrices."""
        return Ranks()

    def _ranks_key(self) -> object:
        """It changes when those ranks may have."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*_SHARED, *self._settings, *self._unsaved)}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_planner" not in vars(self):
            self._start()
        for group in state["param_groups"]:
            for parameter in group["params"]:
                if isinstance(loaded := state["state"].get(parameter), _state.Loaded):
                    state["state"][parameter] = own = loaded.copy()
                    # Masters change their form at the next step, when the weights are loaded too.
                    form = next((key for key in _state.MASTERS if key in own), None)
                    keys = self._keys_of(parameter, group, own)._replace(master=form)
                    _state.conform(parameter, own, keys)
        # Only set_masks makes a parameter dense again.
        for parameter, old in vars(self).get("state", {}).items():
            if "mask" in old:
                state["state"][parameter].setdefault("mask", old["mask"])
        self._planner.forget()
        super().__setstate__(state)
        for group in self.param_groups:
            self._adopt(group)

    def _last_report(self) -> torch.Tensor:
        return torch.tensor([math.nan, 0]) if self._report is None else self._report

    @_torch.not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights."""
        loss = loss_of(closure)
        if work := self._planner.current(self):
            self._launch(work)
        return loss

    def _launch(self, work: list[tuple[Plan, Gradients]]) -> None:
        home = work[0][0].device
        self._require_capturable(home)
        if self._report is None or self._report.device != home:
            self._report = torch.zeros(2, dtype=torch.float32, device=home)
        scale, found_inf, flag = self._loss_scaling()
        max_norm = self._max_norm(flag is not None and found_inf is None)
        scalars = [
            Scalars(self._on(plan.device, scale), self._on(plan.device, found_inf))
            for plan, _ in work
        ]
        if max_norm and len(work) > 1:
            parts = [p.squared_norm(g, s) for (p, g), s in zip(work, scalars, strict=True)]
            total = torch.stack([part.to(home) for part in parts]).sum()
            scalars = [
                own._replace(squared_norm=total.to(plan.device))
                for (plan, _), own in zip(work, scalars, strict=True)
            ]
        at_home = flag is not None and flag.device == home
        scalars[0] = scalars[0]._replace(report=self._report, overflow=flag if at_home else None)
        for (plan, gradients), own in zip(work, scalars, strict=True):
            self._step_plan(plan, gradients, max_norm, own)
            if own.loss_scale is not None:
                plan.skipped_steps.unscale(gradients.addresses, self._report, own.loss_scale)
        if flag is not None and not at_home:
            flag.clamp_(min=self._report[1].to(flag.device))

    def _step_plan(
        self, plan: Plan, gradients: Gradients, max_norm: float, scalars: Scalars
    ) -> None:
        options, rates = self._group_rows(plan.device, scalars.loss_scale is not None)
        named = [
            (number, *option)
            for number, group in enumerate(self.param_groups)
            for option in self._named_options(group).items()
        ]
        plan.step(options, named, gradients, max_norm, scalars)
        if _torch.is_capturing(plan.device):
            self._captured += plan, scalars, rates, [dict(s) for s in self.state.values()]
        increment_version(plan.parameters)

    def _on(self, device: torch.device, scalar: torch.Tensor | None) -> torch.Tensor | None:
        if scalar is None:
            return None
        return _shards.local(scalar).to(device, torch.float32)

    def set_masks(self, masks: Mapping[torch.Tensor, torch.Tensor | None]) -> None:
        """Prunes parameters, and keeps them so in every later step; None makes one dense again.

        In a mask, bit i % 8 of byte i // 8 is set if element i, in memory order, is kept.
        `gpumemd.sparsity.ASP` makes them.
        """
        groups = self._group_numbers()
        if any(parameter not in groups for parameter in masks):
            raise InvalidArgumentError("cannot mask a tensor that this optimizer does not train")
        checked = {
            p: None if mask is None else _state.checked_mask(p, mask).to(p.device, copy=True)
            for p, mask in masks.items()
            if _shards.local(p).numel()
        }
        # torch.distributed.checkpoint takes an optimizer with any state to have all of it.
        if not any(self.state.values()) and any(mask is not None for mask in checked.values()):
            self._make_state()
        members: dict[torch.device, list[Any]] = {}
        for parameter, mask in checked.items():
            if mask is None:
                self.state.get(parameter, {}).pop("mask", None)
                continue
            member = _planner.member_of(self, parameter, groups[parameter])
            # In place where it can be, since a CUDA graph may refer to it.
            member.state.setdefault("mask", mask)
            members.setdefault(mask.device, []).append(member)
        for listed in members.values():
            # To a mask, each shard is a whole matrix.
            plan = Plan([m._replace(matrix=_shard_as_matrix(m)) for m in listed], self._rule)
            for parameter in plan.parameters:
                plan.set_mask(parameter, checked[parameter])
            increment_version(plan.parameters)

    def edit_state(
        self, parameter: torch.Tensor, edit: Callable[[str, torch.Tensor], object]
    ) -> None:
        """Calls `edit(key, tensor)` to change each of a parameter's state arrays in place.

        Compact state is given as its values, and rounded again afterwards.
        """
        state = self.state.get(parameter, {})
        values = _state.expanded(state)
        for key, value in values.items():
            if key in ("step", "mask") or getattr(value, "shape", None) != parameter.shape:
                continue
            edit(key, value)
            if key + _compact.CODES in state:
                _compact.encode(value, state[key + _compact.CODES], state[key + _compact.SCALES])
            elif key == "remainder" and "short_remainder" in state:
                _shards.local(state["short_remainder"]).copy_(_shards.local(value) >> 8)

    def _make_state(self) -> None:
        for number, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if parameter.requires_grad and not is_lazy(parameter):  # type: ignore[no-untyped-call, unused-ignore]
                    _planner.member_of(self, parameter, number)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _adopt(self, group: Group) -> None:
        if self.capturable:
            self._move_learning_rate(group)
        for parameter in group["params"] if self.accumulate_in_fp32 else ():
            if parameter.dtype in (torch.float16, torch.bfloat16):
                if _shards.is_sharded(parameter):
                    raise InvalidArgumentError(
                        "FSDP2 sets a DTensor's gradient itself, so accumulate_in_fp32 cannot; "
                        "keep float32 parameters, and give fully_shard a MixedPrecisionPolicy"
                    )
                gradient, parameter.grad = parameter.grad, None
                parameter.grad_dtype = torch.float32
                parameter.grad = None if gradient is None else gradient.float()

    def state_dict(self, *, float32: bool = False) -> dict[str, Any]:
        """In the form of torch.optim's, with every bit of the state.

        With `float32`, it has float32 moments and masters, which torch.optim can load.
        """

        def convert(_: object, saved: dict[str, Any]) -> None:
            states = {index: state for index, state in saved["state"].items() if state}
            for group, own in zip(saved["param_groups"], self.param_groups, strict=True):
                for index, parameter in zip(group["params"], own["params"], strict=True):
                    if float32 and index in states:
                        states[index] = _state.in_float32(parameter, states[index])
            saved["state"] = {index: _state.to_saved(state) for index, state in states.items()}

        with self.register_state_dict_post_hook(convert, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, and that of its counterparts in torch.optim and Apex."""
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._translate(saved)):
            super().load_state_dict(state_dict)

    def _translate(self, saved: dict[str, Any]) -> dict[str, Any]:
        groups = [self._loaded_group(group) for group in saved["param_groups"]]
        states: dict[Any, _state.Loaded] = {}
        for group, own in zip(groups, self.param_groups, strict=False):
            # Apex counts steps by group, and an SGD not at all.
            shared = {"step": group.pop("step", 1)}
            found = {
                i: shared | saved["state"][i] for i in group["params"] if saved["state"].get(i)
            }
            self._translate_group(group, own["params"], found)
            states |= {index: _state.Loaded(state) for index, state in found.items()}
        return {**saved, "param_groups": groups, "state": states}

    def _translate_group(
        self, group: Group, parameters: list[torch.Tensor], states: dict[Any, dict[str, Any]]
    ) -> None:
        """Moves what a counterpart keeps in a saved group to its parameters' states."""


def _shard_as_matrix(member: Member) -> Matrix:
    shard = _shards.local(member.parameter)
    return Matrix(len(shard), shard[0].numel()) if member.matrix.rows else Matrix()


def _check_options(optimizer: str, group: Group, takes: tuple[str, ...]) -> None:
    """Refuses the options of other rules, and values out of range."""
    for option in ("amsgrad", "lr_decay"):
        if group.get(option) and option not in takes:
            raise InvalidArgumentError(
                f"{optimizer} has no {option}; use an optimizer of torch.optim for it"
            )
    if isinstance(group.get("bias_correction"), tuple | list):
        raise InvalidArgumentError(
            f"{optimizer}'s third argument is bias_correction, as in Apex; pass betas by name"
        )
    names = (
        "lr",
        "eps",
        "weight_decay",
        "momentum",
        "dampening",
        "lr_decay",
        "initial_accumulator_value",
    )
    limits = {name: (group[name], math.inf) for name in names if name in group}
    if "betas" in group:
        beta1, beta2 = group["betas"]
        limits |= {"beta1": (beta1, 1), "beta2": (beta2, 1)}
    for name, (value, limit) in limits.items():
        if not 0 <= value < limit:
            raise InvalidArgumentError(
                f"{name} is {value}; it must be at least 0 and below {limit}"
            )
