"""PyTorch's functions that work through `grad`, for gradients that a sharded optimizer holds.

Left alone, its clipping would clip nothing, Module.zero_grad would discard nothing, and
DistributedDataParallel would add its own mean to the gradients. They have no hooks, so they are
wrapped from the time that a process makes its first sharded optimizer.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gpumemd import _module_zeroing, _torch
from gpumemd.errors import Error

# For each parameter, a weak reference to the last sharded optimizer that was given it.
_owners: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]


def claim(parameters: list[torch.Tensor], optimizer: Any) -> None:
    _wrap_pytorch()
    for earlier in _owners_of(parameters):
        earlier._stand_ins.withdraw()
    _owners.update(dict.fromkeys(parameters, weakref.ref(optimizer)))


def _owners_of(parameters: Iterable[torch.Tensor]) -> dict[Any, list[torch.Tensor]]:
    """Returns the sharded optimizers that have some of these parameters, and which."""
    found: dict[Any, list[torch.Tensor]] = {}
    for parameter in parameters if _owners else ():
        reference = _owners.get(parameter)
        if reference is not None and (owner := reference()) is not None:
            found.setdefault(owner, []).append(parameter)
    return found


def require_true_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """Refuses parameters whose `grad` is not what their optimizer will step on."""
    for owner, owned in _owners_of(parameters).items():
        if owner._hides_gradients() and any(p.requires_grad for p in owned):
            raise Error(
                "a DistributedFusedAdam holds these gradients; use its clip_grad_norm or "
                "max_grad_norm"
            )


def _before_module_zeroes(module: torch.nn.Module, _set_to_none: bool) -> None:
    for owner, owned in _owners_of(module.parameters()).items():
        with owner._stand_ins.withdrawn():
            owner._discard_gradients(owned)


@functools.cache
def _wrap_pytorch() -> None:
    _module_zeroing.add(_before_module_zeroes)
    # From PyTorch 2.6, clip_grad_norm_ looks up the first at each call, however it was imported.
    module = torch.nn.utils.clip_grad
    _guard(next(n for n in ("_clip_grads_with_norm_", "clip_grad_norm_") if hasattr(module, n)))
    _guard("clip_grad_value_")
    _guard_ddp()


def _guard_ddp() -> None:
    kind: Any = torch.nn.parallel.DistributedDataParallel
    pre_forward = kind._pre_forward

    @_torch.not_compiled
    @functools.wraps(pre_forward)
    def checked(ddp: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
            trained = (p for p in ddp._module_parameters if p.requires_grad)
            if any(owner._takes_gradients_in_backward() for owner in _owners_of(trained)):
                raise Error(
                    "a DistributedFusedAdam averages this model's gradients itself, and "
                    "DistributedDataParallel would count them again; call the model without it"
                )
        return pre_forward(ddp, *args, **kwargs)

    kind._pre_forward = checked


def _guard(name: str) -> None:
    module = torch.nn.utils.clip_grad
    clip = getattr(module, name)

    @functools.wraps(clip)
    def checked(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not torch.compiler.is_compiling():
            require_true_gradients(listed)
        return clip(listed, *args, **kwargs)

    setattr(module, name, checked)
    setattr(torch.nn.utils, name.removeprefix("_"), checked)
