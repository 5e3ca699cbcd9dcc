"""What resume needs to know of any optimizer: where its state is, and how it was built."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from gpumemd import _torch
from gpumemd._resume import abi, generators, trees
from gpumemd._resume.table import Entry, Slice, row_major
from gpumemd._slices import StateSlice
from gpumemd.errors import InvalidArgumentError

# The folders of our own optimizers' state, where they differ from its keys.
_OWN_FOLDERS = {
    "momentum_buffer": "exp_avg",
    "sum": "exp_avg_sq",
    "master": "masters",
    "remainder": "masters",
    "mask": "masks",
    "grad_norm": "gradient_norms",
}
_RESERVED_FOLDERS = ("weights", "buffers", "ranks", "run", "scales", "gpumemd")
# A loss scaler sets these attributes for the length of a step.
SCALER_ATTRIBUTES = ("grad_scale", "found_inf", "overflow_flag")
_NOT_STATE = ("defaults", "state", "param_groups", *SCALER_ATTRIBUTES)
_PYTORCHS_PREFIXES = ("_optimizer_", "_opt_called", "_warned_", "_zero_grad_")


def unwrapped(optimizer: Any) -> Any:
    accelerate = sys.modules.get("accelerate.optimizer")
    wrapped = accelerate is not None and isinstance(optimizer, accelerate.AcceleratedOptimizer)
    return unwrapped(optimizer.optimizer) if wrapped else optimizer


def is_own(optimizer: Optimizer) -> bool:
    """Whether it is one of gpumemd.optimizers."""
    return "_first_options" in vars(optimizer)


def kind_of(optimizer: Optimizer) -> str:
    """In words that a successor's optimizer must share."""
    name = type(optimizer).__name__
    if not is_own(optimizer):
        return f"a {name}"
    if is_sharded(optimizer) and getattr(optimizer, "compact", False):
        return f"a compact {name}"
    # These two have the names of PyTorch's, but other state.
    return {"AdamW": "a FusedAdam", "Muon": "a fused Muon"}.get(name, f"a {name}")


def is_sharded(optimizer: object) -> bool:
    """Whether it shows its state as StateSlices."""
    return hasattr(type(optimizer), "_list_slices")


def with_inner_ones(given: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns each optimizer once, by a label, and after it those that it wraps."""
    found: dict[str, Any] = {}
    for label, optimizer in given:
        if not isinstance(optimizer, Optimizer):
            raise InvalidArgumentError(
                f"optimizer {label} is a {type(optimizer).__name__}; give a torch.optim.Optimizer, "
                "or put an object with state_dict and load_state_dict in `extra`"
            )
        _collect(label, optimizer, found)
    return found


def _collect(label: str, given: Optimizer, found: dict[str, Any]) -> None:
    optimizer = unwrapped(given)
    if any(optimizer is each for each in found.values()):
        return
    found[label] = optimizer
    for name, value in vars(optimizer).items():
        members = list(value.values()) if isinstance(value, dict) else value
        if isinstance(value, Optimizer):
            _collect(f"{label}.{name}", value, found)
        elif isinstance(members, list | tuple):
            for index, member in enumerate(members):
                if isinstance(member, Optimizer):
                    _collect(f"{label}.{name}.{index}", member, found)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_attributes(optimizer: Any) -> list[str]:
    """The attributes that a commit keeps besides `state` and `param_groups`, such as counters."""
    if is_own(optimizer):
        return list(optimizer._settings)
    return [
        name
        for name, value in vars(optimizer).items()
        if name not in _NOT_STATE and not name.startswith(_PYTORCHS_PREFIXES) and is_data(value)
    ]


def tells_place(attribute: str) -> bool:
    """Whether it is an optimizer's note of its place among the ranks."""
    return "rank" in attribute or "world" in attribute


def is_data(value: object) -> bool:
    if type(value) in (list, tuple, deque, set, frozenset):
        return all(map(is_data, value))  # type: ignore[call-overload]
    if isinstance(value, dict):
        return all(map(is_data, value.items()))
    if type(value) in (type(None), bool, int, float, complex, str, bytes):
        return True
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.generic | numpy.ndarray):
        return not value.dtype.hasobject
    return trees.fits_table(value) or generators.is_generator(value)


def folder_of(optimizer: Optimizer, key: object) -> str:
    """The first part of the table's name for that key of a parameter's state."""
    if key == "step":
        return "step_counts"
    name = str(key)
    if name in _RESERVED_FOLDERS:
        return f"state.{name}"
    return _OWN_FOLDERS.get(name, name) if is_own(optimizer) else name


def keeps_count_on_host(optimizer: Optimizer) -> bool:
    """Whether its "step" tensors stay on the CPU when its parameters are on a GPU."""
    groups = optimizer.param_groups
    return not is_own(optimizer) and not any(g.get("fused") or g.get("capturable") for g in groups)


def range_of(tensor: torch.Tensor, start: int, size: int) -> Slice:
    """A range of a tensor in its memory order."""
    strides = () if tensor.is_contiguous() else _torch.dense_layout(tensor).stride()
    shape = tuple(tensor.shape)
    return Slice(shape, () if strides == row_major(shape) else strides, start, size)


def slice_entries(
    optimizer: Optimizer, each: StateSlice, parameter_name: str
) -> Iterator[tuple[Entry, torch.Tensor]]:
    """Yields the entry of a sharded optimizer's slice, and then that of its scales."""
    whole = f"{folder_of(optimizer, each.key)}/{parameter_name}"
    name = f"{whole}@{each.start}"

    def entry(name: str, tensor: torch.Tensor) -> Entry:
        return Entry(name, tensor.dtype, tuple(tensor.shape), tensor.stride(), abi.STATE_OPTIMIZER)

    yield (
        entry(name, each.tensor)._replace(
            flags=abi.STATE_BITS * (each.key == "mask"),
            whole=whole,
            slice=None if each.key == "step" else range_of(each.parameter, each.start, each.count),
            scales="" if each.scales is None else f"scales/{name}",
        ),
        each.tensor,
    )
    if each.scales is not None:
        yield entry(f"scales/{name}", each.scales), each.scales


def parked_parameters(optimizer: Optimizer, layout: Mapping[str, Any]) -> set[int]:
    """The ids of a sharded optimizer's parameters whose state that layout keeps on the CPU."""
    sharded = {row[0] for row in layout["members"] or ()}
    return {id(p) for number, p in enumerate(parameters_of(optimizer)) if number not in sharded}


def paired(slices: Sequence[StateSlice], tensors: Iterable[torch.Tensor]) -> list[Any]:
    """Groups tensors that are in the order of `slice_entries` as the optimizer takes them."""
    rest = iter(tensors)
    return [(next(rest), None if each.scales is None else next(rest)) for each in slices]


def has_been_used(optimizer: Optimizer) -> bool:
    """Whether it has stepped or been loaded, so that its groups may not be as they were built."""
    attributes = vars(optimizer)
    has_state = any(
        bool(state) and not (isinstance(optimizer, torch.optim.Adagrad) and not state["step"])
        for state in attributes.get("state", {}).values()
        if isinstance(state, dict)
    )
    defaults, groups = attributes.get("defaults") or {}, optimizer.param_groups
    if has_state or attributes.get("_opt_called") or len(defaults) < 2 or not groups:
        return has_state or bool(attributes.get("_opt_called"))
    # Plain SGD has no state, but a state dict leaves its mark: it lists a group's parameters after
    # its options. Accelerate loads each new optimizer's own, which keeps the very same numbers.
    keys = list(groups[0])
    was_loaded = defaults.keys().isdisjoint(keys[keys.index("params") :])
    return was_loaded and not any(
        isinstance(value, float) and any(value is default for default in defaults.values())
        for group in groups
        for key, value in group.items()
        if key != "initial_lr"
    )
