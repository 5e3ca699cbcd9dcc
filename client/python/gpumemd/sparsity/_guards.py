"""Keeps pruned weights zero where no optimizer that ASP can hook is there to do so.

Backward gives a pruned weight a zero gradient, so any rule that starts from zero state leaves it
zero: an update by hand, or one through copies of the weights, as DeepSpeed's. After any other rule,
the module's hooks zero it again. Compiled code that trains does not run those, so backward also
checks the weight. The gradient's hook is on the weight, so copies and pickles of a model have none,
and a module is guarded again whenever it gets other weights.
"""

import contextlib
import functools
import gc
import importlib
import weakref
from typing import Any

import torch
from torch import nn

from gpumemd import _shards, _tensor_hooks, _torch
from gpumemd.errors import Error
from gpumemd.sparsity import _hooks, _layers, _optimizers

_CHECK_PERIOD = 64  # Backward passes. The powers of two below it are checked too.


class _Guard:
    """The hook on one weight's gradient."""

    def __init__(self, module: nn.Module, key: str) -> None:
        self.place = weakref.ref(module), key
        # For a weight that FSDP2 has gathered, the shard that an optimizer would train.
        self.shard: weakref.ref[torch.Tensor] | None = None
        self._passes = self._steps = 0

    @_torch.not_compiled
    def __call__(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        module, key = self.place[0](), self.place[1]
        if module is None or gradient is None:
            return None
        weight, mask = module._parameters.get(key), module._buffers.get(_layers.mask_key(key))
        if weight is None or mask is None or mask.shape != gradient.shape:
            return None
        trained = None if self.shard is None else self.shard()
        trained = weight if trained is None else trained
        is_given = id(trained) in _optimizers.given_weights()
        self._passes += 1
        is_early = not is_given and self._passes > 1 and _CHECK_PERIOD % self._passes == 0
        if is_early or self._passes % _CHECK_PERIOD == 0:
            steps, self._steps = self._steps, _optimizers.steps_on(trained)
            if steps == self._steps:  # No optimizer has applied the mask since the last check.
                _require_pruned(weight, mask, f"{type(module).__name__}.{key}")
        if is_given:
            return None
        mask = _shards.local(mask).to(gradient.device)
        if _shards.is_sharded(gradient):
            mask = _shards.split_like(mask, weight)
        return gradient * mask if gradient.is_sparse else gradient.where(mask, 0)


def _require_pruned(weight: torch.Tensor, mask: torch.Tensor, name: str) -> None:
    """It waits for the GPU."""
    if weight.shape != mask.shape or weight.is_meta or _torch.is_capturing(weight.device):
        return
    values = _shards.local(weight).detach()
    if values.masked_fill(_layers.own_part(mask, weight).to(values.device), 0).any():
        raise Error(
            f"a {list(weight.shape)} {name} that ASP has pruned is dense again: something other "
            "than its gradient moves it, such as noise, or momentum or master weights from before "
            "the pruning, and compiled code does not zero it; make that state after pruning, use "
            "a torch.optim.Optimizer, or multiply the weight by its mask after each update"
        )


def guard(module: nn.Module) -> None:
    """Has every update keep the module's own masks, if it has any."""
    buffers, weights = vars(module).get("_buffers"), vars(module).get("_parameters")
    if not buffers or not isinstance(weights, dict):
        return
    if _layers.ENROLMENT not in vars(module) and not any(map(_layers.is_mask, buffers)):
        return
    _layers.enrol(module)
    _hooks.add_to_layer(module)
    _optimizers.watch_all_optimizers()
    _guard_fsdp2()
    _hide_hooks_from_exporters()
    for key, weight in weights.items():
        if _layers.mask_key(key) in buffers and isinstance(weight, nn.Parameter):
            _hook(weight, module, key)


def guard_parents(model: nn.Module) -> None:
    """Hooks each module that could read a child's masked weight without calling that child."""
    for module in model.modules():
        is_container = type(module) in (nn.Sequential, nn.ModuleList, nn.ModuleDict)
        if not is_container and any(_layers.ENROLMENT in vars(c) for c in module.children()):
            _hooks.add_to_reader(module)


@functools.cache
def _guard_fsdp2() -> None:
    """FSDP2 swaps a module's shards and gathered weights with no call that a module can hook.

    It gathers them again for backward, and computes the gradients of the gathered ones.
    """
    try:
        fsdp: Any = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param")
    except ImportError:  # This PyTorch has no FSDP2.
        return
    swap = fsdp.unsafe_setattr_param

    @functools.wraps(swap)
    def guarded(module: nn.Module, key: str, weight: nn.Parameter) -> None:
        before = module._parameters.get(key)
        swap(module, key, weight)
        if torch.compiler.is_compiling() or _layers.mask_key(key) not in module._buffers:
            return
        if not _shards.is_sharded(weight):
            present = _hook(weight, module, key)
            if present is not None and present.shard is None and before is not None:
                present.shard = weakref.ref(before)
        if (enrolment := vars(module).get(_layers.ENROLMENT)) is not None:
            enrolment.weight_ids.add(id(weight))
        _hooks.zero_unless_stepped(module, module.training)

    fsdp.unsafe_setattr_param = guarded


@functools.cache
def _hide_hooks_from_exporters() -> None:
    """TorchScript cannot compile them, and an exported graph should hold the pruned weights."""
    _run_without_hooks(torch.export, "export")
    if hasattr(torch.jit, "_recursive"):
        _run_without_hooks(torch.jit._recursive, "create_script_module")


def _run_without_hooks(owner: object, name: str) -> None:
    """Wraps a function that takes a model."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def without_hooks(*args: Any, **kwargs: Any) -> Any:
        model = next((x for x in (*args, *kwargs.values()) if isinstance(x, nn.Module)), None)
        with contextlib.nullcontext() if model is None else _hooks.removed_from(model):
            return function(*args, **kwargs)

    setattr(owner, name, without_hooks)


def _hook(weight: nn.Parameter, module: nn.Module, key: str) -> _Guard | None:
    """Returns the hook, or None for a weight that can have no gradient."""
    if not weight.is_leaf or not weight.is_floating_point() or weight.is_inference():
        return None
    hooks = (weight._backward_hooks or {}).values()
    if (present := next((each for each in hooks if isinstance(each, _Guard)), None)) is None:
        present = _Guard(module, key)
        with _tensor_hooks.hookable(weight) as hooked:
            hooked.register_hook(_tensor_hooks.left_out_of_pickles(present))
        return present
    _tensor_hooks.reconnect(weight)
    if present.place[0]() is None:
        present.place = weakref.ref(module), key
    return present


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
    torch.serialization.add_safe_globals(list(_hooks.PICKLED))
    for name in ("__setstate__", "_apply", "register_parameter"):
        _guard_after(name)
    for each in gc.get_objects():
        if issubclass(type(each), nn.Module):
            guard(each)
