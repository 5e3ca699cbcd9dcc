"""One parameter's state: which tensors it has, and their form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gpumemd import _abi, _shards, _torch
from gpumemd.errors import InvalidArgumentError

State = dict[str, torch.Tensor]


class Keys(NamedTuple):
    """The names of the state that a parameter needs; None for what it does without."""

    first_moment: str | None = None
    second_moment: str | None = None
    grad_norm: str | None = None
    master: str | None = None  # "master" or "remainder".

    @property
    def master_kind(self) -> int:
        return _abi.MASTER_REMAINDER if self.master == "remainder" else _abi.MASTER_FOLLOWING


def mask_bytes(parameter: torch.Tensor) -> int:
    return (_shards.local(parameter).numel() + 7) // 8


def conform(parameter: torch.Tensor, state: State, keys: Keys) -> None:
    """Fills in what `state` lacks, and converts what the kernels cannot use as it is."""
    device = _shards.local(parameter).device
    _conform_master(parameter, state, keys.master)
    for key in (keys.first_moment, keys.second_moment):
        if key is None:
            continue
        if state.get(key) is not None:
            state[key] = _like(parameter, state[key], key)
        else:
            state[key] = torch.zeros_like(parameter, dtype=torch.float32)
            state.pop("step", None)  # A new moment has seen no step.
    state["step"] = torch.as_tensor(state.get("step", 0)).to(device, torch.int64)
    if keys.grad_norm is not None:
        norm = state.get(keys.grad_norm, 0)
        state[keys.grad_norm] = torch.as_tensor(norm).to(device, torch.float32)
    if "mask" in state:
        # torch.optim casts a loaded mask to the parameter's dtype, which holds its bytes exactly.
        state["mask"] = checked_mask(parameter, state["mask"].to(device, torch.uint8))


def _conform_master(parameter: torch.Tensor, state: State, key: str | None) -> None:
    """A remainder is the low half of a master, whose high half, rounded, is the weight.

    The two forms round ties differently, so a change of form may move a weight by one step.
    """
    weight = _shards.local(parameter).detach()
    if key == "remainder" and key not in state:
        state[key] = torch.zeros_like(parameter, dtype=torch.int16)
        if "master" in state:
            master = _shards.local(_like(parameter, state["master"], "master"))
            bits = master.where(master.to(weight.dtype) == weight, weight).view(torch.int32)
            _shards.local(state[key]).copy_(bits << 16 >> 16)
            weight.copy_((bits - _shards.local(state[key])).view(torch.float32))
    elif key == "master" and key not in state:
        state[key] = torch.empty_like(parameter, dtype=torch.float32).copy_(parameter.detach())
        if "remainder" in state:
            low = _shards.local(_like(parameter, state["remainder"], "remainder", torch.int16))
            master = _shards.local(state[key])
            master.view(torch.int32).add_(low.where((weight != 0) | (low > 0), 0))
            weight.copy_(master)
    for other in ("master", "remainder"):
        if other != key:
            state.pop(other, None)
    if key is not None:
        dtype = torch.int16 if key == "remainder" else torch.float32
        state[key] = _like(parameter, state[key], key, dtype)


def checked_mask(parameter: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Allows padding to a multiple of 4 bytes."""
    size = mask_bytes(parameter)
    if mask.dtype != torch.uint8 or mask.dim() != 1 or not size <= len(mask) < size + 4:
        raise InvalidArgumentError(
            f"a mask is {mask.dtype} {list(mask.shape)}; a {list(parameter.shape)} parameter "
            f"needs {size} bytes of uint8, one bit for each element"
        )
    return (mask if len(mask) == size else mask[:size]).contiguous()


def _like(
    parameter: torch.Tensor, value: Any, key: str, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """`value` in `dtype`, laid out as a dense copy of the parameter is."""
    if value.shape != parameter.shape:
        raise InvalidArgumentError(
            f"{key} has shape {list(value.shape)} and its parameter {list(parameter.shape)}; the "
            "state belongs to another model"
        )
    if _shards.is_sharded(value) != _shards.is_sharded(parameter):
        raise InvalidArgumentError(
            f"only one of {key} and its parameter is a DTensor; load the state with "
            "torch.distributed.checkpoint.state_dict.set_optimizer_state_dict"
        )
    value = _shards.placed_like(value, parameter)
    own, shard = _shards.local(value), _shards.local(parameter)
    if (own.dtype, own.device) == (dtype, shard.device) and _torch.same_layout(
        own, _torch.dense_layout(shard)
    ):
        return value  # type: ignore[no-any-return]
    converted = torch.empty_like(parameter, dtype=dtype)
    _shards.local(converted).copy_(own)
    return converted


def to_saved(state: Mapping[str, Any]) -> dict[str, Any]:
    """With the count as torch.optim keeps it: a float on the CPU."""
    steps = int(state.get("step", 0))
    dtype = torch.float32 if steps <= 2**24 else torch.float64
    return {**state, "step": torch.tensor(steps, dtype=dtype, device="cpu")}


class Loaded:
    """Keeps state from Optimizer.load_state_dict, which would cast it to the parameter's dtype."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state

    def copy(self) -> State:
        return {
            key: value.detach().clone() if torch.is_tensor(value) else value
            for key, value in self._state.items()
            if value is not None
        }
