"""Facts about torch tensors that the native code relies on."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gpumemd.errors import InvalidArgumentError

FLOATS = frozenset((torch.float32, torch.float16, torch.bfloat16))
FLOAT_NAMES = "float32, float16 or bfloat16"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def not_compiled(function: _Function) -> _Function:
    """Keeps torch.compile out. PyTorch's private way imports the compiler at the first call."""
    disable: Any = getattr(torch, "_disable_dynamo", torch.compiler.disable)
    return disable(function)  # type: ignore[no-any-return]


def current_stream(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    if device.index is not None and torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        return int(torch._C._cuda_getCurrentRawStream(device.index))  # It makes no Stream.
    return torch.cuda.current_stream(device).cuda_stream


def is_capturing(device: torch.device) -> bool:
    """Whether that device's current stream is being captured; it need not be the current GPU."""
    if device.type != "cuda" or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        return False
    if device.index is None or device.index == torch._C._cuda_getDevice():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it fills a block of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).is_contiguous()


def dense_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the strides that a copy of this one would have."""
    return tensor if is_dense(tensor) else torch.empty_like(tensor, device="meta")


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether equal indices have equal offsets in both."""
    if a.shape != b.shape:
        return False
    return a.stride() == b.stride() or all(
        size < 2 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def require_plain(tensor: torch.Tensor, what: str) -> None:
    """Refuses a tensor whose memory is not its values."""
    if torch.nn.parameter.is_lazy(tensor):  # type: ignore[no-untyped-call, unused-ignore]
        raise InvalidArgumentError(f"{what} is lazy; run one forward pass first")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise InvalidArgumentError(f"{what} is sparse, quantized or nested; use a dense tensor")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidArgumentError(f"{what} is a {type(tensor).__name__}; use a plain tensor")


def require_float(tensor: torch.Tensor, what: str) -> None:
    """Refuses a tensor that the kernels cannot compute on."""
    require_plain(tensor, what)
    if tensor.dtype not in FLOATS:
        raise InvalidArgumentError(f"{what} is {tensor.dtype}; use {FLOAT_NAMES}")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise InvalidArgumentError(f"{what} is on {tensor.device}; move it to cuda or cpu")
