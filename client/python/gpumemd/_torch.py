"""Facts about torch tensors that the native code relies on."""

import torch

from gpumemd.errors import InvalidArgumentError


def current_stream(device: torch.device) -> int | None:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it fills a block of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).is_contiguous()


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether equal indices have equal offsets in both."""
    return a.shape == b.shape and all(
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
