"""A Linear for inference that runs on sparse tensor cores where they are faster."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.nn import functional

from gpumemd import _log, _native, _torch
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.sparsity import _guards, _hooks, _layers, _modules
from gpumemd.sparsity._writes import Watch, can_watch_freely

_ROW_MULTIPLE = 8
# Sparse must win by more than the noise of a timing.
_MARGIN = 0.97
_NO_GAIN = "it is as fast at this size"
_CAPTURING = "a graph is being captured; run this shape once before"
_STALE_GRAPH = "a graph would miss later writes to the weight; always_sparse accepts that"
_MASK = _layers.mask_key("weight")
_library = _native.library

# What cuSPARSELt answers when it lacks a GPU, a shape or an algorithm.
_REFUSALS = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "INTERNAL")

# Layers of one device, dtype, shape and bias share these. By the rows' power of two, the best
# algorithm. By padded rows, the algorithm and its time over the dense product's, or why none runs.
_algorithms: dict[tuple[Any, ...], int] = {}
_timings: dict[tuple[Any, ...], tuple[int, float] | str] = {}


def _padded(rows: int) -> int:
    """Eight sizes serve each power of two, since a plan costs more than a product saves."""
    return rows + -rows % max(_ROW_MULTIPLE, 1 << (rows - 1).bit_length() >> 4)


def _refusal(error: Error) -> str:
    if error.code not in _REFUSALS:
        raise error
    _warn_once(f"a SparseLinear runs dense: {error}")
    return str(error)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """Wall time, so that launching and padding count."""
    torch.cuda.synchronize(device)
    start = time.perf_counter()
    for _ in range(10):
        work()
    torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.contiguous()
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


class _Kernel:
    """cuSPARSELt's copy of one weight. Its calls share a workspace, so they run one at a time."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        # Copies, since a Watch takes a request for a tensor's address for a write.
        weight = weight.detach().clone(memory_format=torch.contiguous_format)
        self._bias = None if bias is None else bias.detach().to(weight, copy=True)
        self._outputs = len(weight)
        self._lock = threading.Lock()
        # Of the last call. At first, the stream that compresses the weight.
        self._stream = torch.cuda.current_stream(weight.device)
        self._handle = _native.Handle(
            "sparse_linear",
            _library.gpumemd_sparse_linear_create,
            _native.device_name(weight.device),
            weight.data_ptr(),
            None if self._bias is None else self._bias.data_ptr(),
            _native.dtype_code(weight.dtype),
            *weight.shape,
            _torch.current_stream(weight.device),
        )

    def _run(self, function: Any, x: torch.Tensor, *arguments: Any) -> torch.Tensor:
        rows = x.numel() // x.shape[-1]
        padding = _padded(rows) - rows
        batch = x
        if padding:
            batch = x.new_empty(rows + padding, x.shape[-1])
            batch[:rows].view(x.shape).copy_(x)
            batch[rows:].zero_()
        batch = _aligned(batch)
        y = x.new_empty(rows + padding, self._outputs)
        stream = _torch.current_stream(x.device)
        with self._lock:
            if stream != self._stream.cuda_stream and not _torch.is_capturing(x.device):
                last, self._stream = self._stream, torch.cuda.current_stream(x.device)
                self._stream.wait_stream(last)
            function(self._handle, batch.data_ptr(), y.data_ptr(), len(y), *arguments, stream)
        return (y[:rows] if padding else y).view(*x.shape[:-1], self._outputs)

    def tune(self, x: torch.Tensor) -> int:
        algorithm, seconds = ctypes.c_int32(), ctypes.c_double()
        results = ctypes.byref(algorithm), ctypes.byref(seconds)
        self._run(_library.gpumemd_sparse_linear_tune, x, *results)
        return algorithm.value

    def __call__(self, x: torch.Tensor, algorithm: int) -> torch.Tensor:
        return self._run(_library.gpumemd_sparse_linear_forward, x, algorithm)


class SparseLinear(nn.Module):
    """Stands in for a pruned Linear or Hugging Face Conv1D, with the same parameters and buffers.

    The first call of each size times cuSPARSELt against the dense product, and the faster runs from
    then on. `path` says which ran last, and why if dense. With `always_sparse`, a call that cannot
    run sparse is an error, and a CUDA graph gets the sparse product, of the weight as it is then.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, layer: nn.Module, *, always_sparse: bool = False) -> None:
        super().__init__()
        self._transposed = _layers.input_dim(layer) == 0
        if not self._transposed and not isinstance(layer, nn.Linear):
            raise TypeError(f"SparseLinear takes a Linear or a Conv1D, not {type(layer).__name__}")
        # ASP goes on seeing the same tensors through the layer that it knows.
        vars(self).update(_stands_for=layer, _parameters=layer._parameters, _buffers=layer._buffers)
        self._non_persistent_buffers_set.update(layer._non_persistent_buffers_set)
        self.training = layer.training
        self.out_features, self.in_features = self._matrix().shape
        self.always_sparse = always_sparse
        self.path = "not run yet"
        self._small: torch.Size | None = None
        self._watches: list[Watch] = []  # Of the weight and bias that the kernel has.
        self._masked: Watch | None = None  # Of the weight, since its mask was last applied.
        self._trains_in_graph = False
        # The kernel, or why there is none.
        self._kernel: _Kernel | str = ""
        # CUDA graphs may replay these, even after the weight has changed.
        self._captured: set[_Kernel] = set()
        _hooks.zero_pruned(self)
        _guards.guard(self)
        if not _is_two_of_four(self._matrix()):
            raise InvalidArgumentError("the layer is not 2:4 along its inputs; prune it first")

    def __getstate__(self) -> dict[str, Any]:
        unset = {"_masked": None, "_small": None}
        return {**vars(self), **unset, "_watches": [], "_kernel": "", "_captured": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_watches": [], "_masked": None, "_trains_in_graph": False, **state})  # type: ignore[no-untyped-call, unused-ignore]

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self.path}"

    def _matrix(self) -> torch.Tensor:
        return self.weight.t() if self._transposed else self.weight

    def _dense(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self._matrix(), self.bias)

    def _keep_mask(self) -> None:
        """Zeroes the pruned weights again if anything may have written to them."""
        weight = self._parameters["weight"] if _MASK in self._buffers else None
        if weight is None or (self._masked is not None and self._masked.holds(weight)):
            return
        trains = torch.is_grad_enabled() and self.training
        _hooks.zero_unless_stepped(self, trains)
        is_settled = not trains and not _torch.is_capturing(weight.device)
        watches = is_settled and weight.is_cuda and can_watch_freely(weight)
        vars(self)["_masked"] = Watch(weight) if watches else None

    def _tensors(self) -> list[torch.Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def _is_current(self) -> bool:
        tensors = self._tensors()
        return len(tensors) == len(self._watches) and all(map(Watch.holds, self._watches, tensors))

    def _compares(self) -> bool:
        """Whether `_is_current` reads the values, which slows the sparse product."""
        return any(watch.compares for watch in self._watches)

    def _current_kernel(self, capturing: bool) -> "_Kernel | str":
        if not self._is_current():
            if capturing:
                return _CAPTURING
            self._watches = []
            self._keep_mask()
            try:
                self._kernel = _Kernel(self._matrix(), self.bias)
            except Error as error:
                self._kernel = _refusal(error)
            self._watches = [Watch(tensor, self._trains_in_graph) for tensor in self._tensors()]
        return self._kernel

    def _time(
        self, kernel: _Kernel, x: torch.Tensor, octave: tuple[Any, ...]
    ) -> tuple[int, float] | str:
        try:
            if octave not in _algorithms:
                _algorithms[octave] = kernel.tune(x)
            algorithm = _algorithms[octave]
            try:
                kernel(x, algorithm)
            except Error:
                # Not every algorithm takes every number of rows.
                algorithm = kernel.tune(x)
        except Error as error:
            return _refusal(error)
        works = lambda: (self._is_current(), kernel(x, algorithm)), lambda: self._dense(x)
        rounds = [[_seconds(work, x.device) for work in works] for _ in range(4)]
        sparse, dense = (sorted(times[1:])[1] for times in zip(*rounds, strict=True))
        return algorithm, sparse / dense

    def _sparse(self, x: torch.Tensor) -> torch.Tensor | str:
        """The product, or why it must be dense."""
        weight = self.weight
        if not weight.is_cuda:
            return "the weight is not on a GPU"
        if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            # A step may follow, and a CUDA graph of one writes without PyTorch's knowledge.
            in_graph = self._trains_in_graph or _torch.is_capturing(weight.device)
            vars(self).update(_watches=[], _trains_in_graph=in_graph)
            return "gradients are on; use torch.no_grad()"
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else x.dtype
        if dtype != weight.dtype or dtype == torch.float32:
            return "weight and input are not both float16 or bfloat16"
        if x.is_nested or x.device != weight.device or x.shape[-1:] != (self.in_features,):
            return "the input does not fit the weight"
        if not x.numel():
            return "the input is empty"
        rows = x.numel() // self.in_features
        kind = x.device, dtype, weight.shape, self._transposed, self.bias is None
        padded = _padded(rows)
        capturing = _torch.is_capturing(x.device)
        if capturing and not self.always_sparse:
            return _STALE_GRAPH
        size = *kind, padded, padded == rows
        if reason := self._against(_timings.get((*size, self._compares()))):
            return reason
        kernel, x = self._current_kernel(capturing), x.to(dtype)
        if isinstance(kernel, str):
            return kernel
        key = *size, self._compares()
        if (timing := _timings.get(key)) is None:
            if capturing:
                return _CAPTURING
            timing = _timings[key] = self._time(kernel, x, (*kind, (rows - 1).bit_length()))
            self._current_kernel(capturing)  # The dense product may have looked like a write.
        if isinstance(timing, str) or self._against(timing):
            return self._against(timing)
        if capturing:
            self._captured.add(kernel)
        try:
            return kernel(x, timing[0])
        except Error as error:
            return _refusal(error)

    def _against(self, timing: tuple[int, float] | str | None) -> str:
        if isinstance(timing, str):
            return timing
        return _NO_GAIN if timing and timing[1] >= _MARGIN and not self.always_sparse else ""

    def _choose(self, x: torch.Tensor) -> torch.Tensor:
        result = self._sparse(x)
        if not isinstance(result, str):
            vars(self)["path"] = "sparse"
            return result
        if self.always_sparse:
            raise Error(f"this SparseLinear cannot run sparse: {result}")
        vars(self)["path"] = f"dense: {result}"
        if result == _NO_GAIN:
            vars(self)["_small"] = x.shape
        self._keep_mask()
        return self._dense(x)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            disable: Any = torch.compiler.disable
            return cast(torch.Tensor, disable(self._choose)(input))
        # Where products are this short, choosing again would show.
        if input.shape == self._small and not self.always_sparse:
            vars(self)["path"] = f"dense: {_NO_GAIN}"
            self._keep_mask()
            return self._dense(input)
        return self._choose(input)


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning(message)


def _is_two_of_four(matrix: torch.Tensor) -> bool:
    if matrix.shape[1] % 4:
        return False
    return bool((torch.unflatten(matrix != 0, 1, (-1, 4)).sum(2, dtype=torch.uint8) <= 2).all())


def accelerate(model: nn.Module, *, always_sparse: bool = False) -> dict[str, SparseLinear]:
    """Puts a SparseLinear in place of each Linear and Conv1D that is 2:4, and returns them by name.

    Layers with hooks or a forward of their own stay, as do those that their parent never calls.
    """
    made: dict[nn.Module, SparseLinear] = {}
    replaced = {}
    for path, parent in list(model.named_modules()):
        for key, layer in list(parent._modules.items()):
            if layer is None or isinstance(parent, nn.MultiheadAttention):
                continue
            linear = isinstance(layer, nn.Linear) or _layers.transposed_linear(type(layer))
            if not linear or not _modules.rule_for(layer):
                continue
            _hooks.zero_pruned(layer)
            weight = layer.get_parameter("weight").detach()
            if layer in made or _is_two_of_four(weight.movedim(_layers.input_dim(layer), 1)):
                if layer not in made:
                    made[layer] = SparseLinear(layer, always_sparse=always_sparse)
                parent._modules[key] = replaced[_layers.qualified(path, key)] = made[layer]
    for module in model.modules():
        # Their fused path reads the weights of their Linears, and never calls them.
        if isinstance(module, (nn.TransformerEncoder, nn.TransformerEncoderLayer)) and any(
            isinstance(part, SparseLinear) for part in module.modules()
        ):
            vars(module).update(use_nested_tensor=False, activation_relu_or_gelu=0)
    if not replaced:
        _log.warning("no Linear inside this model is 2:4, so nothing was replaced")
    return replaced
