"""The optimizers with Apex's options, and AdamW. docs/optimizers.md gives their formulas."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from gpumemd import _abi, _shards
from gpumemd.errors import InvalidArgumentError
from gpumemd.optimizers._compact import CODES
from gpumemd.optimizers._state import Keys, to_saved
from gpumemd.optimizers.base import FusedOptimizer, Group, Options, flags_of, those_set

_MOMENTS = Keys("exp_avg", "exp_avg_sq")
_AMSGRAD = _MOMENTS._replace(largest_moment="max_exp_avg_sq")


def adam_keys(group: Group) -> Keys:
    return _AMSGRAD if group.get("amsgrad") else _MOMENTS


def moment_options(group: Group, **switches: object) -> Options:
    numbers = *group["betas"], group["eps"], group["weight_decay"]
    beta1, beta2, epsilon, decay = map(float, numbers)
    flags = flags_of(
        group,
        bias_correction=group.get("bias_correction", True),
        gradient_averaging=group.get("grad_averaging"),
        **switches,
    )
    return Options(beta1, beta2, epsilon, decay, flags=flags)


def with_decay_kind(adam: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Notes an Adam's kind of weight decay in its saved groups, as PyTorch does."""
    for group in saved["param_groups"]:
        group["decoupled_weight_decay"] = bool(adam.adam_w_mode)
    return saved


def take_decay_kind(adam: Any, group: Group) -> None:
    """Removes that note from a saved group, and refuses the other kind."""
    decoupled = bool(group.pop("decoupled_weight_decay", adam.adam_w_mode))
    if group["weight_decay"] and decoupled != bool(adam.adam_w_mode):
        raise InvalidArgumentError(
            f"this is the state of {'AdamW' if decoupled else 'Adam with an L2 term'}; load "
            f"it into {type(adam).__name__}(adam_w_mode={decoupled})"
        )


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam with an L2 term if `adam_w_mode` is False, with PyTorch's numbers."""

    _rule = _abi.RULE_ADAM
    _settings = ("adam_w_mode", "max_grad_norm")
    _takes = ("amsgrad",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        **shared: Any,
    ) -> None:
        self.adam_w_mode = adam_w_mode
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            **those_set(amsgrad=amsgrad),
        }
        shared |= {"capturable": capturable, "master_weights": master_weights}
        super().__init__(params, defaults, set_grad_none, **shared)

    def _keys(self, group: Group) -> Keys:
        return adam_keys(group)

    def _options(self, group: Group) -> Options:
        return moment_options(group, decoupled_decay=self.adam_w_mode)

    def _translate_group(
        self, group: Group, parameters: list[torch.Tensor], states: dict[Any, dict[str, Any]]
    ) -> None:
        take_decay_kind(self, group)

    def state_dict(self, *, float32: bool = False) -> dict[str, Any]:
        return with_decay_kind(self, super().state_dict(float32=float32))


class AdamW(FusedAdam):
    """FusedAdam with the arguments, defaults and groups of torch.optim.AdamW."""

    _unsaved = ("_step_supports_amp_scaling",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Any,
    ) -> None:
        if differentiable:
            raise InvalidArgumentError(
                "autograd cannot follow a fused step; use torch.optim.AdamW for differentiable=True"
            )
        self.adam_w_mode = True
        # As in PyTorch. Lightning refuses to clip for an optimizer that unscales by itself.
        self._step_supports_amp_scaling = bool(fused)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            # These change nothing here, but PyTorch's checkpoints and optimizer expect them.
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": False,
            "fused": fused,
        }
        FusedOptimizer.__init__(self, params, defaults, True, capturable=capturable, **shared)


class FusedSGD(FusedOptimizer):
    """SGD with PyTorch's numbers. `wd_after_momentum` keeps the decay out of the momentum.

    `materialize_master_grads` changes nothing: no step here needs such gradients.
    """

    _rule = _abi.RULE_SGD
    _settings = ("wd_after_momentum", "max_grad_norm")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = True,
        **shared: Any,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise InvalidArgumentError("nesterov needs a momentum above 0 and no dampening")
        self.wd_after_momentum = wd_after_momentum
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults, set_grad_none, **shared)

    def _keys(self, group: Group) -> Keys:
        return Keys("momentum_buffer" if group["momentum"] else None)

    def _keys_of(self, parameter: torch.Tensor, group: Group, state: Mapping[str, Any]) -> Keys:
        keys = super()._keys_of(parameter, group, state)
        kept = state.get("momentum_buffer") is not None or "momentum_buffer" + CODES in state
        return keys._replace(first_moment="momentum_buffer") if kept else keys

    def _options(self, group: Group) -> Options:
        return Options(
            beta1=float(group["momentum"]),
            weight_decay=float(group["weight_decay"]),
            dampening=float(group["dampening"]),
            flags=flags_of(
                group, decoupled_decay=self.wd_after_momentum, nesterov=group["nesterov"]
            ),
        )


class FusedLAMB(FusedOptimizer):
    """Adam's update, rescaled to the norm of each tensor that has weight decay.

    `use_nvlamb` rescales those without decay too.
    """

    _rule = _abi.RULE_LAMB
    _settings = ("adam_w_mode", "use_nvlamb", "max_grad_norm")
    _can_be_compact = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        **shared: Any,
    ) -> None:
        self._check_group({"amsgrad": amsgrad})
        self.adam_w_mode = adam_w_mode
        self.use_nvlamb = use_nvlamb
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
        }
        super().__init__(params, defaults, set_grad_none, max_grad_norm=max_grad_norm, **shared)

    def _keys(self, group: Group) -> Keys:
        return _MOMENTS

    def _options(self, group: Group) -> Options:
        return moment_options(group, decoupled_decay=self.adam_w_mode, always_adapt=self.use_nvlamb)


class FusedNovoGrad(FusedOptimizer):
    """Momentum, divided by a running norm of each tensor's gradient.

    `norm_type` is 2, or 0 for the largest magnitude.
    """

    _rule = _abi.RULE_NOVOGRAD
    _settings = ("reg_inside_moment", "max_grad_norm")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
        **shared: Any,
    ) -> None:
        self._check_group({"amsgrad": amsgrad})
        self.reg_inside_moment = reg_inside_moment
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
        }
        super().__init__(params, defaults, set_grad_none, **shared)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group.get("norm_type", 2) not in (0, 2):
            raise InvalidArgumentError(
                f"norm_type is {group['norm_type']}; use 2, or 0 for the largest magnitude"
            )

    def _keys(self, group: Group) -> Keys:
        return Keys("exp_avg", grad_norm="grad_norm")

    def _options(self, group: Group) -> Options:
        return moment_options(
            group,
            decoupled_decay=not self.reg_inside_moment,
            max_norm=group["norm_type"] == 0,
            norm_starts_at_zero=group["init_zero"],
        )

    def _translate_group(
        self, group: Group, parameters: list[torch.Tensor], states: dict[Any, dict[str, Any]]
    ) -> None:
        # Apex keeps two vectors of norms: of the 16-bit parameters, and of the others.
        if (vectors := group.pop("exp_avg_sq", None)) is None:
            return
        narrow, wide = map(iter, vectors)
        for index, parameter in zip(group["params"], parameters, strict=False):
            if index in states:
                norms = wide if parameter.dtype == torch.float32 else narrow
                states[index]["grad_norm"] = next(norms, 0)


# torch.optim.Adagrad needs these in a loaded group.
_PYTORCHS_ADAGRAD = {"lr_decay": 0, "initial_accumulator_value": 0}


class _SavedAdagradGroup(dict[str, Any]):
    """Has PyTorch's further options only once it is copied, as load_state_dict does, or pickled.

    torch.distributed.checkpoint demands each key that it sees here of the checkpoint that it loads,
    and a checkpoint may lack those.
    """

    def __reduce__(self) -> Any:
        # torch.load refuses a call of dict itself.
        return OrderedDict, (), None, None, iter({**_PYTORCHS_ADAGRAD, **self}.items())


class FusedAdagrad(FusedOptimizer):
    """Adagrad with PyTorch's numbers. `adagrad_w_mode` decays the weights directly."""

    _rule = _abi.RULE_ADAGRAD
    _settings = ("adagrad_w_mode", "max_grad_norm")
    _takes = ("lr_decay",)
    _can_be_compact = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        **shared: Any,
    ) -> None:
        self.adagrad_w_mode = adagrad_w_mode
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        defaults |= those_set(
            lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value
        )
        super().__init__(params, defaults, set_grad_none, **shared)

    def _keys(self, group: Group) -> Keys:
        initial = float(group.get("initial_accumulator_value", 0))
        return Keys(second_moment="sum", initial_second_moment=initial)

    def _named_options(self, group: Group) -> dict[bytes, float]:
        return {b"learning_rate_decay": group["lr_decay"]} if group.get("lr_decay") else {}

    def _options(self, group: Group) -> Options:
        return Options(
            epsilon=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            flags=flags_of(group, decoupled_decay=self.adagrad_w_mode),
        )

    def _translate_group(
        self, group: Group, parameters: list[torch.Tensor], states: dict[Any, dict[str, Any]]
    ) -> None:
        for option in _PYTORCHS_ADAGRAD:
            if not group.get(option) and option not in self.defaults:
                group.pop(option, None)
        # The zeros of a frozen parameter would only take up memory.
        for index, parameter in zip(group["params"], parameters, strict=False):
            state = states.get(index, {})
            idle = not parameter.requires_grad and state.keys() == {"step", "sum"}
            if idle and not state["step"] and not _shards.local(state["sum"]).any():
                del states[index]

    def state_dict(self, *, float32: bool = False) -> dict[str, Any]:
        """With what torch.optim.Adagrad needs: its options, and a sum for all that it trains."""
        saved = super().state_dict()
        saved["param_groups"] = list(map(_SavedAdagradGroup, saved["param_groups"]))
        for group, own in zip(saved["param_groups"], self.param_groups, strict=True):
            for index, parameter in zip(group["params"], own["params"], strict=True):
                trained = parameter.requires_grad and not is_lazy(parameter)  # type: ignore[no-untyped-call, unused-ignore]
                if trained and index not in saved["state"]:
                    initial = self._keys(own).initial_second_moment
                    sums = torch.full_like(parameter, initial, dtype=torch.float32)
                    saved["state"][index] = to_saved({"sum": sums})
        return saved
