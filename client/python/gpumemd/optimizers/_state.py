"""One parameter's state: which tensors it has, and their form."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gpumemd import _abi, _shards, _shared, _torch
from gpumemd.errors import InvalidArgumentError
from gpumemd.optimizers import _compact
from gpumemd.optimizers._compact import CODES, SCALES

State = dict[str, torch.Tensor]


MASTERS = {"master": torch.float32, "remainder": torch.int16, "short_remainder": torch.int8}
_CODE_DTYPES = torch.int8, torch.uint8, torch.uint8  # By Keys.moments.
_MOMENTUM = "momentum_buffer"


class Keys(NamedTuple):
    """The names of the state that a parameter needs; None for what it does without."""

    first_moment: str | None = None
    second_moment: str | None = None
    grad_norm: str | None = None
    master: str | None = None  # One of MASTERS.
    largest_moment: str | None = None
    compact: bool = False  # Each moment is two tensors, whose keys begin with its own.
    initial_second_moment: float = 0

    @property
    def master_kind(self) -> int:
        return _abi.MASTER_FOLLOWING if self.master in (None, "master") else _abi.MASTER_REMAINDER

    @property
    def moments(self) -> tuple[str | None, ...]:
        return self.first_moment, self.second_moment, self.largest_moment

    @property
    def names(self) -> list[str]:
        """Those of all its tensors."""
        endings = (CODES, SCALES) if self.compact else ("",)
        moments = [key + ending for key in self.moments if key for ending in endings]
        return [*moments, *filter(None, (self.grad_norm, self.master)), "step"]


def mask_bytes(parameter: torch.Tensor) -> int:
    return (_shards.local(parameter).numel() + 7) // 8


def conform(parameter: torch.Tensor, state: State, keys: Keys) -> None:
    """Fills in what `state` lacks, and converts what the kernels cannot use as it is."""
    device = _shards.local(parameter).device
    _conform_master(parameter, state, keys.master)
    for key, dtype in zip(keys.moments, _CODE_DTYPES, strict=True):
        if key is None:
            continue
        is_new = state.get(key) is None and key + CODES not in state
        if is_new and key != keys.largest_moment:
            state.pop("step", None)  # A new moment has seen no step.
        if keys.compact:
            _conform_compact(parameter, state, key, dtype)
        elif is_new:
            initial = keys.initial_second_moment if key == keys.second_moment else 0
            state[key] = torch.full_like(parameter, initial, dtype=torch.float32)
        else:
            _expand(state, key)
            state[key] = _like(parameter, state[key], key)
    state["step"] = torch.as_tensor(state.get("step", 0)).to(device, torch.int64)
    if keys.grad_norm is not None:
        norm = state.get(keys.grad_norm, 0)
        state[keys.grad_norm] = torch.as_tensor(norm).to(device, torch.float32)
    if "mask" in state:
        # torch.optim casts a loaded mask to the parameter's dtype, which holds its bytes exactly.
        state["mask"] = checked_mask(parameter, state["mask"].to(device, torch.uint8))


def _conform_compact(parameter: torch.Tensor, state: State, key: str, dtype: torch.dtype) -> None:
    # A moment that the script has set takes the place of the codes.
    if state.get(key) is None and (codes := state.get(key + CODES)) is not None:
        _compact.check(codes, state.get(key + SCALES), key)
        placed = _like(parameter, codes, key + CODES, dtype)
        alike = _shards.is_sharded(state[key + SCALES]) == _shards.is_sharded(placed)
        if alike and codes.dtype == dtype and _torch.same_layout(placed, codes):
            scales = _shards.placed_like(state[key + SCALES], placed)
            if (own := _shards.local(scales)).device != placed.device or not own.is_contiguous():
                scales = scales.to(placed.device).contiguous()
            state[key + CODES], state[key + SCALES] = placed, scales
            return
        _expand(state, key)
    codes, scales = _compact.zeros(parameter, dtype)
    if (values := state.get(key)) is not None:
        _compact.encode(_like(parameter, values, key), codes, scales)
    state.pop(key, None)
    state[key + CODES], state[key + SCALES] = codes, scales


def _expand(state: State, key: str) -> None:
    """Replaces a compact moment with its values."""
    if (codes := state.get(key + CODES)) is not None:
        if state.get(key) is None:
            _compact.check(codes, state.get(key + SCALES), key)
            state[key] = _compact.decoded(codes, state[key + SCALES])
        del state[key + CODES], state[key + SCALES]


def _widen_remainder(state: State) -> None:
    if "short_remainder" in state:
        state["remainder"] = state.pop("short_remainder").to(torch.int16) * 256


def expanded(state: Mapping[str, Any]) -> dict[str, Any]:
    """With the same values, as an optimizer that is not compact keeps them."""
    result = dict(state)
    for key in [key for key in state if isinstance(key, str) and key.endswith(CODES)]:
        _expand(result, key.removesuffix(CODES))
    _widen_remainder(result)
    return result


def _conform_master(parameter: torch.Tensor, state: State, key: str | None) -> None:
    """A remainder is the low half of a master, whose high half, rounded, is the weight.

    The two forms round ties differently, so a change of form may move a weight by one step.
    """
    if key != "short_remainder":
        _widen_remainder(state)
    elif key not in state and not state.keys() & MASTERS:
        state[key] = torch.zeros_like(parameter, dtype=torch.int8)
    elif key not in state:
        _conform_master(parameter, state, "remainder")
        state[key] = torch.empty_like(parameter, dtype=torch.int8)
        low = _shards.local(state["remainder"]).clamp(max=127 * 256)
        _shards.local(state[key]).copy_((low + 128) >> 8)
    weight = _shards.local(parameter).detach()
    if key == "remainder" and key not in state:
        state[key] = torch.zeros_like(parameter, dtype=torch.int16)
        if "master" in state:
            master = _shards.local(_like(parameter, state["master"], "master"))
            # A tie may have been rounded either way.
            away = (master.view(torch.int32) + 0x8000 >> 16 << 16).view(torch.float32)
            follows = (master.to(weight.dtype) == weight) | (away == weight)
            bits = master.where(follows, weight).view(torch.int32)
            _shards.local(state[key]).copy_(bits << 16 >> 16)
            weight.copy_((bits - _shards.local(state[key])).view(torch.float32))
    elif key == "master" and key not in state:
        state[key] = _joined(parameter, state.get("remainder"))
        if "remainder" in state:
            weight.copy_(_shards.local(state[key]))
    for other in MASTERS:
        if other != key:
            state.pop(other, None)
    if key is not None:
        state[key] = _like(parameter, state[key], key, MASTERS[key])


def _joined(parameter: torch.Tensor, remainder: torch.Tensor | None) -> torch.Tensor:
    """The parameter's master in float32."""
    master = torch.empty_like(parameter, dtype=torch.float32).copy_(parameter.detach())
    if remainder is not None:
        low = _shards.local(_like(parameter, remainder, "remainder", torch.int16))
        own = _shards.local(master)
        own.view(torch.int32).add_(low.where((own != 0) | (low > 0), 0))
    return master


def in_float32(parameter: torch.Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
    """With the same values, as float32 moments and a float32 master."""
    result = expanded(state)
    if "remainder" in result:
        result["master"] = _joined(parameter, result.pop("remainder"))
    return result


def checked_mask(parameter: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Allows padding to a multiple of 4 bytes."""
    _shared.refuse_write(parameter, "pruning")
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
    saved = {**state, "step": torch.tensor(steps, dtype=dtype, device="cpu")}
    # PyTorch's SGD and Muon would take a missing momentum for a new one. This makes them fail.
    if _MOMENTUM + CODES in state and state.get(_MOMENTUM) is None:
        saved[_MOMENTUM] = torch.tensor(math.nan, device="cpu")
    return saved


class Loaded:
    """Keeps state from Optimizer.load_state_dict, which would cast it to the parameter's dtype."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = dict(state)
        mark = state.get(_MOMENTUM) if _MOMENTUM + CODES in state else None
        if mark is not None and mark.dim() == 0 and mark.isnan():
            del self._state[_MOMENTUM]

    def copy(self) -> State:
        return {
            key: value.detach().clone() if torch.is_tensor(value) else value
            for key, value in self._state.items()
            if value is not None
        }
