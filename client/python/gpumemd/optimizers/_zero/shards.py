"""The native sharded optimizer, in terms of torch tensors."""

import collections
import ctypes
import functools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gpumemd import _log, _native, _shared, _torch, _torch_reader
from gpumemd._collectives.native import NativeCommunicator
from gpumemd._native import library
from gpumemd._slices import StateSlice
from gpumemd.errors import Error
from gpumemd.optimizers._skipped import SkippedSteps
from gpumemd.optimizers._zero import abi, arriving, slices
from gpumemd.optimizers._zero.buffers import Buffers
from gpumemd.optimizers._zero.checkpoint import ARRAYS

_F32 = torch.float32
_MOVED = (
    "a parameter has moved or been given new data since it was sharded; move the model before "
    "making the optimizer, and change weights in place"
)


class Placement(NamedTuple):
    """What init_params chooses for one parameter."""

    dtype: torch.dtype
    grad_sync_dtype: torch.dtype
    param_sync_dtype: torch.dtype
    starts_bucket: bool = False


Members = Mapping[torch.Tensor, tuple[int, Placement]]


def _gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def _rows(members: Members) -> Any:
    rows = []
    for p, (group, placement) in members.items():
        codes = map(_native.dtype_code, (p.dtype, _gradient_dtype(p), *placement[:3]))
        rows.append((p.data_ptr(), p.numel(), group, *codes, placement.starts_bucket))
    return _native.struct_array(abi.Parameter, rows)


def plan_slices(
    members: Members, communicator: NativeCommunicator, options: abi.Options
) -> list[StateSlice]:
    """The slices that Shards would have, with meta tensors, and with a mask for every range."""
    given = communicator, _rows(members), len(members), ctypes.byref(options)
    return slices.from_rows(
        slices.native_rows(library.gpumemd_zero_plan_slices, *given),
        list(members),
        lambda _key, _address, size, dtype: torch.empty(size, dtype=dtype, device="meta"),
    )


def warn_of_separate_weights() -> None:
    _log.warning(
        "contiguous_param_buffer has no effect, since the weights have memory of their own; they "
        "are gathered through a copy, with the same results"
    )


class Shards:
    """`members` has each parameter's group and placement, in the order of the buckets.

    With `state` it uses those slices, and allocates none. It keeps the weights' addresses, and
    aliases of their memory only while a gather may be writing to it.
    """

    def __init__(
        self,
        members: Members,
        communicator: NativeCommunicator,
        options: abi.Options,
        buffers: Buffers,
        device: torch.device,
        state: list[StateSlice] | None = None,
    ) -> None:
        for p in members:
            _shared.refuse_write(p, "a sharded optimizer", "freeze it before you make that, or ")
        self.members = members
        self.parameters = list(members)
        self.index = {p: i for i, p in enumerate(members)}
        self.buffers = buffers
        self._device = device
        self._placements = [placement for _, placement in members.values()]
        self._gradient_dtypes = list(map(_gradient_dtype, members))
        rows = _rows(members)
        self._places = (abi.Place * len(rows))()
        options.allocate = abi.Allocate(buffers.allocate)
        create, given = library.gpumemd_zero_create, []
        if state is not None:
            create = library.gpumemd_zero_create_from_slices
            given = [slices.to_rows(state, self.index), len(state)]
        try:
            self._handle = _native.Handle(
                "zero",
                create,
                communicator,
                rows,
                len(rows),
                ctypes.byref(options),
                *given,
                self._places,
                self._stream(),
            )
        except Error as error:
            raise buffers.failure or error from None
        if options.contiguous_parameters:
            for p, place in zip(members, self._places, strict=True):
                p.data = buffers.view("weights", place.weight, p, p.dtype)
        self._addresses = _weight_addresses(self.parameters)
        self._dtypes = [p.dtype for p in members]
        self._sizes = [p.numel() for p in members]
        self._strides = [p.stride() for p in members]
        self._views = [place.gradient for place in self._places]
        # The handle's release waits for the side stream, so the memory must outlive it.
        self._being_gathered: list[torch.Tensor] = []
        self._moved_state = list(state or ())  # The slices that lie outside `buffers`.
        vars(self._handle)["memory"] = (buffers, self._being_gathered, communicator)

        # Of the last gradients that were all there, and needed no copy.
        self._usable_layouts, self._usable_items = _torch_reader.zeros(len(rows)), array("Q")
        # The versions of the weights whose masters the step cannot compare with them.
        self._versions = {
            p: p._version
            for p, (_, (dtype, _, sent, _)) in members.items()
            if self.has_master(p) and (dtype, sent) not in ((_F32, _F32), (_F32, p.dtype))
        }

        self._deferring = bool(options.overlap_parameter_sync) and communicator.size > 1
        self._deferred = False
        self._in_round: set[int] = set()
        self._lent = array("Q")  # The items that were lent last.
        self._copied: list[torch.Tensor] = []  # The parameters whose `grad` was lent as a copy.
        self._unread: dict[int, list[torch.Tensor]] = collections.defaultdict(list)  # By bucket.
        self._reduced = ctypes.c_uint32()

    def _stream(self) -> int | None:
        return _torch.current_stream(self._device)

    def placement(self, parameter: torch.Tensor) -> Placement:
        return self._placements[self.index[parameter]]

    def has_master(self, parameter: torch.Tensor) -> bool:
        return bool(self._places[self.index[parameter]].has_master)

    @functools.cached_property
    def state_keys(self) -> dict[torch.Tensor, dict[str, None]]:
        """Those of `read_state`, for each parameter."""
        return {p: dict.fromkeys(("step", *self._arrays(p))) for p in self.parameters}

    def _arrays(self, parameter: torch.Tensor) -> Sequence[str]:
        return ARRAYS[: 2 + self.has_master(parameter)]

    def gradient_view(self, parameter: torch.Tensor) -> torch.Tensor:
        i = self.index[parameter]
        library.gpumemd_zero_share_gradient(self._handle, i)
        dtype = self._placements[i].grad_sync_dtype
        return self.buffers.view("exchange", self._views[i], parameter, dtype)

    def keeps_view(self, parameter: torch.Tensor, attach: bool) -> bool:
        """Whether its `grad` is its view of the buffer, which `attach` makes it if it can be."""
        i = self.index[parameter]
        if (gradient := parameter.grad) is not None and self._is_view(i, gradient):
            return True
        if not attach or self._gradient_dtypes[i] != self._placements[i].grad_sync_dtype:
            return False
        parameter.grad = self.gradient_view(parameter)
        return True

    def detach_views(self) -> None:
        for i, p in enumerate(self.parameters):
            if p.grad is not None and self._is_view(i, p.grad):
                p.grad = None

    def _is_view(self, i: int, gradient: torch.Tensor) -> bool:
        return not gradient.is_sparse and gradient.data_ptr() == self._views[i]

    def _gradients(self, indices: Iterable[int]) -> tuple[Any, list[torch.Tensor]]:
        """Those that exist, as an array of gpumemd_zero_item and as the tensors behind it."""
        items, tensors = array("Q"), []
        parameters, strides, dtypes = self.parameters, self._strides, self._gradient_dtypes
        sizes, on_gpu = self._sizes, self._device.type == "cuda"
        for i in indices:
            gradient = parameters[i].grad
            if gradient is None:
                continue
            if type(gradient) is not torch.Tensor or gradient.layout is not torch.strided:
                _torch.require_plain(gradient, "a gradient")
            if gradient.numel() != sizes[i] or gradient.is_cuda is not on_gpu:
                raise Error(_MOVED)
            usual = gradient.stride() == strides[i] and gradient.dtype is dtypes[i]
            if not usual and not self._is_view(i, gradient):
                gradient = gradient.new_empty_strided(
                    parameters[i].shape, strides[i], dtype=dtypes[i]
                ).copy_(gradient)
            items.append(i)
            items.append(gradient.data_ptr())
            tensors.append(gradient)
        return items, tensors

    def _take(self, items: Any) -> None:
        for i, address in zip(items[::2], items[1::2], strict=True):
            if address != self._views[i]:
                self.parameters[i].grad = None

    def _add(self, items: Any) -> None:
        library.gpumemd_zero_add_gradients(
            self._handle,
            items.buffer_info()[0],
            len(items) // 2,
            ctypes.byref(self._reduced),
            self._stream(),
        )

    def lend_gradients(self) -> list[torch.Tensor]:
        """On a lone rank. The caller holds the result until it has queued their use."""
        self.zero_gradients()
        self._copied, self._lent = [], self._usable_items
        addresses = _torch_reader.read_gradients(self.parameters, self._usable_layouts)
        if addresses is not None and self._usable_items and 0 not in addresses:
            self._usable_items[1::2] = addresses
            self._add(self._usable_items)
            return []
        items, tensors = self._gradients(range(len(self.parameters)))
        lenders = zip((self.parameters[i] for i in items[::2]), tensors, strict=True)
        self._lent = items
        self._copied = [p for p, tensor in lenders if tensor is not p.grad]
        if len(tensors) == len(self.parameters) and not self._copied:
            _torch_reader.read_gradients(self.parameters, self._usable_layouts, learn=True)
            self._usable_items = items
        self._add(items)
        return tensors

    @functools.cached_property
    def _skipped_steps(self) -> SkippedSteps:
        return SkippedSteps(self._device, self._sizes, self._gradient_dtypes)

    def unscale_lent(self, report: torch.Tensor, scale: torch.Tensor) -> None:
        """For what a step left scaled: all if it was skipped, and those lent as copies."""
        if not self._lent:
            return
        addresses = self._lent[1::2]
        if len(addresses) < len(self.parameters):
            given = dict(zip(self._lent[::2], addresses, strict=True))
            addresses = array("Q", [given.get(i, 0) for i in range(len(self.parameters))])
        self._skipped_steps.unscale(addresses, report, scale)
        for parameter in self._copied:
            if parameter.grad is not None:
                parameter.grad.detach().div_(scale)

    def accumulate_gradients(self, indices: Iterable[int]) -> None:
        items, tensors = self._gradients(indices)
        library.gpumemd_zero_accumulate_gradients(
            self._handle, items.buffer_info()[0], len(tensors), self._stream()
        )
        self._take(items)

    def reduce_gradients(self, indices: Iterable[int]) -> None:
        """Takes each `grad` into the open round. One that comes twice stays for the next."""
        items, tensors = self._gradients(i for i in indices if i not in self._in_round)
        before = self._reduced.value
        for i, tensor in zip(items[::2], tensors, strict=True):
            self._in_round.add(i)
            self._unread[self._places[i].last_bucket].append(tensor)
        self._add(items)
        self._take(items)
        for bucket in range(before, self._reduced.value):
            self._unread.pop(bucket, None)

    def leftovers(self) -> list[int]:
        """The parameters whose `grad` has not been taken."""
        return [
            i
            for i, p in enumerate(self.parameters)
            if p.grad is not None and not self._is_view(i, p.grad)
        ]

    def finish_gradients(self) -> None:
        library.gpumemd_zero_finish_gradients(self._handle, self._stream())
        self._forget_round()

    def zero_gradients(self) -> None:
        library.gpumemd_zero_zero_gradients(self._handle, self._stream())
        self._forget_round()

    def _forget_round(self) -> None:
        self._in_round.clear()
        self._unread.clear()
        self._reduced.value = 0

    def squared_norm(self, step_input: Any, only: Iterable[torch.Tensor] | None) -> torch.Tensor:
        flags = None
        if only is not None:
            chosen = set(only)
            flags = bytes(p in chosen for p in self.parameters)
        result = torch.empty((), dtype=torch.float64, device=self._device)
        library.gpumemd_zero_squared_norm(
            self._handle, ctypes.byref(step_input), flags, result.data_ptr(), self._stream()
        )
        return result

    def step(self, step_input: Any) -> None:
        self._require_unmoved()
        self.follow_weights()
        library.gpumemd_zero_step(self._handle, ctypes.byref(step_input), self._stream())
        torch.autograd.graph.increment_version(self.parameters)
        self._versions = {p: p._version for p in self._versions}
        if self._deferring:
            self._being_gathered[:] = [p.detach() for p in self.parameters]
            stream = self._stream()
            self._deferred = True
            for i, p in enumerate(self.parameters):
                arriving.defer(p, functools.partial(_wait, self._handle, i, self._device, stream))

    def follow_weights(self) -> None:
        """Brings the masters that do not follow by themselves in line with outside writes."""
        for p in self._versions:
            self._follow(p)

    def _follow(self, parameter: torch.Tensor) -> None:
        # One that has moved is followed once `move` has been told of it.
        changed = self._versions.get(parameter, parameter._version) != parameter._version
        if changed and not self._has_moved(parameter):
            library.gpumemd_zero_follow_weights(self._handle, self.index[parameter], self._stream())
            self._versions[parameter] = parameter._version

    def list_slices(self) -> list[StateSlice]:
        """All of this rank's state. Masks are listed only while they are in force."""
        moved = {
            tensor.data_ptr(): tensor
            for each in self._moved_state
            for tensor in (each.tensor, each.scales)
            if tensor is not None
        }

        def find(key: str, address: int, size: int, dtype: torch.dtype) -> torch.Tensor:
            if address in moved:
                return moved[address]
            return self.buffers.flat("masks" if key == "mask" else "state", address, size, dtype)

        rows = slices.native_rows(library.gpumemd_zero_list_slices, self._handle)
        return slices.from_rows(rows, self.parameters, find)

    def move(self, state: list[StateSlice], loaded: bool = False) -> None:
        """Uses those slices, and the parameters where they are now.

        `loaded` says that the masters in them already belong to the weights as they are.
        """
        self.wait_for_parameters()
        for i, p in enumerate(self.parameters):
            form = p.dtype, p.numel(), p.stride(), p.device
            if form != (self._dtypes[i], self._sizes[i], self._strides[i], self._device):
                raise Error(_MOVED)
        addresses = _weight_addresses(self.parameters)
        library.gpumemd_zero_move_slices(
            self._handle,
            slices.to_rows(state, self.index),
            len(state),
            addresses.buffer_info()[0],
            self._stream(),
        )
        # A view that is still in use keeps its buffer alive.
        self.buffers.tensors.pop("state", None)
        if addresses != self._addresses and self.buffers.tensors.pop("weights", None) is not None:
            warn_of_separate_weights()
        self._addresses, self._moved_state = addresses, state
        if loaded:
            self._versions = {p: p._version for p in self._versions}

    def buffer_bytes(self) -> dict[str, int]:
        tensors = self.buffers.tensors
        sizes = {name: tensors[name].nbytes if name in tensors else 0 for name in abi.BUFFERS}
        for each in self._moved_state:
            if each.key != "mask":
                sizes["state"] += sum(t.nbytes for t in (each.tensor, each.scales) if t is not None)
        return sizes

    def gather_weights(self) -> None:
        self._require_unmoved()
        library.gpumemd_zero_gather_weights(self._handle, self._stream())
        self._note_own_write(self.parameters)

    def _note_own_write(self, written: Iterable[torch.Tensor]) -> None:
        """Tells autograd of a write that the masters need not follow."""
        followed = [p for p, version in self._versions.items() if p._version == version]
        torch.autograd.graph.increment_version(list(written))
        self._versions.update((p, p._version) for p in followed)

    def _has_moved(self, parameter: torch.Tensor) -> bool:
        return _weight_addresses([parameter])[0] != self._addresses[self.index[parameter]]

    def _require_weights_of_master(self, parameter: torch.Tensor) -> None:
        """A master is read and written together with its weights."""
        if self.has_master(parameter) and self._has_moved(parameter):
            raise Error(_MOVED)

    def _require_unmoved(self) -> None:
        self.wait_for_parameters()
        if _weight_addresses(self.parameters) != self._addresses:
            raise Error(_MOVED)

    def wait_for_parameters(self) -> None:
        if self._deferring:
            library.gpumemd_zero_wait_for_parameters(self._handle, self._stream())
        if self._deferred:
            arriving.release(self.parameters)
            self._being_gathered.clear()
            self._deferred = False

    def set_masks(self, masks: Mapping[torch.Tensor, torch.Tensor | None]) -> None:
        self._require_unmoved()
        moved = {p: None if mask is None else mask.to(self._device) for p, mask in masks.items()}
        items = array("Q")
        for p, mask in moved.items():
            items.extend((self.index[p], 0 if mask is None else mask.data_ptr()))
        library.gpumemd_zero_set_masks(
            self._handle, items.buffer_info()[0], len(masks), self._stream()
        )
        self._note_own_write(masks)
        lifted = {p for p, mask in masks.items() if mask is None}
        self._moved_state = [
            each for each in self._moved_state if each.key != "mask" or each.parameter not in lifted
        ]

    def read_state(self, parameter: torch.Tensor, keep: bool) -> dict[str, torch.Tensor]:
        """Collective. Without `keep`, this rank only sends its part."""
        self._require_weights_of_master(parameter)
        self._follow(parameter)
        names = self._arrays(parameter) if keep else ()
        state = {name: slices.host_array(parameter) for name in names}
        native = abi.State(*_addresses(state))
        library.gpumemd_zero_read_state(
            self._handle, self.index[parameter], ctypes.byref(native), self._stream()
        )
        return {"step": torch.tensor(native.step_count, device="cpu"), **state}

    def write_state(self, parameter: torch.Tensor, state: Mapping[str, Any]) -> None:
        self._require_weights_of_master(parameter)
        arrays = {
            name: slices.host_array(parameter).copy_(state[name].detach())
            for name in ARRAYS
            if state.get(name) is not None
        }
        native = abi.State(*_addresses(arrays), int(state.get("step", 0)))
        library.gpumemd_zero_write_state(
            self._handle, self.index[parameter], ctypes.byref(native), self._stream()
        )


def _wait(handle: _native.Handle, parameter: int, device: torch.device, home: int | None) -> None:
    """The step's stream waits too, since only the parameter's first use comes here."""
    for stream in {home, _torch.current_stream(device)}:
        library.gpumemd_zero_wait_for_parameter(handle, parameter, stream)


def _weight_addresses(parameters: list[torch.Tensor]) -> "array[int]":
    readable, addresses = _torch_reader.digest_layouts(parameters)
    if readable:
        return addresses
    return array("Q", [p.data_ptr() or _torch_reader.EMPTY_ADDRESS for p in parameters])


def _addresses(arrays: Mapping[str, torch.Tensor]) -> Sequence[int | None]:
    return [arrays[name].data_ptr() if name in arrays else None for name in ARRAYS]
