"""Muon, with PyTorch's options. docs/muon.md describes it."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from gpumemd import _abi, _shards, _torch
from gpumemd.errors import InvalidArgumentError
from gpumemd.optimizers import _sharing
from gpumemd.optimizers._plan import Matrix, Member, Ranks
from gpumemd.optimizers._state import Keys
from gpumemd.optimizers.base import FusedOptimizer, Group, Options, flags_of
from gpumemd.optimizers.rules import adam_keys, moment_options

# By MuonScaling's values.
_SCALINGS = {None: 0, "original": 0, "match_rms_adamw": 1, "spectral_unclamped": 2}
_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}


def _uses_muon(group: Group) -> bool:
    return bool(group.get("use_muon", True))


class Muon(FusedOptimizer):
    """Momentum, orthogonalised for each matrix. A parameter of more dimensions is flattened.

    A group with `"use_muon": False` gets AdamW, with its `betas` and `eps`.

    Args:
        process_group: The ranks that have the same weights and gradients, as a torch process group
            or a gpumemd Communicator. DDP and FSDP2 are found without it.
        share_work: False has each replica orthogonalise every matrix itself.
    """

    _rule = _abi.RULE_MUON
    _takes = ("amsgrad",)
    # As in PyTorch. Lightning refuses to clip for an optimizer that unscales by itself.
    _step_supports_amp_scaling = False
    _unsaved = ("process_group", "share_work")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        process_group: Any = None,
        share_work: bool = True,
        **shared: Any,
    ) -> None:
        self.process_group = process_group
        self.share_work = share_work
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults, True, **shared)

    def _start(self) -> None:
        super()._start()
        self._ddp = _sharing.Ddp()
        self._communicator: Any = None

    def _share_among(self, communicator: Any) -> None:
        """Called by the communicator that averages its gradients."""
        self._communicator = communicator

    def add_param_group(self, param_group: Group) -> None:
        if not _uses_muon(param_group):
            for name, value in _ADAMW_DEFAULTS.items():
                param_group.setdefault(name, value)
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            for parameter in group["params"]:
                if not torch.nn.parameter.is_lazy(parameter):  # type: ignore[no-untyped-call, unused-ignore]
                    self._matrix_of(parameter, group)
        except InvalidArgumentError:
            self.param_groups.pop()
            self._first_options.pop()
            raise

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if not _uses_muon(group):
            return
        if group["adjust_lr_fn"] not in _SCALINGS:
            raise InvalidArgumentError(
                f"adjust_lr_fn is {group['adjust_lr_fn']!r}; use one of {list(_SCALINGS)}"
            )
        numbers = group["ns_coefficients"]
        if len(numbers) != 3 or not all(map(math.isfinite, numbers)):
            raise InvalidArgumentError(f"ns_coefficients is {numbers}; give three finite numbers")
        if group["ns_steps"] not in range(100):
            raise InvalidArgumentError(f"ns_steps is {group['ns_steps']}; give a count below 100")
        if group["momentum"] >= 1:
            raise InvalidArgumentError(f"momentum is {group['momentum']}; it must be below 1")
        if group.get("amsgrad"):
            raise InvalidArgumentError('amsgrad is only for a group with "use_muon": False')

    def _keys(self, group: Group) -> Keys:
        return Keys("momentum_buffer") if _uses_muon(group) else adam_keys(group)

    def _options(self, group: Group) -> Options:
        if not _uses_muon(group):
            options = moment_options(group, decoupled_decay=True)
            # OneCycleLR and CyclicLR set every group's `momentum`, and leave this mark.
            cycles = "base_momentum" in group
            return options._replace(beta1=float(group["momentum"])) if cycles else options
        return Options(
            beta1=float(group["momentum"]),
            epsilon=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            flags=flags_of(group, decoupled_decay=True, nesterov=group["nesterov"]),
        )

    def _named_options(self, group: Group) -> dict[bytes, float]:
        if not _uses_muon(group):
            return {}
        a, b, c = group["ns_coefficients"]
        return {
            b"newton_schulz.a": a,
            b"newton_schulz.b": b,
            b"newton_schulz.c": c,
            b"newton_schulz.steps": group["ns_steps"],
            b"muon_scaling": _SCALINGS[group["adjust_lr_fn"]],
        }

    def _matrix_of(self, parameter: torch.Tensor, group: Group) -> Matrix:
        if not _uses_muon(group):
            return Matrix()
        what = f"a {list(parameter.shape)} parameter"
        if parameter.dim() < 2:
            raise InvalidArgumentError(
                f'Muon takes matrices, not {what}; put it in a group with "use_muon": False'
            )
        rows, columns = len(parameter), math.prod(parameter.shape[1:])
        # The order of the columns changes nothing, so channels_last is as good as row-major.
        stride = _torch.dense_layout(_shards.local(parameter)).stride(0)
        sharded = _sharing.row_dimension(parameter) is not None
        row_major = stride == columns or len(_shards.local(parameter)) < 2
        if not row_major and (sharded or stride != 1):
            raise InvalidArgumentError(
                f"{what} has strides {parameter.stride()}, so it is no matrix in memory; make it "
                "contiguous"
            )
        # An empty one has nothing to orthogonalise, but a matrix's state.
        return Matrix(rows, columns, not row_major, sharded) if parameter.numel() else Matrix()

    def _ranks_key(self) -> object:
        return self.share_work, self.process_group, self._communicator, self._ddp.is_replicating()

    def _ranks_for(self, members: list[Member]) -> Ranks:
        matrices = [member.parameter for member in members if member.matrix.rows]
        shards, replicas = _sharing.groups_of_mesh(matrices)
        if any(map(_shards.is_sharded, matrices)):
            if self.process_group is not None:
                raise InvalidArgumentError(
                    "a DTensor's mesh says which ranks share it; leave process_group out"
                )
        elif self.share_work:
            given = (self.process_group, self._communicator)
            replicas = next((group for group in given if group is not None), None)
            if replicas is None:
                replicas = self._ddp.group_for(matrices, self)
        return Ranks(shards, replicas if self.share_work else None)
