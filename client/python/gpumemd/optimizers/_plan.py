"""Ties an optimizer's tensors on one device to the native step."""

import ctypes
import functools
import math
import weakref
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gpumemd import _abi, _log, _native, _replicas, _shards, _torch, _torch_reader
from gpumemd._collectives.group import native_communicator
from gpumemd._native import Handle, library
from gpumemd.errors import InvalidArgumentError
from gpumemd.optimizers._compact import CODES, SCALES
from gpumemd.optimizers._overlap import separate_gradients
from gpumemd.optimizers._skipped import SkippedSteps
from gpumemd.optimizers._state import Keys, State


class Matrix(NamedTuple):
    """A MatrixLayout."""

    rows: int = 0
    columns: int = 0
    column_major: bool = False
    sharded: bool = False


class Ranks(NamedTuple):
    """The groups of MuonOptions."""

    shards: Any = None
    replicas: Any = None
    agree: bool = False


class Member(NamedTuple):
    """A parameter that has a gradient or state."""

    parameter: torch.Tensor
    group: int
    state: State
    keys: Keys
    gradient_dtype: torch.dtype
    matrix: Matrix
    number: int  # Its place among the optimizer's parameters, which keys its random rounding.

    def signature(self) -> tuple[Any, ...]:
        """All that a plan takes from it."""
        weight, state = _shards.local(self.parameter), self.state
        return (
            (id(self.parameter), self.group, self.keys, self.gradient_dtype, self.number),
            (weight.data_ptr(), weight.dtype, weight.shape, weight.stride()),
            [self.address(key) for key in (*self.keys.names, "mask") if key in state],
        )

    def address(self, key: str | None) -> int | None:
        return _shards.local(self.state[key]).data_ptr() if key in self.state else None

    def array(self, key: str | None) -> tuple[Any, ...]:
        """The gpumemd_state_array of a master or a moment."""
        if key is None:
            return ()
        scales = None
        if self.keys.compact and key != self.keys.master:
            key, scales = key + CODES, self.address(key + SCALES)
        return self.address(key), _native.dtype_code(self.state[key].dtype), scales


class Gradients(NamedTuple):
    addresses: "array[int]"  # 0 for a missing one.
    copies: list[torch.Tensor]  # Of those that were laid out otherwise than their parameters.
    originals: Sequence[torch.Tensor] = ()  # Those whose own memory the step does not read.


class Scalars(NamedTuple):
    """The step's optional values on the device, as in gpumemd_step_input."""

    loss_scale: torch.Tensor | None = None
    found_inf: torch.Tensor | None = None
    squared_norm: torch.Tensor | None = None
    report: torch.Tensor | None = None
    overflow: torch.Tensor | None = None


class Plan:
    """The native optimizer over `members`.

    It holds their addresses and no alias of their memory, so use it only while it `matches`.
    """

    def __init__(self, members: list[Member], rule: int, ranks: Ranks | None = None) -> None:
        self.parameters = [member.parameter for member in members]
        self.index_of = {id(parameter): i for i, parameter in enumerate(self.parameters)}
        self.signatures = [member.signature() for member in members]
        # Weak, so that state which is offloaded or replaced frees its memory.
        self.lost: list[object] = []
        self._watches = [
            weakref.ref(value, self.lost.append)
            for member in members
            for key, value in member.state.items()
            if key in member.keys.names
        ]
        shards = [_shards.local(parameter).detach() for parameter in self.parameters]
        self.device = shards[0].device
        # A parameter with gaps is stepped through a dense stand-in.
        weights = [s if _torch.is_dense(s) else torch.empty_like(s) for s in shards]
        self._gapped = [
            (p, w) for p, s, w in zip(self.parameters, shards, weights, strict=True) if s is not w
        ]
        self._layouts = [torch.empty_strided(w.shape, w.stride(), device="meta") for w in weights]
        self._gradient_dtypes = [member.gradient_dtype for member in members]
        self.mesh = _shards.widest_mesh(self.parameters)
        beside = () if self.mesh is None else self.parameters
        self._plain = [p for p in beside if not _shards.is_sharded(p)]
        self._has_norms = rule in (_abi.RULE_LAMB, _abi.RULE_NOVOGRAD)
        self.handle = self._create(members, weights, rule, ranks or Ranks())
        scratch, products = ctypes.c_uint64(), ctypes.c_char_p()
        library.gpumemd_optimizer_describe(self.handle, *map(ctypes.byref, (scratch, products)))
        self._scratch_bytes = scratch.value
        if products.value and ranks is not None:
            count = math.prod(each.size for each in vars(self.handle)["ranks"] if each)
            sharing = f", and {count} ranks share the matrices" if count > 1 else ""
            _log.info(f"Muon on {self.device} multiplies with {products.value.decode()}{sharing}")

    def _create(
        self, members: list[Member], weights: list[torch.Tensor], rule: int, ranks: Ranks
    ) -> Handle:
        rows = [
            (
                _native.dtype_code(weight.dtype),
                _native.dtype_code(member.gradient_dtype),
                weight.numel(),
                weight.data_ptr(),
                None,
                *map(member.array, (member.keys.master, *member.keys.moments[:2])),
                *map(member.address, (member.keys.grad_norm, "step", "mask")),
                "mask" in member.state,
                member.keys.master_kind,
                member.group,
                _shards.replicas(member.parameter, self.mesh),
            )
            for member, weight in zip(members, weights, strict=True)
        ]
        details = [(m.array(m.keys.largest_moment), *m.matrix, m.number) for m in members]
        native = [
            None if group is None else native_communicator(group, self.device)
            for group in ranks[:2]
        ]
        handle = Handle(
            "optimizer",
            library.gpumemd_optimizer_create_with,
            _native.device_name(self.device),
            rule,
            _native.struct_array(_abi.Parameter, rows),
            _native.struct_array(_abi.ParameterDetails, details),
            len(rows),
            ctypes.byref(
                _abi.MuonOptions(*[each and each._as_parameter_ for each in native], 0, ranks.agree)
            ),
            _torch.current_stream(self.device),
        )
        vars(handle)["ranks"] = native
        return handle

    @functools.cached_property
    def skipped_steps(self) -> SkippedSteps:
        return SkippedSteps(self.device, (w.numel() for w in self._layouts), self._gradient_dtypes)

    def matches(self, members: Sequence[Member]) -> bool:
        return not self.lost and self.signatures == [member.signature() for member in members]

    def gradients(self) -> Gradients:
        """Checks each gradient, and lays it out as its parameter is."""
        originals: list[torch.Tensor] = []
        found = Gradients(array("Q"), [], originals)
        for parameter, weight in zip(self.parameters, self._layouts, strict=True):
            if (gradient := parameter.grad) is None:
                found.addresses.append(0)
                continue
            gradient = _shards.local(_shards.placed_like(gradient, parameter))
            if type(gradient) is not torch.Tensor or gradient.layout != torch.strided:
                _torch.require_plain(gradient, f"the gradient of {describe(parameter)}")
            if (gradient.shape, gradient.device) != (weight.shape, self.device):
                raise InvalidArgumentError(
                    f"{describe(parameter)} on {self.device} has a {list(gradient.shape)} "
                    f"gradient on {gradient.device}; call zero_grad() after you change a parameter"
                )
            implicit = gradient._is_zerotensor() or gradient.is_neg()
            if implicit or not _torch.same_layout(gradient, weight):
                gradient = torch.empty_like(weight, dtype=gradient.dtype, device=self.device).copy_(
                    gradient.detach()
                )
                found.copies.append(gradient)
            elif gradient is not parameter.grad:
                found.copies.append(gradient)
            if gradient is not (own := _shards.local(parameter.grad)) and not own._is_zerotensor():
                originals.append(own)
            found.addresses.append(gradient.data_ptr() or _torch_reader.EMPTY_ADDRESS)
        return found

    def _input(
        self, groups: Any, gradients: Gradients, max_grad_norm: float, scalars: Scalars
    ) -> Any:
        mesh = None
        if self.mesh is not None:
            ranks = [native_communicator(g, self.device) for g in _shards.groups_of(self.mesh)]
            mesh = (ctypes.c_void_p * len(ranks))(*[each._as_parameter_ for each in ranks])
        step_input = _abi.StepInput(
            *(groups, len(groups or ())),
            *(gradients.addresses.buffer_info()[0], 1.0, max_grad_norm),
            *(mesh, len(mesh or ())),
            *[None if scalar is None else scalar.data_ptr() for scalar in scalars],
        )
        return ctypes.byref(step_input)

    def squared_norm(self, gradients: Gradients, scalars: Scalars) -> torch.Tensor:
        result = torch.empty((), dtype=torch.float64, device=self.device)
        library.gpumemd_optimizer_squared_norm(
            self.handle,
            self._input(None, gradients, 0, scalars),
            result.data_ptr(),
            _torch.current_stream(self.device),
        )
        return result

    def step(
        self,
        options: Sequence[tuple[Any, ...]],
        named: Sequence[tuple[int, bytes, float]],
        gradients: Gradients,
        max_grad_norm: float,
        scalars: Scalars,
    ) -> None:
        if self._has_norms or 0 < max_grad_norm < math.inf:
            _replicas.require_alike(self._plain, self.mesh, gradients=True)
        groups = _native.struct_array(_abi.GroupOptions, options)
        # From PyTorch's cache, where it can reuse the room of the activations.
        lends = self._scratch_bytes and self.device.type == "cuda"
        scratch = (
            torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self.device)
            if lends
            else None
        )
        launch = functools.partial(
            self._call,
            library.gpumemd_optimizer_step_with,
            self._input(groups, gradients, max_grad_norm, scalars),
            _native.struct_array(_abi.NamedOption, named) if named else None,
            len(named),
            None if scratch is None else scratch.data_ptr(),
        )
        try:
            launch()
        except InvalidArgumentError:
            # A refused step has changed nothing.
            if scalars.loss_scale is None or not self._separate(gradients):
                raise
            launch()
        if scalars.loss_scale is not None:
            for gradient in gradients.originals:
                gradient.detach().div_(scalars.loss_scale)

    def _separate(self, gradients: Gradients) -> bool:
        """Whether gradients that the step reads where they lie have had to be copied."""
        own = (
            p
            for p, address in zip(self.parameters, gradients.addresses, strict=False)
            if p.grad is not None and _shards.local(p.grad).data_ptr() == address
        )
        copied = separate_gradients(own)
        for parameter in copied:
            address = _shards.local(parameter.grad).data_ptr()
            gradients.addresses[self.index_of[id(parameter)]] = address
        return bool(copied)

    def set_mask(self, parameter: torch.Tensor, mask: torch.Tensor | None) -> None:
        address = None if mask is None else mask.data_ptr()
        self._call(library.gpumemd_optimizer_set_mask, self.index_of[id(parameter)], address)

    def _call(self, function: Any, *arguments: Any) -> None:
        gapped = [(_shards.local(p).detach(), stand_in) for p, stand_in in self._gapped]
        for shard, stand_in in gapped:
            stand_in.copy_(shard)
        function(self.handle, *arguments, _torch.current_stream(self.device))
        for shard, stand_in in gapped:
            shard.copy_(stand_in)


def describe(parameter: torch.Tensor) -> str:
    return f"a {list(parameter.shape)} parameter"


def check_parameter(parameter: torch.Tensor, what: str) -> None:
    shard = _shards.local(parameter)
    _torch.require_float(shard, what)
    if any(
        size > 1 and stride == 0 for size, stride in zip(shard.shape, shard.stride(), strict=True)
    ):
        raise InvalidArgumentError(f"{what} overlaps itself in memory; clone it")
