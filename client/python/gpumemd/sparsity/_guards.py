"""Keeps pruned weights zero where no optimizer that ASP can hook is there to do so.

Backward gives a pruned weight a zero gradient, so any rule that starts from zero state leaves it
zero: an update by hand, or one through copies of the weights, as DeepSpeed's. Any other rule is
found out and refused. The hooks are on the weights, so copies and pickles of a model have none,
and a module is guarded again whenever it gets other weights.
"""

import functools
import gc
import weakref
from typing import Any

import torch
from torch import nn

from gpumemd import _shards, _tensor_hooks, _torch
from gpumemd.errors import Error
from gpumemd.sparsity import _layers, _optimizers

_CHECK_PERIOD = 64  # Backward passes. The powers of two below it are checked too.


class _Guard:
    """The hook on one weight's gradient."""

    def __init__(self, module: nn.Module, key: str) -> None:
        self.place = weakref.ref(module), key
        self._passes = self._steps = 0

    @_torch.not_compiled
    def __call__(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        module, key = self.place[0](), self.place[1]
        if module is None or gradient is None:
            return None
        weight, mask = module._parameters.get(key), module._buffers.get(_layers.mask_key(key))
        if weight is None or mask is None or mask.shape != gradient.shape:
            return None
        is_given = id(weight) in _optimizers.given_weights()
        self._passes += 1
        is_early = not is_given and self._passes > 1 and _CHECK_PERIOD % self._passes == 0
        if is_early or self._passes % _CHECK_PERIOD == 0:
            self._check(weight, mask, f"{type(module).__name__}.{key}")
        if is_given:
            return None
        mask = mask.to(gradient.device)
        return gradient * mask if gradient.is_sparse else gradient.where(mask, 0)

    def _check(self, weight: torch.Tensor, mask: torch.Tensor, name: str) -> None:
        """It waits for the GPU, but only if no optimizer has applied the mask since last time."""
        steps, self._steps = self._steps, _optimizers.steps_on(weight)
        unreadable = weight.shape != mask.shape or weight.is_meta
        if steps != self._steps or unreadable or _torch.is_capturing(weight.device):
            return
        if weight.detach().masked_fill(mask.to(weight.device), 0).any():
            raise Error(
                f"a {list(weight.shape)} {name} that ASP has pruned is dense again: something "
                "other than its gradient moves it, such as noise, or momentum or master weights "
                "from before the pruning; make that state after pruning, use a "
                "torch.optim.Optimizer, or multiply the weight by its mask after each update"
            )


def guard(module: nn.Module) -> None:
    """Has every update keep the module's own masks, if it has any."""
    buffers, weights = vars(module).get("_buffers"), vars(module).get("_parameters")
    if not buffers or not isinstance(weights, dict):
        return
    for key, weight in weights.items():
        if _layers.mask_key(key) in buffers:
            _layers.enrol(module)
            _optimizers.watch_all_optimizers()
            if isinstance(weight, nn.Parameter) and not _shards.is_sharded(weight):
                _hook(weight, module, key)


def _hook(weight: nn.Parameter, module: nn.Module, key: str) -> None:
    if not weight.is_leaf or not weight.is_floating_point() or weight.is_inference():
        return
    hooks = (weight._backward_hooks or {}).values()
    if (present := next((each for each in hooks if isinstance(each, _Guard)), None)) is None:
        with _tensor_hooks.hookable(weight) as hooked:
            hooked.register_hook(_tensor_hooks.left_out_of_pickles(_Guard(module, key)))
        return
    _tensor_hooks.reconnect(weight)
    if present.place[0]() is None:
        present.place = weakref.ref(module), key


def _guard_after(name: str) -> None:
    method = getattr(nn.Module, name)

    @functools.wraps(method)
    def guarded(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            guard(self)
        return result

    setattr(nn.Module, name, guarded)


@functools.cache
def guard_all_modules() -> None:
    """Those that exist, and from now on each that is unpickled, copied or given other weights."""
    for name in ("__setstate__", "_apply", "register_parameter"):
        _guard_after(name)
    for each in gc.get_objects():
        if issubclass(type(each), nn.Module):
            guard(each)
