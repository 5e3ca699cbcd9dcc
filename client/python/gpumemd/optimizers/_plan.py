"""Ties an optimizer's tensors to the native step."""

import bisect
import ctypes
import itertools
import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from gpumemd import _abi, _native, _torch
from gpumemd._native import Handle, library
from gpumemd.errors import InvalidArgumentError

State = dict[str, torch.Tensor]

STATE_KEYS = ("exp_avg", "exp_avg_sq", "step")
_TRAINABLE = (torch.float32, torch.float16, torch.bfloat16)
# What an H100 updates in the 2 microseconds that the host takes to check one parameter.
_ELEMENTS_PER_CHECK = 1 << 18

# Mapped over lists, these keep a step's checks out of the interpreter.
gradient_of = operator.attrgetter("grad")
_dtype_of = operator.attrgetter("dtype")
_address_of = torch.Tensor.data_ptr
_strides_of = torch.Tensor.stride


def mask_bytes(parameter: torch.Tensor) -> int:
    return (parameter.numel() + 7) // 8


def check_parameter(parameter: torch.Tensor, what: str) -> None:
    _torch.require_plain(parameter, what)
    if parameter.dtype not in _TRAINABLE:
        raise InvalidArgumentError(
            f"{what} is {parameter.dtype}; FusedAdam takes float32, float16 and bfloat16"
        )
    if not _torch.is_dense(parameter):
        raise InvalidArgumentError(f"{what} has gaps or overlaps in its memory; make it contiguous")


def conform_state(parameter: torch.Tensor, state: State) -> None:
    """Fills in what `state` lacks, and converts what the kernels cannot use as it is."""
    device = parameter.device
    for key in ("exp_avg", "exp_avg_sq"):
        moment = state.get(key)
        if moment is None:
            state[key] = torch.zeros_like(parameter, dtype=torch.float32)
        elif moment.shape != parameter.shape:
            raise InvalidArgumentError(
                f"{key} has shape {list(moment.shape)} and its parameter "
                f"{list(parameter.shape)}; the state belongs to another model"
            )
        elif (moment.dtype, moment.device) != (torch.float32, device) or not _torch.same_layout(
            moment, parameter
        ):
            state[key] = torch.empty_like(parameter, dtype=torch.float32).copy_(moment)
    state["step"] = torch.as_tensor(state.get("step", 0)).to(device, torch.int64)
    if "mask" in state:
        if (state["mask"].dtype, state["mask"].shape) != (torch.uint8, (mask_bytes(parameter),)):
            raise InvalidArgumentError("a mask does not fit its parameter; prune it again")
        state["mask"] = state["mask"].to(device).contiguous()


class Plan:
    """The native optimizer over `members`, and the checks that it still matches them."""

    def __init__(
        self,
        handle: Handle,
        device: torch.device,
        groups: Sequence[Mapping[str, Any]],
        members: list[torch.Tensor],
        states: Mapping[torch.Tensor, State],
    ) -> None:
        self._handle: Handle | None = handle
        self.device = device
        self.members = members
        self.index_of = {id(parameter): i for i, parameter in enumerate(members)}
        self.others = [p for g in groups for p in g["params"] if id(p) not in self.index_of]
        self._listed = [list(map(id, group["params"])) for group in groups]
        self._states = [states[parameter] for parameter in members]
        self._all_states = list(states.values())
        self._addresses = self._current_addresses()
        self._dtypes = list(map(_dtype_of, members))
        self._strides = list(map(_strides_of, members))
        # So that no native pointer dangles when a mask leaves the state.
        self.masks = {i: state["mask"] for i, state in enumerate(self._states) if "mask" in state}

    @classmethod
    def create(
        cls, groups: Sequence[Mapping[str, Any]], states: dict[torch.Tensor, State]
    ) -> "Plan | None":
        """Plans for the parameters that have a gradient or state; None if there are none."""
        members: list[torch.Tensor] = []
        rows = []
        for number, group in enumerate(groups):
            for parameter in group["params"]:
                if parameter.grad is None and not states.get(parameter):
                    continue
                what = f"a {list(parameter.shape)} parameter of group {number}"
                check_parameter(parameter, what)
                members.append(parameter)
                _check_device(parameter.device, members[0].device, what)
                state = states[parameter]
                conform_state(parameter, state)
                rows.append(_describe(parameter, number, state))
        if not members:
            return None
        if len(set(map(id, members))) != len(members):
            raise InvalidArgumentError("a parameter is listed twice; give each one once")
        device = members[0].device
        handle = Handle(
            "adam",
            library.gpumemd_adam_create,
            _native.device_name(device),
            _native.struct_array(_abi.Parameter, rows),
            len(rows),
            _torch.current_stream(device),
        )
        return cls(handle, device, groups, members, states)

    def _current_addresses(self) -> list[int]:
        addresses = list(map(_address_of, self.members))
        for key in STATE_KEYS:
            addresses += map(_address_of, map(operator.itemgetter(key), self._states))
        return addresses

    def matches(
        self, groups: Sequence[Mapping[str, Any]], states: Mapping[torch.Tensor, State]
    ) -> bool:
        """Whether the optimizer still has the tensors that were planned for, where they were."""
        try:
            return (
                self._listed == [list(map(id, group["params"])) for group in groups]
                and len(states) >= len(self._all_states)
                and all(map(operator.is_, self._all_states, states.values()))
                and self._addresses == self._current_addresses()
                and all(self._states[i]["mask"] is mask for i, mask in self.masks.items())
            )
        except (KeyError, TypeError):
            return False

    def gradients(self) -> list[torch.Tensor | None]:
        """The members' gradients, each laid out as its parameter is."""
        gradients = list(map(gradient_of, self.members))
        try:
            if (
                list(map(_strides_of, gradients)) == self._strides
                and list(map(_dtype_of, gradients)) == self._dtypes
            ):
                return gradients
        except (TypeError, RuntimeError):  # One is missing or sparse.
            pass
        return list(map(_conform_gradient, self.members, gradients))

    def step(
        self,
        options: Iterable[tuple[float, ...]],
        gradients: Sequence[torch.Tensor | None],
        max_grad_norm: float,
        scalars: Sequence[torch.Tensor | None],
    ) -> None:
        """`scalars` are the loss scale, the overflow flag and the report."""
        rows = list(options)
        groups = _native.struct_array(_abi.AdamOptions, rows)
        # An empty gradient has no address, yet counts as a step; nothing is read through it.
        addresses = array("Q", [0 if g is None else g.data_ptr() or 16 for g in gradients])
        step_input = _abi.StepInput(
            ctypes.addressof(groups),
            len(rows),
            addresses.buffer_info()[0],
            1.0,
            max_grad_norm,
            *[None if scalar is None else scalar.data_ptr() for scalar in scalars],
        )
        library.gpumemd_adam_step(
            self._handle, ctypes.byref(step_input), _torch.current_stream(self.device)
        )

    def drop_memory(self) -> None:
        """Lets go of what would keep a pool's lease."""
        self._handle = None
        self.masks = {}

    def prune(self, parameter: torch.Tensor, stride: int) -> None:
        library.gpumemd_adam_prune(
            self._handle, self.index_of[id(parameter)], stride, _torch.current_stream(self.device)
        )


def early_cuts(groups: Sequence[Mapping[str, Any]]) -> list[int]:
    """Where to cut the first group, so that its start keeps a GPU busy while the rest is checked.

    There are two cuts at most. The first, at half that work, starts the GPU sooner still.
    """
    leading = groups[0]["params"]
    count = sum(len(group["params"]) for group in groups)
    if not leading or not leading[0].is_cuda or len(set(map(id, leading))) != len(leading):
        return []
    totals = list(itertools.accumulate(parameter.numel() for parameter in leading[: count // 4]))
    enough = count * _ELEMENTS_PER_CHECK
    cuts = {bisect.bisect_left(totals, work) + 1 for work in (enough // 2, enough)}
    return sorted(cut for cut in cuts if cut <= len(totals))


def _check_device(device: torch.device, first: torch.device, what: str) -> None:
    if device.type not in ("cpu", "cuda"):
        raise InvalidArgumentError(f"{what} is on {device}; FusedAdam runs on cuda and cpu")
    if device != first:
        raise InvalidArgumentError(
            f"{what} is on {device} and another on {first}; use one optimizer per device"
        )


def _describe(parameter: torch.Tensor, group: int, state: State) -> tuple[int | None, ...]:
    """A gpumemd_parameter."""
    mask = state.get("mask")
    return (
        _native.dtype_code(parameter.dtype),
        group,
        parameter.numel(),
        parameter.data_ptr(),
        None,
        *[state[key].data_ptr() for key in STATE_KEYS],
        None if mask is None else mask.data_ptr(),
        mask is not None,
    )


def _conform_gradient(parameter: torch.Tensor, gradient: Any) -> torch.Tensor | None:
    if gradient is None:
        return None
    _torch.require_plain(gradient, f"the gradient of a {list(parameter.shape)} parameter")
    if gradient.dtype != parameter.dtype:
        raise InvalidArgumentError(
            f"a {parameter.dtype} parameter has a {gradient.dtype} gradient; use one dtype for both"
        )
    if _torch.same_layout(gradient, parameter):
        return gradient  # type: ignore[no-any-return]
    return torch.empty_like(parameter).copy_(gradient.detach())
