"""What a step is told: hyperparameters, and the scaling that was put off until then."""

import math
import weakref
from typing import Any

import torch
from torch.amp.grad_scaler import OptState

from gpumemd import _abi, _native
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers.loss_scaler import LossScaler


class Scaling:
    """Unscaling and clipping add up to one divisor on the device, which the step applies."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.report = torch.tensor([math.nan, 0], dtype=torch.float32, device=device)
        self.reset()

    def reset(self) -> None:
        self._divisor: torch.Tensor | None = None
        self._unscaled = False
        self._clipped = False
        # On a lone rank, one parameter and the gradient that it had when it was clipped.
        self._clipped_gradient: tuple[torch.Tensor, weakref.ref[torch.Tensor]] | None = None
        self._lent: list[Any] = []  # What the step input points to.
        self._overflow: torch.Tensor | None = None
        # Of the divided gradients, if it is known; it saves the step a pass.
        self.squared_norm: torch.Tensor | None = None

    @property
    def is_pending(self) -> bool:
        """Whether the gradients are yet to be unscaled or clipped."""
        return self._divisor is not None

    def divide(self, by: torch.Tensor) -> None:
        by = by.to(self._device, torch.float32).reshape(())
        self._divisor = by if self._divisor is None else self._divisor * by
        if self.squared_norm is not None:
            self.squared_norm = self.squared_norm / by.double().square()

    def clip(self, by: torch.Tensor, lender: torch.Tensor | None) -> None:
        """`lender` is a parameter whose gradient stays in its `grad`, if there is one."""
        self.divide(by)
        self._clipped = True
        if lender is not None and lender.grad is not None:
            self._clipped_gradient = lender, weakref.ref(lender.grad)

    def require_unclipped(self) -> None:
        """For a new gradient, which the step would divide as it does those that were clipped."""
        if self._clipped:
            raise Error(
                "there are new gradients after clip_grad_norm, with no step between; to skip a "
                "step call the optimizer's zero_grad(), since `grad = None` does not reach it"
            )

    def require_same_gradients(self) -> None:
        """For a lone rank, which has no hooks to tell it of a backward pass."""
        if self._clipped_gradient is not None:
            lender, clipped = self._clipped_gradient
            if lender.grad is not None and lender.grad is not clipped():
                self.require_unclipped()

    def unscale(self, optimizer: Any, inverse: Any, scaler: Any) -> None:
        if scaler is not None and not scaler.is_enabled():
            return
        if isinstance(scaler, LossScaler):
            scaler.unscale_(optimizer)
            return
        if scaler is None and inverse is None:
            raise InvalidArgumentError("give unscale_grads an inv_scale or a grad_scaler")
        if self._unscaled:
            raise Error("these gradients have been unscaled already; step first")
        if scaler is None:
            self.divide(torch.as_tensor(inverse).double().reciprocal())
        else:
            self.divide(scaler._get_scale_async())
            scaler._per_optimizer_states[id(optimizer)]["stage"] = OptState.UNSCALED
        self._unscaled = True

    def take_over(self, optimizer: Any, scaler: Any, took_gradients: bool) -> None:
        """Does for this step what torch's GradScaler would do through `grad`."""
        state = scaler._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.READY and not self._unscaled:
            self.unscale(optimizer, None, scaler)
        elif took_gradients and not self._unscaled:
            raise Error(
                "GradScaler.unscale_ cannot reach sharded gradients; call "
                "optimizer.unscale_grads(grad_scaler=scaler) instead, or use gpumemd's LossScaler"
            )
        self._overflow = torch.zeros(1, dtype=torch.float32, device=self._device)
        state["found_inf_per_device"] = {self._device: self._overflow}

    def for_norm(self) -> Any:
        return _abi.StepInput(gradient_factor=1, loss_scale=_address(self._divisor))

    def for_step(self, optimizer: Any) -> Any:
        """Valid until `reset`."""
        optimizer._require_capturable(self._device)
        scale, found_inf, overflow = optimizer._loss_scaling()
        if scale is not None and not self._unscaled:
            self.divide(scale)
            self._unscaled = True
        if overflow is None:
            overflow = self._overflow
        checks = self._divisor is not None or overflow is not None
        groups, rates = optimizer._group_rows(self._device, self._unscaled and optimizer._lends())
        self._lent += rates
        return _abi.StepInput(
            groups=_native.struct_array(_abi.GroupOptions, groups),
            group_count=len(groups),
            gradient_factor=1,
            max_grad_norm=optimizer._max_norm(checks),
            loss_scale=_address(self._divisor),
            found_inf=self._lend(found_inf),
            squared_norm=_address(self.squared_norm),
            report=_address(self.report),
            overflow=_address(overflow),
        )

    @property
    def loss_scale(self) -> torch.Tensor | None:
        """The whole divisor, if a loss scale is part of it."""
        return self._divisor if self._unscaled else None

    def _lend(self, scalar: torch.Tensor | None) -> int | None:
        if scalar is None:
            return None
        self._lent.append(lent := scalar.to(self._device, torch.float32))
        return lent.data_ptr()


def zero_dropped(parameter: torch.Tensor, mask: torch.Tensor) -> None:
    """For a parameter that is in no shard. The mask's bits are in the order of its memory."""
    places = torch.arange(8, dtype=torch.uint8, device=parameter.device)
    bits = mask.to(parameter.device)[:, None] >> places & 1
    flat = parameter.detach().as_strided((parameter.numel(),), (1,))
    flat.masked_fill_(bits.view(-1)[: len(flat)] == 0, 0)


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
