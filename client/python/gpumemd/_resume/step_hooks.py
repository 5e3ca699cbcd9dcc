"""Tells a job of its optimizers' steps.

The hooks are plain functions, so that a copy or a pickle of an optimizer takes nothing of the job.
"""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from gpumemd import _torch
from gpumemd._resume import optimizers
from gpumemd._resume.gradients import Gradients

# Enough for the hooks, and the wrappers that schedulers and other optimizers put around a step.
_MOST_FRAMES = 16

# By the id of an optimizer.
_hooked: dict[int, "StepHooks"] = {}


def is_hooked(optimizer: object) -> bool:
    return id(optimizer) in _hooked


def _is_called_by_scaler() -> bool:
    """GradScaler leaves no mark on an optimizer whose gradients it has unscaled itself."""
    frame: types.FrameType | None = sys._getframe()
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == "_maybe_opt_step":
            return True
        frame = frame.f_back
    return False


class StepHooks:
    """`before` is told whether the step is a loss scaler's."""

    def __init__(
        self,
        optimizer: Any,
        device: torch.device,
        before: Callable[[bool], None],
        on_new_state: Callable[[], None],
    ) -> None:
        self.gradients = Gradients(optimizer, device)
        self._optimizer, self._device = optimizer, device
        self._before, self._on_new_state = before, on_new_state
        self._size = 0
        self._has_closure = False
        self._handles = []
        # A wrapper that skips Optimizer.__init__ runs no hooks, but its inner optimizer does.
        if "_optimizer_step_pre_hooks" in vars(optimizer):
            self._handles += [
                optimizer.register_step_pre_hook(_before_step),
                optimizer.register_step_post_hook(_after_step),
            ]
        _hooked[id(optimizer)] = self

    def remove(self) -> None:
        _hooked.pop(id(self._optimizer), None)
        self.gradients.release()
        while self._handles:
            self._handles.pop().remove()

    def _state_size(self) -> int:
        state = self._optimizer.state
        try:
            return sum(map(len, state.values()))
        except TypeError:  # It has entries that are no parameter's.
            return sum(len(each) for each in state.values() if isinstance(each, dict))

    def before_step(self, has_closure: bool) -> None:
        if _torch.is_capturing(self._device):
            return
        # A closure makes the step's gradients itself.
        self._has_closure = has_closure
        if not has_closure:
            self.gradients.check_step()
        self._size = self._state_size()
        attributes = vars(self._optimizer)
        is_lent = any(name in attributes for name in optimizers.SCALER_ATTRIBUTES)
        self._before(is_lent or _is_called_by_scaler())

    def after_step(self) -> None:
        if _torch.is_capturing(self._device):
            return
        optimizer = self._optimizer
        if self._has_closure:
            self.gradients.check_step()
        self.gradients.note_step()
        if optimizers.is_sharded(optimizer):
            if optimizer._listed is None:
                self._on_new_state()
        elif self._state_size() > self._size:
            self._on_new_state()
            if optimizers.is_own(optimizer) and self._device.type == "cuda":
                # The next step may be captured, when it could not plan for the new addresses.
                optimizer._planner.current(optimizer)


@_torch.not_compiled
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (hooks := _hooked.get(id(optimizer))) is not None:
        hooks.before_step(any(map(callable, (*args[1:], *kwargs.values()))))


@_torch.not_compiled
def _after_step(optimizer: Any, _args: object, _kwargs: object) -> None:
    if (hooks := _hooked.get(id(optimizer))) is not None:
        hooks.after_step()
