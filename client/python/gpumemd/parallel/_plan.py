"""What one layer's calls share while its tensors and its input's layout stay the same."""

import ctypes
import threading
import weakref
from typing import Any

import torch

from gpumemd import _abi, _native
from gpumemd._collectives.native import NativeCommunicator
from gpumemd._native import library
from gpumemd._torch import require_plain
from gpumemd.errors import InvalidArgumentError

# Packing bytes is several times quicker than making a ctypes.Structure.
_pack_shape = _native.packer(_abi.BatchShape)
pack_input = _native.packer(_abi.BatchNormInput)
pack_forward = _native.packer(_abi.BatchNormForwardArguments)
pack_backward = _native.packer(_abi.BatchNormBackwardArguments)

_ALL_RANKS, _THIS_RANK, _RUNNING = range(3)
_SAVED_PER_CHANNEL = 3

_handles: weakref.WeakKeyDictionary[NativeCommunicator, _native.Handle] = (
    weakref.WeakKeyDictionary()
)


class _Workspaces(threading.local):
    """One for each thread and stream, since their calls cannot overlap."""

    def __init__(self) -> None:
        self.by_stream: dict[tuple[int, int | None], tuple[int, int, torch.Tensor]] = {}


_workspaces = _Workspaces()


class Plan:
    """Checks the tensors once. It holds them, so that an equal address is the same tensor."""

    def __init__(
        self,
        key: object,
        communicator: NativeCommunicator,
        x: torch.Tensor,
        tensors: tuple[torch.Tensor | None, ...],
        training: bool,
    ) -> None:
        weight, bias, mean, variance, batches = tensors
        self.key = key
        self.parameter_dtype = _dtype_of_pair(weight, bias, x, "weight and bias")
        self.running_dtype = _dtype_of_pair(mean, variance, x, "running statistics")
        if batches is not None and (batches.dtype, batches.device) != (torch.int64, x.device):
            raise InvalidArgumentError(f"make num_batches_tracked an int64 tensor on {x.device}")
        self._held = [tensor.detach() for tensor in tensors if tensor is not None]
        self.statistics = _ALL_RANKS if training else _THIS_RANK if mean is None else _RUNNING

        channels_last = not x.is_contiguous() and x.movedim(1, -1).is_contiguous()
        self.copies_input = not channels_last and not x.is_contiguous()
        outer, inner = x.shape[0], x.shape[2:].numel()
        if channels_last:
            outer, inner = outer * inner, 1
        self.shape = _pack_shape(outer, x.shape[1], inner, _native.dtype_code(x.dtype))
        self.saved_like = x.new_empty(_SAVED_PER_CHANNEL * x.shape[1], dtype=torch.float32)
        self._gpu = x.get_device()

        if communicator not in _handles:
            create = library.gpumemd_batch_norm_create
            _handles[communicator] = _native.Handle("batch_norm", create, communicator)
        self._owner = _handles[communicator]
        self.handle = self._owner._as_parameter_
        size = ctypes.c_uint64()
        library.gpumemd_batch_norm_workspace_bytes(self.handle, self.shape, ctypes.byref(size))
        self._workspace_bytes = size.value

    def stream_and_workspace(self) -> tuple[int | None, int, Any]:
        """The current stream, the address of a workspace for it, and that memory's owner."""
        gpu, stream, capturing = self._gpu, None, False
        if gpu >= 0:
            stream = torch._C._cuda_getCurrentRawStream(gpu)
            # A graph may be replayed on any stream, so it gets its own. The default stream
            # cannot be captured.
            capturing = stream != 0 and torch._C._cuda_isCurrentStreamCapturing()
        known = None if capturing else _workspaces.by_stream.get((gpu, stream))
        if known is None or known[0] < self._workspace_bytes:
            memory = self.saved_like.new_empty(self._workspace_bytes, dtype=torch.uint8)
            known = (self._workspace_bytes, memory.data_ptr(), memory)
            if not capturing:
                _workspaces.by_stream[gpu, stream] = known
        return stream, known[1], known


def _dtype_of_pair(
    first: torch.Tensor | None, second: torch.Tensor | None, x: torch.Tensor, names: str
) -> int:
    """Checks two tensors that hold a value for each of x's channels."""
    dtype = None
    for tensor in (first, second):
        if tensor is None:
            continue
        require_plain(tensor, f"one of the batch norm's {names}")
        if tensor.shape != x.shape[1:2] or tensor.device != x.device:
            raise InvalidArgumentError(
                f"the input has {x.shape[1]} channels on {x.device}, but the batch norm's {names} "
                f"have the shape {tuple(tensor.shape)} on {tensor.device}; make them agree"
            )
        if not tensor.is_contiguous() or dtype not in (None, tensor.dtype):
            raise InvalidArgumentError(f"make the batch norm's {names} contiguous, of one dtype")
        dtype = tensor.dtype
    return _native.dtype_code(dtype or torch.float32)
