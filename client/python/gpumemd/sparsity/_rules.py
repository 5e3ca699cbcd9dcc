"""What each PyTorch operation does to the order of channels.

A rule takes the operation's own arguments, with a `Channels` for each tensor whose channels are
being followed. It returns the result's, or raises Unknown, and then every input is pinned. No
shapes are known, so axes count from the end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch

from gpumemd.sparsity import _spaces
from gpumemd.sparsity._spaces import Bindings, Layout, fresh, width


class Unknown(Exception):
    """The operation may depend on the order of channels."""


@dataclass(frozen=True)
class Opaque:
    """A value that no permutation changes, and of which nothing else is known."""

    reason: str = "they are computed from constants"


class Number(Opaque):
    """A shape, a dtype, or a number computed from such."""


@dataclass(frozen=True)
class Shape(Number):
    of: "Channels | None" = None


@dataclass(frozen=True)
class BatchSize(Number):
    """The first dimension of a tensor."""

    of: "Channels | None" = None


@dataclass(frozen=True)
class Channels:
    layout: Layout
    axis: int
    rank: int | None = None
    # Each channel was flattened together with an unknown number of positions.
    flattened: bool = False
    # Every dimension after the channels has size 1.
    pooled: bool = False

    def from_end(self, dim: Any) -> int:
        if not isinstance(dim, int) or (dim >= 0 and self.rank is None):
            raise Unknown
        return dim if dim < 0 else dim - (self.rank or 0)


_POINTWISE = """
    abs add add_ alpha_dropout bfloat16 celu clamp clamp_ clamp_max clamp_min clip clone contiguous
    cos detach div div_ double dropout dropout1d dropout2d dropout3d elu elu_ erf exp float gelu
    half hardshrink hardsigmoid hardswish hardtanh hardtanh_ iadd imul isub itruediv leaky_relu
    leaky_relu_ log log_sigmoid logsigmoid maximum minimum mish mul mul_ neg pow reciprocal relu
    relu6 relu_ rsqrt rsub selu sigmoid sigmoid_ silu sin softplus softshrink softsign sqrt square
    sub sub_ tanh tanh_ tanhshrink threshold truediv
""".split()  # noqa: SIM905


class Rules:
    """The rules, by the name of the function or method."""

    def __init__(self, bindings: Bindings) -> None:
        self.bindings = bindings
        # The batch norms whose input is taken to be [N, C], which a trace cannot tell.
        self.assumed_flat: set[torch.nn.Module] = set()
        # The Linears whose outputs are cut into so many equal chunks, by weight.
        self.chunks: dict[torch.Tensor, int] = {}
        self.table: dict[str, Callable[..., Any]] = dict.fromkeys(_POINTWISE, self.pointwise)
        rules: dict[str, Callable[..., Any]] = {
            "linear": self.linear,
            "conv1d conv2d conv3d": self.convolution,
            "batch_norm instance_norm": self.batch_norm,
            "group_norm": self.group_norm,
            "layer_norm rms_norm": self.layer_norm,
            "embedding": self.embedding,
            "prelu": self.prelu,
            "softmax log_softmax": self.unchanged,
            "to type type_as": self.cast,
            "mean sum amax amin": self.reduce,
            "cat concat concatenate": self.concatenate,
            "chunk": self.chunk,
            "flatten": self.flatten,
            "view reshape": self.reshape,
            "permute": self.permute,
            "transpose": self.transpose,
            "unsqueeze": self.unsqueeze,
            "getitem": self.index,
            "interpolate": self.interpolate,
            "pad": self.pad,
            "stochastic_depth": self.unchanged,
        }
        for names, rule in rules.items():
            self.table |= dict.fromkeys(names.split(), rule)
        for dims in (1, 2, 3):
            for kind in ("avg", "max", "lp"):
                self.table[f"{kind}_pool{dims}d"] = self._pool(dims, adaptive=False)
                self.table[f"adaptive_{kind}_pool{dims}d"] = self._pool(dims, adaptive=True)

    def _bind(self, layout: Layout, *vectors: Any) -> None:
        for vector in vectors:
            if vector is not None and not (isinstance(vector, torch.Tensor) and vector.dim() == 1):
                raise Unknown
            self.bindings.bind(vector, 0, layout)

    @staticmethod
    def read(x: Any, axis: int, size: int) -> Layout:
        """The layout that a layer finds along `axis` of its input."""
        if isinstance(x, Channels) and x.axis == axis:
            if x.flattened and size % width(x.layout) == 0:
                return _spaces.stretched(x.layout, size // width(x.layout))
            if size == width(x.layout):
                return x.layout
        layout = fresh(size)
        if isinstance(x, Channels):
            _spaces.pin(x.layout + layout, "a layer reads another dimension")
        elif isinstance(x, Opaque):
            _spaces.pin(layout, x.reason)
        elif isinstance(x, bool | Enum | None):  # In place of an argument.
            _spaces.pin(layout, Opaque().reason)
        else:
            raise Unknown
        return layout

    def linear(self, input: Any, weight: Any, bias: Any = None, *, dim: int = 1) -> Channels:
        if not isinstance(weight, torch.Tensor) or weight.dim() != 2:
            raise Unknown
        size, count = weight.shape[1 - dim], self.chunks.get(weight, 1)
        count = 1 if size % count else count
        outputs = tuple(part for _ in range(count) for part in fresh(size // count))
        self.bindings.bind(weight, dim, self.read(input, -1, weight.shape[dim]))
        self.bindings.bind(weight, 1 - dim, outputs)
        self._bind(outputs, bias)
        return Channels(outputs, -1, input.rank if isinstance(input, Channels) else None)

    def convolution(
        self,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        *,
        transposed: bool = False,
    ) -> Channels:
        if not isinstance(weight, torch.Tensor) or not isinstance(groups, int):
            raise Unknown
        axis = 1 - weight.dim()
        sides = [weight.shape[0], weight.shape[1] * groups]
        inputs = self.read(input, axis, sides[0 if transposed else 1])
        count = sides[1 if transposed else 0]
        if groups > 1 and width(inputs) == groups and not transposed:
            # Depthwise: each channel takes its filters along.
            outputs = _spaces.stretched(inputs, count // groups)
            self.bindings.bind(weight, 1, fresh(1))
        else:
            outputs = fresh(count)
            _spaces.split_into_groups(inputs, groups)
            _spaces.split_into_groups(outputs, groups)
            self.bindings.bind(weight, 1, outputs if transposed else inputs, groups)
        self.bindings.bind(weight, 0, inputs if transposed else outputs)
        self._bind(outputs, bias)
        pooled = isinstance(input, Channels) and input.pooled and not transposed
        pointwise = weight[0, 0].numel() == 1 and padding in (0, (0,) * (weight.dim() - 2))
        return Channels(outputs, axis, weight.dim(), pooled=pooled and pointwise)

    def embedding(self, input: Any, weight: Any, *_: Any, **__: Any) -> Channels:
        if not isinstance(weight, torch.Tensor) or isinstance(input, Channels):
            raise Unknown
        outputs, rows = fresh(weight.shape[1]), fresh(weight.shape[0])
        _spaces.pin(rows, "they are an embedding's rows")
        self.bindings.bind(weight, 0, rows)
        self.bindings.bind(weight, 1, outputs)
        return Channels(outputs, -1)

    def _per_channel(self, x: Any, *vectors: Any) -> Channels:
        """For layers whose channels are dimension 1."""
        if not isinstance(x, Channels) or x.rank is None or x.axis != 1 - x.rank:
            raise Unknown
        for vector in vectors:
            if vector is not None:
                if not isinstance(vector, torch.Tensor):
                    raise Unknown
                self._bind(self.read(x, x.axis, vector.numel()), vector)
        return x

    def batch_norm(
        self,
        input: Any,
        running_mean: Any = None,
        running_var: Any = None,
        weight: Any = None,
        bias: Any = None,
        *_: Any,
        **__: Any,
    ) -> Channels:
        return self._per_channel(input, running_mean, running_var, weight, bias)

    def group_norm(
        self, input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 0
    ) -> Channels:
        x = self._per_channel(input, weight, bias)
        if x.flattened or not isinstance(num_groups, int) or width(x.layout) % num_groups:
            raise Unknown
        if num_groups != width(x.layout):
            _spaces.split_into_groups(x.layout, num_groups)
        return x

    def prelu(self, input: Any, weight: Any) -> Any:
        if isinstance(weight, torch.Tensor) and weight.numel() == 1:
            return self.unchanged(input)
        return self._per_channel(input, weight)

    def layer_norm(
        self, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 0
    ) -> Channels:
        if not isinstance(input, Channels):
            raise Unknown
        # In rms_norm's arguments, this is the epsilon.
        self.pointwise(input, weight, None if isinstance(bias, float) else bias)
        return input

    def pointwise(self, *args: Any, **kwargs: Any) -> Any:
        operands = [*args, *kwargs.values()]
        followed = [x for x in operands if isinstance(x, Channels)]
        if not followed:
            if any(isinstance(x, (torch.Tensor, list, tuple)) for x in operands):
                raise Unknown
            untraced = (x for x in operands if isinstance(x, Opaque) and not isinstance(x, Number))
            return next(untraced, Number())
        first = max(followed, key=lambda x: width(x.layout))
        rank, pooled = first.rank, first.pooled
        for x in operands:
            if isinstance(x, Channels):
                if x.axis != first.axis or x.flattened != first.flattened:
                    raise Unknown
                # A single channel is broadcast, as a mean or a gate is.
                if width(x.layout) > 1 or x.flattened:
                    _spaces.unify(first.layout, x.layout)
                rank = None if rank is None or x.rank is None else max(rank, x.rank)
                pooled = pooled and x.pooled
            elif isinstance(x, torch.Tensor):
                self._broadcast(x, first)
                rank = rank and max(rank, x.dim())
                pooled = pooled and x.numel() == width(first.layout)
            elif isinstance(x, (list, tuple)) or (
                isinstance(x, Opaque) and not isinstance(x, Number)
            ):
                raise Unknown
        return replace(first, rank=rank, pooled=pooled)

    def _broadcast(self, tensor: torch.Tensor, x: Channels) -> None:
        dim = tensor.dim() + x.axis
        if dim >= 0 and tensor.shape[dim] > 1:
            if x.flattened or width(x.layout) == 1:
                raise Unknown
            self.bindings.bind(tensor, dim, x.layout)
        self.bindings.fix_except(tensor, dim)

    @staticmethod
    def unchanged(input: Any, *args: Any, **kwargs: Any) -> Channels:
        others = [*args, *kwargs.values()]
        if not isinstance(input, Channels) or any(
            isinstance(x, (Channels, torch.Tensor)) for x in others
        ):
            raise Unknown
        return input

    def cast(self, input: Any, *args: Any, **kwargs: Any) -> Channels:
        if not args and not kwargs:
            raise Unknown
        return self.unchanged(input)

    def _spatial(self, x: Any, dims: int) -> Channels:
        if not isinstance(x, Channels) or x.axis >= -dims:
            raise Unknown
        return replace(x, pooled=False)

    def _pool(self, dims: int, adaptive: bool) -> Callable[..., Channels]:
        def rule(input: Any, *args: Any, return_indices: bool = False, **kwargs: Any) -> Channels:
            if return_indices:
                raise Unknown
            size = args[0] if args else kwargs.get("output_size")
            ones = size == 1 or (isinstance(size, Sequence) and all(s == 1 for s in size))
            x = self._spatial(input, dims)
            return replace(x, pooled=adaptive and ones and x.axis == -dims - 1)

        return rule

    def interpolate(self, input: Any, *_: Any, **__: Any) -> Channels:
        return replace(self._per_channel(input), pooled=False)

    def pad(self, input: Any, pad: Any, *_: Any, **__: Any) -> Channels:
        if not isinstance(pad, Sequence):
            raise Unknown
        return self._spatial(input, len(pad) // 2)

    def reduce(self, input: Any, dim: Any = None, keepdim: Any = False, **kwargs: Any) -> Channels:
        x = self.unchanged(input)
        dims = {x.from_end(d) for d in (dim if isinstance(dim, Sequence) else [dim])}
        if not dims or not isinstance(keepdim, bool) or set(kwargs) - {"dtype"}:
            raise Unknown
        if x.axis in dims:
            if not keepdim or x.flattened:
                raise Unknown
            return replace(x, layout=fresh(1))
        after = sum(d > x.axis for d in dims)
        x = replace(x, pooled=x.pooled or after == -1 - x.axis)
        return x if keepdim else replace(x, axis=x.axis + after, rank=x.rank and x.rank - len(dims))

    def concatenate(self, tensors: Any, dim: Any = 0) -> Any:
        if not isinstance(tensors, Sequence) or not tensors:
            raise Unknown
        first = tensors[0]
        if not all(isinstance(x, Channels) and x.axis == first.axis for x in tensors) or any(
            x.flattened for x in tensors
        ):
            raise Unknown
        if first.from_end(dim) != first.axis:
            return replace(self.pointwise(*tensors), pooled=False)
        return replace(first, layout=sum((x.layout for x in tensors), ()))

    def chunk(self, input: Any, chunks: Any, dim: Any = 0) -> tuple[Channels, ...]:
        x = self.unchanged(input)
        sizes = {width((part,)) for part in x.layout}
        if x.from_end(dim) != x.axis or x.flattened or len(x.layout) != chunks or len(sizes) > 1:
            raise Unknown
        return tuple(replace(x, layout=(part,)) for part in x.layout)

    def flatten(self, input: Any, start_dim: Any = 0, end_dim: Any = -1) -> Channels:
        x = self.unchanged(input)
        start, end = x.from_end(start_dim), x.from_end(end_dim)
        merged = end - start
        rank = x.rank and x.rank - merged
        if start == end or end < x.axis:
            return replace(x, rank=rank)
        if start > x.axis:
            return replace(x, axis=x.axis + merged, rank=rank)
        if start != x.axis or end != -1:
            raise Unknown
        return Channels(x.layout, -1, rank, flattened=not x.pooled)

    def reshape(self, input: Any, *shape: Any) -> Channels:
        """Only the spellings of flatten(1), and of its inverse for a gate: view(n, c, 1, 1)."""
        x = self.unchanged(input)
        shape = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        flat = self.flatten(self._per_channel(x), 1)
        if len(shape) < 2 or any(size != 1 for size in shape[2:]):
            raise Unknown
        by_batch = isinstance(shape[0], BatchSize) and shape[0].of is x
        one_size = isinstance(shape[0], (int, Number))
        by_width = one_size and not flat.flattened and shape[1] == width(x.layout)
        if not (by_batch or by_width) or (len(shape) > 2 and flat.flattened):
            raise Unknown
        return replace(flat, axis=1 - len(shape), rank=len(shape), pooled=not flat.flattened)

    def permute(self, input: Any, *dims: Any) -> Channels:
        x = self.unchanged(input)
        dims = tuple(dims[0]) if len(dims) == 1 and isinstance(dims[0], Sequence) else dims
        x = replace(x, rank=len(dims))
        order = [x.from_end(dim) for dim in dims]
        if x.flattened or x.axis not in order:
            raise Unknown
        return replace(x, axis=order.index(x.axis) - len(dims), pooled=False)

    def transpose(self, input: Any, dim0: Any, dim1: Any) -> Channels:
        x = self.unchanged(input)
        a, b = x.from_end(dim0), x.from_end(dim1)
        if x.flattened:
            raise Unknown
        return replace(x, axis={a: b, b: a}.get(x.axis, x.axis), pooled=False)

    def unsqueeze(self, input: Any, dim: Any) -> Channels:
        x = self.unchanged(input)
        grown = replace(x, rank=x.rank and x.rank + 1)
        if x.flattened:
            raise Unknown
        return replace(grown, axis=x.axis - 1) if grown.from_end(dim) >= x.axis else grown

    def index(self, input: Any, key: Any) -> Any:
        if isinstance(input, Shape) and (x := input.of) is not None and isinstance(key, int):
            if not x.flattened and key in (x.axis, x.rank and x.rank + x.axis):
                return width(x.layout)
            return BatchSize(of=x) if key == 0 else Number()
        if isinstance(input, Number):
            return Number()
        if isinstance(input, Opaque) and isinstance(key, (int, str)):
            return input
        if isinstance(input, tuple) and isinstance(key, int) and -len(input) <= key < len(input):
            return input[key]
        raise Unknown
