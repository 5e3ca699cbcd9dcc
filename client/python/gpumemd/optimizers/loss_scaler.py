"""A dynamic loss scale that lives on the device."""

import ctypes
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gpumemd import _abi, _native, _shards, _tensor_list, _torch
from gpumemd._native import library
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers._overlap import separate_gradients

OPTIONS = ("growth_factor", "backoff_factor", "growth_interval", "hysteresis", "min_scale")
_LENT = ("grad_scale", "found_inf", "overflow_flag")


class LossScaler:
    """In place of torch.amp.GradScaler, with its methods.

    With a fused optimizer it makes no pass of its own over the gradients and never waits for the
    GPU: the step unscales them and checks them as it takes their norm.

    Args:
        hysteresis: The scale backs off once this many iterations in a row have overflowed. Every
            overflow skips its step.
        min_scale: The scale backs off no further.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        hysteresis: int = 1,
        min_scale: float = 0.0,
        enabled: bool = True,
    ) -> None:
        self._enabled = enabled
        # A gpumemd_loss_scale. It moves to the device of the first loss, and no view of it is kept.
        self._state = torch.zeros(4, dtype=torch.float32, device="cpu")
        self._placed = False
        self._set_options(growth_factor, backoff_factor, growth_interval, hysteresis, min_scale)
        self._set_scale(init_scale)
        # For this iteration, by the id of an optimizer: what unscale_ found, and who has stepped.
        self._found_inf: dict[int, torch.Tensor] = {}
        self._stepped: set[int] = set()

    def _set_options(self, *values: Any) -> None:
        growth, backoff, interval, hysteresis, least = values
        counts = all(isinstance(n, int) and 1 <= n < 2**31 for n in (interval, hysteresis))
        if not (growth >= 1 and 0 < backoff <= 1 and 0 <= least < math.inf and counts):
            raise InvalidArgumentError(
                "a loss scaler needs a growth_factor of 1 or more, a backoff_factor above 0 and "
                "at most 1, a min_scale of 0 or more, and whole numbers from 1 to 2**31 - 1 as "
                f"growth_interval and hysteresis; it got {dict(zip(OPTIONS, values, strict=True))}"
            )
        self._options = dict(zip(OPTIONS, values, strict=True))

    def _change_options(self, changes: Mapping[str, Any]) -> None:
        self._set_options(*(changes.get(name, self._options[name]) for name in OPTIONS))

    def _set_scale(self, scale: float | torch.Tensor) -> None:
        in_range = isinstance(scale, int | float) and 0 < scale < 2.0**128
        if not in_range and not isinstance(scale, torch.Tensor):
            raise InvalidArgumentError(f"the scale is {scale!r}; it must be a float32 above 0")
        self._state[0] = scale

    def _place(self, device: torch.device) -> None:
        if not self._placed:
            self._state, self._placed = self._state.to(device), True

    def _place_beside(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"][:1]:
                self._place(parameter.device)

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        """Waits for the GPU."""
        return self._state[0].item() if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return float(self._options["growth_factor"])

    def set_growth_factor(self, new_factor: float) -> None:
        self._change_options({"growth_factor": new_factor})

    def get_backoff_factor(self) -> float:
        return float(self._options["backoff_factor"])

    def set_backoff_factor(self, new_factor: float) -> None:
        self._change_options({"backoff_factor": new_factor})

    def get_growth_interval(self) -> int:
        return int(self._options["growth_interval"])

    def set_growth_interval(self, new_interval: int) -> None:
        self._change_options({"growth_interval": new_interval})

    def scale(self, outputs: Any) -> Any:
        """Multiplies a loss, or each of several, by the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, torch.Tensor):
            self._place(outputs.device)
            # A copy, since backward may come after the next update.
            return outputs * self._state[0].to(outputs.device, copy=True)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise InvalidArgumentError("scale() takes a tensor, or a list or tuple of them")
        scaled = [self.scale(output) for output in outputs]
        return tuple(scaled) if isinstance(outputs, tuple) else scaled

    @_torch.not_compiled
    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divides the optimizer's gradients by the scale, for code that reads them before step."""
        if not self._enabled:
            return
        if id(optimizer) in self._found_inf or id(optimizer) in self._stepped:
            raise Error("these gradients are unscaled or stepped already; call update() first")
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._place_beside(optimizer)
        found = self._state.new_zeros(())
        if hasattr(optimizer, "unscale_grads") and not _shows_gradients(optimizer):
            optimizer.unscale_grads(inv_scale=self._state[0].reciprocal())
        elif gradients := [p.grad for p in parameters if p.grad is not None]:
            if any(gradient.dtype == torch.float16 for gradient in gradients):
                raise InvalidArgumentError(
                    "small float16 gradients would be zero once unscaled; leave unscaling and "
                    "clipping to a fused optimizer's step (max_grad_norm), or keep them in float32"
                )
            if separate_gradients(parameters):
                gradients = [p.grad for p in parameters if p.grad is not None]
            found = _divide(gradients, self._state[0])
            _shards.all_reduce(found, _shards.widest_mesh(gradients), largest=True)
        self._state[1].clamp_(min=found)
        self._found_inf[id(optimizer)] = found

    @_torch.not_compiled
    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Steps on the unscaled gradients, unless one is not finite.

        For an optimizer that is not fused, this waits for the GPU to learn that.
        """
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if id(optimizer) in self._stepped:
            raise Error("this optimizer has stepped already; call update() first")
        # By its type, since a wrapper would not pass on what is lent to it.
        fused = getattr(type(optimizer), "_step_checks_overflow", False)
        if not fused and id(optimizer) not in self._found_inf:
            self.unscale_(optimizer)
        self._place_beside(optimizer)
        found = self._found_inf.get(id(optimizer))
        if fused:
            lent = (self._state[0] if found is None else None), found, self._state[1]
            vars(optimizer).update(zip(_LENT, lent, strict=True))
        try:
            result = optimizer.step(*args, **kwargs) if fused or not found else None
        finally:
            for name in _LENT if fused else ():
                del vars(optimizer)[name]
        self._stepped.add(id(optimizer))
        return result

    @_torch.not_compiled
    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Ends the iteration: grows the scale or backs it off, or sets it to `new_scale`."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._set_scale(new_scale)
            self._state[1] = 0
        elif not self._in_iteration:
            raise Error("nothing was checked for an overflow; call step() before update()")
        else:
            library.gpumemd_loss_scale_update(
                _native.device_name(self._state.device),
                self._state.data_ptr(),
                ctypes.byref(_abi.LossScaleOptions(*self._options.values())),
                _torch.current_stream(self._state.device),
            )
        self._found_inf, self._stepped = {}, set()

    def _share_overflow(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """After unscale_: all of these skip their step if one must."""
        if self._enabled and len(optimizers) > 1:
            found = torch.stack([self._found_inf[id(each)] for each in optimizers]).max()
            self._found_inf.update(dict.fromkeys(map(id, optimizers), found))

    def _drop(self, optimizers: list[torch.optim.Optimizer], update: bool) -> None:
        """These will not step on what unscale_ has seen. An overflow in it still counts."""
        if update and self._in_iteration:
            self.update()
        for optimizer in optimizers:
            self._found_inf.pop(id(optimizer), None)

    def _update_keeping(self, waiting: list[torch.optim.Optimizer]) -> None:
        """As update, and brings the gradients that these are accumulating to the new scale."""
        if not self._enabled or not waiting:
            self.update()
            return
        if any(getattr(o, "_took_gradients", False) for o in waiting):
            raise Error(
                "the loss scale cannot change under the gradients of a sharded optimizer; "
                "step all optimizers together, or use bfloat16"
            )
        old, unscaled = self._state[0].clone(), set(self._found_inf)
        self.update()
        for optimizer in waiting:
            divisor = (1 if id(optimizer) in unscaled else old) / self._state[0]
            listed = (p.grad for group in optimizer.param_groups for p in group["params"])
            _divide([gradient for gradient in listed if gradient is not None], divisor)

    @property
    def _in_iteration(self) -> bool:
        """Whether `unscale_` or `step` has been called since the last `update`."""
        return bool(self._found_inf or self._stepped)

    def state_dict(self) -> dict[str, Any]:
        """In the form of GradScaler's, which can load it. Waits for the GPU."""
        if not self._enabled:
            return {}
        good_steps, overflows = self._state.view(torch.int32)[2:].tolist()
        counts = {"_growth_tracker": good_steps, "_overflows": overflows}
        return {"scale": self.get_scale(), **self._options, **counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, and GradScaler's."""
        if not self._enabled:
            return
        if "scale" not in state_dict:
            raise InvalidArgumentError("this state has no scale; it is a disabled scaler's")
        self._set_scale(state_dict["scale"])
        self._change_options(state_dict)
        counts = [0, state_dict.get("_growth_tracker", 0), state_dict.get("_overflows", 0)]
        self._state.view(torch.int32)[1:] = torch.tensor(counts, dtype=torch.int32)


def _shows_gradients(optimizer: Any) -> bool:
    """Whether a sharded optimizer's gradients can be unscaled in `grad`, for a caller to read."""
    return hasattr(optimizer, "_unscales_in_place") and optimizer._unscales_in_place()


def _divide(gradients: list[torch.Tensor], divisor: torch.Tensor) -> torch.Tensor:
    """In place. Returns 1 if a result is not finite, else 0."""
    found = divisor.new_zeros(())
    for _, part in _tensor_list.by_device(gradients):
        own, flag = divisor.to(part.device), found.to(part.device)
        part.call(library.gpumemd_multi_tensor_axpby, 1, part, 0, None, part, own, flag)
        part.write_back()
        found.copy_(flag)
    return found
