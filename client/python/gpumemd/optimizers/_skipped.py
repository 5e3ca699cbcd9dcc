"""Unscales the gradients of a step that was skipped, as the update does for any other."""

import ctypes
from array import array
from collections.abc import Iterable

import torch

from gpumemd import _abi, _native, _torch
from gpumemd._native import Handle, library

# The native clip multiplies by min(1, max_norm / (norm + this)), and returns at once if that is 1.
_CLIP_EPSILON = 1e-6


class SkippedSteps:
    """For gradients of these sizes and dtypes. The device decides, so nothing waits for it."""

    def __init__(
        self, device: torch.device, sizes: Iterable[int], dtypes: Iterable[torch.dtype]
    ) -> None:
        self._device = device
        self._dtypes = array("i", map(_native.dtype_code, dtypes))
        self._offset = torch.full((), -_CLIP_EPSILON, dtype=torch.float64, device=device)
        self._handle = Handle(
            "multi_tensor",
            library.gpumemd_multi_tensor_create,
            _native.device_name(device),
            array("Q", sizes).tobytes(),
            len(self._dtypes),
            _torch.current_stream(device),
        )

    def unscale(self, addresses: "array[int]", report: torch.Tensor, scale: torch.Tensor) -> None:
        """If the step's `report` says that it was skipped. A scale below 1 is not undone."""
        norm = torch.addcmul(self._offset, report[1].to(self._device), scale.reshape(()))
        gradients = _abi.Operands(addresses.buffer_info()[0], self._dtypes.buffer_info()[0])
        library.gpumemd_multi_tensor_clip(
            self._handle,
            _abi.MEASURE_LARGEST_MAGNITUDE,
            norm.data_ptr(),
            1.0,
            ctypes.byref(gradients),
            _torch.current_stream(self._device),
        )
