"""The native gradient averager, for the parameters of one device."""

import ctypes
import dataclasses
import math
import uuid
from collections.abc import Sequence
from ctypes import c_uint64, c_void_p
from typing import Any

import torch

from gpumemd import _abi, _native, _torch
from gpumemd._collectives.raw_memory import view_bytes
from gpumemd._native import Handle, library
from gpumemd.errors import InvalidArgumentError
from gpumemd.pool import Pool, open_pool
from gpumemd.registration import register_mem_pool

_WIRES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What Communicator.set_config sets."""

    allreduce_grad_dtype: torch.dtype | None = None
    batched_copy: bool = True
    bucket_cap_mb: float = 25.0
    gradient_as_bucket_view: bool = False
    bucket_pool: Any = None
    symmetric: bool = False

    def get(self, name: str) -> Any:
        if not isinstance(name, str) or name not in vars(self):
            raise InvalidArgumentError(f"there is no setting {name!r}; use {', '.join(vars(self))}")
        return getattr(self, name)

    def replace(self, name: str, value: Any) -> "Settings":
        self.get(name)
        if name == "allreduce_grad_dtype":
            value = parse_wire(value)
        elif name == "bucket_cap_mb":
            if type(value) not in (int, float) or not 0 < value < 2**30:
                raise InvalidArgumentError(f"{name} is {value!r}; give a number of MiB above zero")
        elif name == "bucket_pool":
            value = None if value is False else value
            if not isinstance(value, bool | Pool | torch.cuda.MemPool | None):
                raise InvalidArgumentError(f"{name} is {value!r}; give a Pool, a MemPool or True")
        elif not isinstance(value, bool):
            raise InvalidArgumentError(f"{name} is {value!r}; give True or False")
        return dataclasses.replace(self, **{name: value})


def parse_wire(dtype: Any) -> torch.dtype | None:
    """Takes a dtype of PyTorch or NumPy, or its name."""
    if dtype is None:
        return None
    name = (getattr(dtype, "__name__", None) or str(dtype)).removeprefix("torch.")
    name = {"fp16": "half", "bf16": "bfloat16", "fp32": "float32", "fp64": "double"}.get(name, name)
    found = vars(torch).get(name)
    if isinstance(found, torch.dtype) and found in _WIRES:
        return found
    raise InvalidArgumentError(
        f"allreduce_grad_dtype is {dtype!r}; use float16, bfloat16, float32, float64 or None"
    )


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


class Buckets:
    """Making one is collective. A gradient is given its parameter's layout, where that is dense."""

    def __init__(
        self, comm: Any, named: Sequence[tuple[str, torch.Tensor]], settings: Settings
    ) -> None:
        self._names = [name for name, _ in named]
        self._parameters = [parameter for _, parameter in named]
        self._device = self._parameters[0].device
        self._layouts = [
            torch.empty_like(parameter, dtype=gradient_dtype(parameter), device="meta")
            for parameter in self._parameters
        ]
        self._strides = [layout.stride() for layout in self._layouts]
        self._memory: torch.Tensor | None = None
        self._handle = self._create(comm, settings)
        self._homes: list[torch.Tensor | None] = [None] * len(named)
        if settings.gradient_as_bucket_view:
            self._homes = [self._home(index) for index in range(len(named))]
        # The side stream uses these until the round ends, whatever becomes of `.grad`.
        self._in_flight: list[torch.Tensor] = []

    def _create(self, comm: Any, settings: Settings) -> Handle:
        rows = []
        for name, layout in zip(self._names, self._layouts, strict=True):
            order = "" if layout.is_contiguous() else f" with strides {layout.stride()}"
            label = f"{name} {list(layout.shape)}{order}".encode(errors="backslashreplace")
            count = layout.numel() * (2 if layout.is_complex() else 1)
            rows.append((label, count, _native.dtype_code(layout.dtype.to_real())))
        specs = _native.struct_array(_abi.GradientSpec, rows), len(rows)
        wire = settings.allreduce_grad_dtype
        options = _abi.AveragerOptions(
            wire=0 if wire is None else _native.dtype_code(wire),
            unbatched_copy=not settings.batched_copy,
            keep_in_buckets=settings.gradient_as_bucket_view,
            symmetric=settings.symmetric,
            bucket_bytes=math.ceil(settings.bucket_cap_mb * 2**20),
        )
        native = comm._on(self._device)
        pool = settings.bucket_pool
        if pool is True:
            pool = open_pool(f"gradients/{uuid.uuid4().hex}", self._device, adopt=True)
        if isinstance(pool, Pool):
            # A process group has no communicator to register with until its first call.
            comm.all_reduce(torch.zeros(1, device=self._device))
            options.pool = pool._handle._as_parameter_
        else:
            size = c_uint64()
            library.gpumemd_averager_bytes_needed(
                comm.size, *specs, ctypes.byref(options), ctypes.byref(size)
            )
            self._memory = self._allocate(size.value, comm, settings)
            options.memory = self._memory.data_ptr()
        arguments = native, *specs, ctypes.byref(options), _torch.current_stream(self._device)
        return Handle("averager", library.gpumemd_averager_create, *arguments)

    def _allocate(self, size: int, comm: Any, settings: Settings) -> torch.Tensor:
        if settings.bucket_pool is None:
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        if self._device.type != "cuda":
            raise InvalidArgumentError("a MemPool cannot hold the buckets of CPU gradients")
        register_mem_pool(settings.bucket_pool, comm)
        with torch.cuda.use_mem_pool(settings.bucket_pool, self._device):
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _home(self, index: int) -> torch.Tensor | None:
        address, layout = c_void_p(), self._layouts[index]
        library.gpumemd_averager_home(self._handle, index, ctypes.byref(address))
        if address.value is None or layout.numel() == 0:
            return None
        if self._memory is None:
            home = view_bytes(address.value, layout.nbytes, self._device, self._handle)
        else:
            home = self._memory.narrow(0, address.value - self._memory.data_ptr(), layout.nbytes)
        return home.view(layout.dtype).as_strided(layout.shape, layout.stride()).data

    def _gradient(self, index: int) -> torch.Tensor | None:
        parameter, layout = self._parameters[index], self._layouts[index]
        gradient = parameter.grad
        if gradient is None:
            return None
        if type(gradient) is not torch.Tensor or gradient.layout != torch.strided:
            _torch.require_plain(gradient, f"the gradient of {self._names[index]}")
        if gradient.requires_grad:
            raise InvalidArgumentError(
                f"the gradient of {self._names[index]} has a graph, which its mean would lack; "
                "take higher derivatives with torch.autograd.grad"
            )
        laid_out = gradient.stride() == self._strides[index] or _torch.same_layout(gradient, layout)
        implicit = gradient.is_conj() or gradient.is_neg()
        if gradient.dtype != layout.dtype or implicit or not laid_out:
            gradient = parameter.grad = self._new_gradient(index).copy_(gradient)
        return gradient

    def _new_gradient(self, index: int) -> torch.Tensor:
        home = self._homes[index]
        return torch.empty_like(self._layouts[index], device=self._device) if home is None else home

    def ready(self, index: int) -> None:
        if (gradient := self._gradient(index)) is not None:
            self._in_flight.append(gradient)
            stream = _torch.current_stream(self._device)
            library.gpumemd_averager_ready(self._handle, index, gradient.data_ptr(), stream)

    def finish(self, zero_fill: bool) -> None:
        count = len(self._parameters)
        gradients = [self._gradient(index) for index in range(count)]
        stream = _torch.current_stream(self._device)
        wanted, found = (c_uint64 * count)(), c_uint64()
        library.gpumemd_averager_finish(
            self._handle, _addresses(gradients), count, stream, wanted, ctypes.byref(found)
        )
        self._end_round()
        missing = wanted[: found.value]
        if zero_fill:
            missing = [index for index, gradient in enumerate(gradients) if gradient is None]
        if missing:
            fetched: list[torch.Tensor | None] = [None] * count
            for index in missing:
                fetched[index] = self._parameters[index].grad = self._new_gradient(index)
            library.gpumemd_averager_fetch(self._handle, _addresses(fetched), count, stream)
        for parameter, gradient, home in zip(self._parameters, gradients, self._homes, strict=True):
            if home is not None and gradient is not None and gradient is not home:
                parameter.grad = home

    def cancel(self) -> None:
        library.gpumemd_averager_cancel(self._handle, _torch.current_stream(self._device))
        self._end_round()

    def _end_round(self) -> None:
        self._in_flight.clear()
        if self._memory is not None and self._memory.is_cuda:
            self._memory.record_stream(torch.cuda.current_stream(self._device))

    def progress(self) -> tuple[int, int]:
        """How many buckets this round has started, and how many there are."""
        started, total = c_uint64(), c_uint64()
        library.gpumemd_averager_progress(self._handle, ctypes.byref(started), ctypes.byref(total))
        return started.value, total.value


def _addresses(tensors: Sequence[torch.Tensor | None]) -> Any:
    return (c_void_p * len(tensors))(*[0 if each is None else each.data_ptr() for each in tensors])
