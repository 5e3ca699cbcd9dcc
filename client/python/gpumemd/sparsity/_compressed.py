"""A 2:4 weight as its values and their places."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpumemd import _native
from gpumemd.errors import InvalidArgumentError
from gpumemd.sparsity import _calls


@dataclass(frozen=True)
class Compressed:
    """The weight is seen with `dim` moved last, and flattened to a row for each output channel.

    `values` has two of every four elements. `metadata` has four bits for each such group, even
    groups in the low half of a byte: the first value's place, then the second's. With `scales`,
    one for each row, the values are int8.
    """

    values: torch.Tensor
    metadata: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int = 1
    scales: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.values, self.metadata, self.scales) if t is not None)

    def _check(self) -> torch.Size:
        """Returns the shape with `dim` last. The parts may have come from a file."""
        shape, device = list(self.shape), self.values.device
        if (
            self.dtype in _calls.WEIGHT_DTYPES
            and all(isinstance(size, int) and size > 0 for size in shape)
            and isinstance(self.dim, int)
            and 0 <= self.dim < len(shape)
        ):
            shape.append(shape.pop(self.dim))
            rows, size = _rows(shape), math.prod(shape)
            parts = [
                (self.values, self.dtype if self.scales is None else torch.int8, size // 2),
                (self.metadata, torch.uint8, size // 8),
                *([] if self.scales is None else [(self.scales, torch.float32, rows)]),
            ]
            if (shape[-1] % 4, size % 8) == (0, 0) and all(
                (part.dtype, part.numel(), part.device) == (dtype, count, device)
                for part, dtype, count in parts
            ):
                return torch.Size(shape)
        raise InvalidArgumentError(
            f"the values, metadata and scales do not make a {self.dtype} weight of shape "
            f"{list(self.shape)} on one device; compress it again"
        )

    def decompress(self) -> torch.Tensor:
        shape, device = self._check(), self.values.device
        code, values = _native.dtype_code(self.dtype), self.values.contiguous()
        if self.scales is not None:
            if not self.scales.isfinite().all():
                raise InvalidArgumentError("a scale is an infinity or a NaN; compress it again")
            quantized, values = values, torch.empty_like(values, dtype=self.dtype)
            rows = _rows(shape)
            sizes = (rows, values.numel() // rows)
            _calls.call(
                "dequantize", device, quantized, self.scales.contiguous(), *sizes, code, values
            )
        dense = torch.empty(shape, dtype=self.dtype, device=device)
        metadata = self.metadata.contiguous()
        if _calls.faults("decompress", device, values, metadata, code, dense.numel(), dense):
            raise InvalidArgumentError(
                "the metadata is damaged: a group's places are out of order; compress it again"
            )
        return dense.movedim(-1, self.dim).contiguous()


def _rows(shape: Sequence[int]) -> int:
    return shape[0] if len(shape) > 1 else 1


def compress(weight: torch.Tensor, *, dim: int | None = None, int8: bool = False) -> Compressed:
    """Compresses a weight that is 2:4 along `dim`, its input channels: exactly, unless `int8`."""
    _calls.require_weight(weight, "the weight")
    dim = _calls.channel_dim(weight, dim)
    size, device, code = weight.numel(), weight.device, _native.dtype_code(weight.dtype)
    if size == 0:
        raise InvalidArgumentError("the weight is empty; leave it dense")
    dense = weight.detach().movedim(dim, -1).contiguous()
    values = dense.new_empty(_rows(dense.shape), size // 2 // _rows(dense.shape))
    metadata = dense.new_empty(size // 8, dtype=torch.uint8)
    if _calls.faults("compress", device, dense, code, size, values, metadata):
        raise InvalidArgumentError(
            f"the weight has more than 2 nonzeros in a group of 4 along dimension {dim}; prune it "
            "first, and train it only with an optimizer that ASP has initialised"
        )
    scales = None
    if int8:
        exact, values = values, torch.empty_like(values, dtype=torch.int8)
        scales = dense.new_empty(len(values), dtype=torch.float32)
        if _calls.faults("quantize", device, exact, code, *values.shape, values, scales):
            raise InvalidArgumentError("the weight holds an infinity or a NaN; repair it first")
    return Compressed(values, metadata, tuple(weight.shape), weight.dtype, dim, scales)
