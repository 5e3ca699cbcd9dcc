"""What PyTorch's own layers do to the order of channels, in terms of _rules."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gpumemd.errors import Error
from gpumemd.sparsity import _hooks, _layers, _spaces
from gpumemd.sparsity._rules import Channels, Opaque, Rules, Unknown
from gpumemd.sparsity._spaces import fresh

Rule = Callable[..., Any]

_POINTWISE = """
    AlphaDropout CELU Dropout Dropout1d Dropout2d Dropout3d ELU GELU Hardshrink Hardsigmoid
    Hardswish Hardtanh Identity LeakyReLU LogSigmoid LogSoftmax Mish ReLU ReLU6 SELU SiLU Sigmoid
    Softmax Softplus Softshrink Softsign Tanh Tanhshrink Threshold
""".split()  # noqa: SIM905


def _pointwise(rules: Rules, _: Any, x: Any) -> Any:
    return x if isinstance(x, Opaque) else rules.unchanged(x)


def _convolution(rules: Rules, m: Any, x: Any) -> Channels:
    return rules.convolution(
        x, m.weight, m.bias, padding=m.padding, groups=m.groups, transposed=m.transposed
    )


def _batch_norm(rules: Rules, m: Any, x: Any) -> Channels:
    if isinstance(x, Channels) and x.rank is None and x.axis == -1 and is_flat_norm(m):
        if m.num_features != _spaces.width(x.layout):
            raise Unknown
        x = replace(x, rank=2)
        rules.assumed_flat.add(m)
    return rules.batch_norm(x, m.running_mean, m.running_var, m.weight, m.bias)


def is_flat_norm(module: nn.Module) -> bool:
    """Whether it takes [N, C] as well as [N, C, L]."""
    return not isinstance(module, (nn.BatchNorm2d, nn.BatchNorm3d)) and isinstance(
        module, nn.modules.batchnorm._BatchNorm
    )


def _attention(
    rules: Rules, m: Any, query: Any, key: Any, value: Any, *args: Any, **kw: Any
) -> Any:
    """Channels of the values may move within their head, since nothing else reads them."""
    if any(isinstance(x, (Channels, torch.Tensor)) for x in (*args, *kw.values())):
        raise Unknown
    if not rule_for(m.out_proj):
        raise Unknown
    bind, size = rules.bindings.bind, m.embed_dim
    matched, values = fresh(size), fresh(size)
    _spaces.pin(matched, "they are queries and keys")
    _spaces.split_into_groups(values, m.num_heads)
    packed = matched + matched + values
    if m.in_proj_weight is not None:
        bind(m.in_proj_weight, 0, packed)
        weights = [m.in_proj_weight] * 3
    else:
        weights = [m.q_proj_weight, m.k_proj_weight, m.v_proj_weight]
        for weight, layout in zip(weights, (matched, matched, values), strict=True):
            bind(weight, 0, layout)
    for weight, x in zip(weights, (query, key, value), strict=True):
        bind(weight, 1, rules.read(x, -1, weight.shape[1]))
    bind(m.in_proj_bias, 0, packed)
    bind(m.bias_v, 2, values)
    rank = query.rank if isinstance(query, Channels) else None
    output = rules.linear(Channels(values, -1, rank), m.out_proj.weight, m.out_proj.bias)
    return output, Opaque("they are attention weights")


def _transformer_layer(rules: Rules, m: Any, x: Any, *args: Any, **kwargs: Any) -> Channels:
    """An encoder's or a decoder's. Where its norms stand makes no difference here."""
    parts = [part for part in m.children() if part is not m.activation]
    activation = m.activation
    if isinstance(activation, nn.Module):
        plain = rule_for(activation) is _pointwise
    else:
        plain = activation in (nn.functional.relu, nn.functional.gelu, nn.functional.silu)
    if not plain or not all(map(rule_for, parts)):
        raise Unknown
    stream = Channels(rules.read(x, -1, m.linear1.in_features), -1)
    others = [*args, *kwargs.values()]
    results = [apply(rules, m.self_attn, stream, stream, stream)[0]]
    if isinstance(m, nn.TransformerDecoderLayer):
        memory = args[0] if args else kwargs.get("memory")
        others = [*args[1:], *(value for key, value in kwargs.items() if key != "memory")]
        results.append(apply(rules, m.multihead_attn, stream, memory, memory)[0])
    if any(isinstance(other, (Channels, torch.Tensor)) for other in others):
        raise Unknown
    results.append(apply(rules, m.linear2, apply(rules, m.linear1, stream)))
    for name, part in m.named_children():
        if name.startswith("norm"):
            apply(rules, part, stream)
        elif name.startswith("dropout") and rule_for(part) is not _pointwise:
            raise Unknown
    rules.pointwise(stream, *results)
    return replace(stream, rank=x.rank if isinstance(x, Channels) else None)


def _pool(name: str) -> Rule:
    def rule(rules: Rules, m: Any, x: Any) -> Any:
        indices = getattr(m, "return_indices", False)
        return rules.table[name](x, getattr(m, "output_size", None), return_indices=indices)

    return rule


def _table() -> dict[type, Rule]:
    table: dict[type, Rule] = {getattr(nn, name): _pointwise for name in _POINTWISE}
    for dims in (1, 2, 3):
        for name, rule in {
            "Conv": _convolution,
            "ConvTranspose": _convolution,
            "BatchNorm": _batch_norm,
            "InstanceNorm": _batch_norm,
            "AvgPool": _pool(f"avg_pool{dims}d"),
            "MaxPool": _pool(f"max_pool{dims}d"),
            "AdaptiveAvgPool": _pool(f"adaptive_avg_pool{dims}d"),
            "AdaptiveMaxPool": _pool(f"adaptive_max_pool{dims}d"),
            **dict.fromkeys(
                ("ConstantPad", "ReflectionPad", "ReplicationPad", "ZeroPad"),
                lambda rules, m, x: rules.pad(x, m.padding),
            ),
        }.items():
            table[getattr(nn, f"{name}{dims}d")] = rule
    return table | {
        nn.Linear: lambda rules, m, x: rules.linear(x, m.weight, m.bias),
        nn.Embedding: lambda rules, m, x: rules.embedding(x, m.weight),
        nn.SyncBatchNorm: _batch_norm,
        nn.GroupNorm: lambda rules, m, x: rules.group_norm(x, m.num_groups, m.weight, m.bias),
        nn.LayerNorm: lambda rules, m, x: rules.layer_norm(x, None, m.weight, m.bias),
        nn.RMSNorm: lambda rules, m, x: rules.layer_norm(x, None, m.weight),
        nn.PReLU: lambda rules, m, x: rules.prelu(x, m.weight),
        nn.Flatten: lambda rules, m, x: rules.flatten(x, m.start_dim, m.end_dim),
        nn.Upsample: lambda rules, m, x: rules.interpolate(x),
        nn.MultiheadAttention: _attention,
        nn.TransformerEncoderLayer: _transformer_layer,
        nn.TransformerDecoderLayer: _transformer_layer,
    }


_RULES = _table()


def is_customized(module: nn.Module) -> bool:
    """Whether hooks, or a forward set on the instance, may see or change what it computes."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return "forward" in vars(module) or any(
        hook is not check_flat_input and not _hooks.is_ours(hook) for hook in hooks
    )


def rule_for(module: nn.Module) -> Rule | None:
    """None unless the module computes exactly what a known layer does."""
    kind = type(module)
    if is_customized(module) or nn.utils.parametrize.is_parametrized(module):
        return None
    transposed: Any = _layers.transposed_linear(kind)
    if transposed is not None and kind.forward is transposed.forward:
        return lambda rules, m, x: rules.linear(x, m.weight, m.bias, dim=0)
    if kind.__module__.startswith("gpumemd.") and is_flat_norm(module):
        return None if getattr(module, "channel_last", False) else _batch_norm
    base = next((base for base in kind.__mro__ if base in _RULES), None)
    if base is None:
        return None
    # A subclass qualifies unless it replaces a method that forward might call.
    harmless = {"__init__", "__repr__", "extra_repr", "reset_parameters"}
    for derived in kind.__mro__[: kind.__mro__.index(base)]:
        for name, member in vars(derived).items():
            if name not in harmless and callable(member) and hasattr(base, name):
                return None
            if isinstance(member, property):
                return None
    return _RULES[base]


def apply(rules: Rules, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    rule = rule_for(module)
    if rule is None:
        raise Unknown
    return rule(rules, module, *args, **kwargs)


def check_flat_input(  # type: ignore[no-untyped-def]
    module,  # noqa: ANN001
    args: tuple[torch.Tensor],
) -> None:
    """A hook, which TorchScript can compile, for the one thing that is assumed and not traced."""
    if len(args) > 0 and args[0].dim() != 2:
        raise Error(
            "this batch norm was permuted as if its input were [N, C], and it is not; prune the "
            "dense model again, with `example_inputs` of this form"
        )
