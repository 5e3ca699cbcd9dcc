"""Adam and AdamW in one pass over the state."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import increment_version

from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers import _plan
from gpumemd.optimizers._plan import Plan

if TYPE_CHECKING:
    from gpumemd._resume.stage import Stage

_SETTINGS = ("adam_w_mode", "set_grad_none", "max_grad_norm", "_first_options")


class FusedAdam(torch.optim.Optimizer):
    """AdamW, or Adam with an L2 term if `adam_w_mode` is False, with PyTorch's numbers.

    Parameters are float32, float16 or bfloat16 on one device, and moments are float32. With
    `max_grad_norm`, the step clips the norm of all its gradients, and is skipped if that norm is
    not finite. A step never changes a gradient and never waits for the GPU.
    """

    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm >= 0:
            raise InvalidArgumentError(f"max_grad_norm is {max_grad_norm}; it must be 0 or more")
        self.adam_w_mode = adam_w_mode
        self.set_grad_none = set_grad_none
        self.max_grad_norm = max_grad_norm
        # Each group's options as it was added, by which gpumemd.resume knows the job.
        self._first_options: list[dict[str, Any]] = []
        self._reset()
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        _check_group({**defaults, "amsgrad": amsgrad})
        super().__init__(params, defaults)

    def _reset(self) -> None:
        self._plans: dict[int, Plan | None] = {}
        self._cuts: list[int] | None = None
        self._stage: Stage | None = None  # Set under gpumemd.resume.
        self._report: torch.Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in _SETTINGS}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset()

    @property
    def last_grad_norm(self) -> torch.Tensor:
        """The last step's norm before clipping, on the device; NaN without `max_grad_norm`."""
        return self._last_report()[0].clone()

    @property
    def last_step_skipped(self) -> torch.Tensor:
        """Whether the last step was skipped for an overflow, on the device."""
        return self._last_report()[1] != 0

    def _last_report(self) -> torch.Tensor:
        if self._stage is not None:
            self._stage.require_committed("asking how the step went")
        return torch.tensor([math.nan, 0]) if self._report is None else self._report

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights.

        Under `gpumemd.resume` it takes the gradients, leaving `grad` None, and stages the update
        for `run.commit()`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for plan in self._current_plans():
            self._launch(plan)
        return loss

    def _launch(self, plan: Plan) -> None:
        if self._report is None or self._report.device != plan.device:
            self._report = torch.zeros(2, dtype=torch.float32, device=plan.device)
        scalars = [self._amp_scalar(name, plan.device) for name in ("grad_scale", "found_inf")]
        gradients = plan.gradients()
        if self._stage is not None:
            self._stage.check_step(gradients, scaled=scalars[1] is not None)
        plan.step(self._options(), gradients, self.max_grad_norm or 0, [*scalars, self._report])
        if self._stage is not None:
            self._stage.hold_step(gradients, scalars)
        else:
            increment_version(plan.members)

    def prune(self, parameter: torch.Tensor, dim: int = 1) -> None:
        """Prunes one of the optimizer's parameters to 2:4, and keeps it so in every later step.

        Of each four weights along `dim`, by default a Linear's or a convolution's input channels,
        the two largest in magnitude stay. Under `gpumemd.resume` this is staged as a step is.
        """
        if not any(parameter is p for group in self.param_groups for p in group["params"]):
            raise InvalidArgumentError("cannot prune a tensor that this optimizer does not train")
        if not -parameter.dim() <= dim < parameter.dim() or parameter.shape[dim] % 4 != 0:
            raise InvalidArgumentError(
                f"cannot prune shape {list(parameter.shape)} along dimension {dim}, whose size "
                "must be a multiple of 4; choose another `dim`, or leave it dense"
            )
        if parameter.numel() == 0:
            return
        if self._stage is not None:
            self._stage.prune(parameter, parameter.stride(dim))
            return
        state = self.state[parameter]
        if "mask" not in state:
            size = _plan.mask_bytes(parameter)
            state["mask"] = torch.full((size,), 0xFF, dtype=torch.uint8, device=parameter.device)
            self._plans.clear()
        plan = Plan.create([{"params": [parameter]}], self.state)
        assert plan is not None
        plan.prune(parameter, parameter.stride(dim))
        increment_version([parameter])

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)
        if self._stage is not None:
            self._stage.forget_leftovers()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_under_resume("add_param_group")
        _check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        own = {"adam_w_mode": self.adam_w_mode, "max_grad_norm": self.max_grad_norm}
        options = {key: self.param_groups[-1][key] for key in self.defaults}
        self._first_options.append(copy.deepcopy(options | own))

    def state_dict(self) -> dict[str, Any]:
        """In the form of torch.optim.AdamW's, which can load it."""
        if self._stage is not None:
            self._stage.require_committed("state_dict()")
        saved = super().state_dict()
        saved["state"] = {
            index: {**state, "step": _count_as_float(state.get("step", 0))}
            for index, state in saved["state"].items()
            if state
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, and that of torch.optim.AdamW and of Apex's FusedAdam."""
        self._refuse_under_resume("load_state_dict")
        groups = [{**self.defaults, **group} for group in state_dict["param_groups"]]
        states = {}
        for group in groups:
            _check_group(group)
            shared = {"step": group.pop("step")} if "step" in group else {}  # Apex counts by group.
            for index in group["params"]:
                if state_dict["state"].get(index):
                    states[index] = _Hidden({**shared, **state_dict["state"][index]})
        super().load_state_dict({**state_dict, "param_groups": groups, "state": states})
        for parameter, hidden in self.state.items():
            self.state[parameter] = state = {
                key: value.detach().to(parameter.device, copy=True)
                if torch.is_tensor(value)
                else value
                for key, value in hidden.state.items()
            }
            _plan.conform_state(parameter, state)

    def _refuse_under_resume(self, method: str) -> None:
        if self._stage is not None and not self._stage.released:
            raise Error(
                f"{method}() would change the optimizer outside a commit; call it before "
                "gpumemd.resume"
            )

    def _current_plans(self) -> Iterator[Plan]:
        """Yields each plan as soon as it is known to match the optimizer's tensors."""
        if self._stage is not None:
            yield self._stage.checked_plan(self.param_groups, self.state)
            return
        for part, groups in enumerate(self._parts()):
            plan = self._plans.get(part)
            if (
                plan is None
                or not plan.matches(groups, self.state)
                or any(parameter.grad is not None for parameter in plan.others)
            ):
                plan = self._plans[part] = Plan.create(groups, self.state)
            if plan is not None:
                yield plan

    def _parts(self) -> Iterator[list[dict[str, Any]]]:
        """The groups, in parts where no norm joins them: the first gets the GPU started."""
        if self._cuts is None:
            self._cuts = _plan.early_cuts(self.param_groups)
        leading, start = self.param_groups[0]["params"], 0
        for cut in [] if self.max_grad_norm else self._cuts:
            yield [{"params": leading[start:cut]}]
            start = cut
        yield [{"params": leading[start:]}, *self.param_groups[1:]]

    def _options(self) -> Iterator[tuple[float, ...]]:
        for group in self.param_groups:
            numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
            yield *map(float, numbers), bool(self.adam_w_mode), bool(group["bias_correction"])

    def _amp_scalar(self, name: str, device: torch.device) -> torch.Tensor | None:
        """What torch.amp.GradScaler sets for the length of a step."""
        scalar: torch.Tensor | None = getattr(self, name, None)
        if scalar is None:
            return None
        # A staged step reads it after the scaler has been updated.
        return scalar.to(device, torch.float32, copy=self._stage is not None)


class _Hidden:
    """Keeps state from Optimizer.load_state_dict, which would cast it to the parameter's dtype."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state


def _count_as_float(count: Any) -> torch.Tensor:
    steps = int(count)
    return torch.tensor(steps, dtype=torch.float32 if steps <= 2**24 else torch.float64)


def _check_group(group: dict[str, Any]) -> None:
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise InvalidArgumentError(f"FusedAdam has no {option}; use torch.optim.AdamW for it")
    beta1, beta2 = group["betas"]
    limits = {key: (group[key], math.inf) for key in ("lr", "eps", "weight_decay")}
    for name, (value, limit) in {**limits, "beta1": (beta1, 1), "beta2": (beta2, 1)}.items():
        if not 0 <= value < limit:
            raise InvalidArgumentError(
                f"{name} is {value}; it must be at least 0 and below {limit}"
            )
