"""Module hooks that zero a layer's pruned weights before anything reads them.

An update that needs no gradient, such as a moving average or the load of a dense checkpoint, can
write through `.data`, which nothing reports. So a forward pass applies the masks again, unless it
trains and an optimizer has just applied them. `state_dict` always does.

A pickled model refers to these functions by name. Loading it therefore imports gpumemd.sparsity,
which guards the model in that process too. Do not rename or move them.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any, cast

import torch
from torch import nn

from gpumemd import _shards, _shared
from gpumemd.errors import Error
from gpumemd.sparsity import _layers, _optimizers

# Of each hook in a module's tables. PyTorch numbers hooks from 0 in every process, so a number from
# it could be given out again, and our hook replaced, where the model is unpickled.
_KEY = -1
# By the size of an element.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _masked_weights(module: nn.Module) -> list[tuple[str, nn.Parameter, torch.Tensor]]:
    """Returns the key, weight and mask of each of the module's own parameters that has a mask."""
    found = []
    for key, weight in module._parameters.items():
        mask = module._buffers.get(_layers.mask_key(key))
        if mask is not None and isinstance(weight, nn.Parameter) and weight.shape == mask.shape:
            found.append((key, weight, mask))
    return found


def zero_pruned(module: nn.Module, only: Collection[int] = ()) -> None:
    """Applies the module's own masks in place, without waiting for the GPU.

    The weights keep their versions, so a backward pass that has saved them still runs. If `only`
    has ids, other weights are left alone.
    """
    if torch._C._is_tracing():  # TorchScript's trace would record the write.
        return
    for _, weight, mask in _masked_weights(module):
        if only and id(weight) not in only:
            continue
        # The transforms of torch.func forbid a write to a tensor from outside their function.
        with torch._C._DisableFuncTorch(), torch.inference_mode(weight.is_inference()):
            values = _shards.local(weight)
            if _is_plain(values) and not (
                values.is_meta or mask.is_meta or _shared.source_of(values)
            ):
                kept = _layers.own_part(mask, weight).to(values.device, torch.bool)
                # Unlike masked_fill_, a product of the bits takes one launch, and any dtype.
                values.data.view(_INTEGERS[values.element_size()]).mul_(kept.view(torch.int8))


def zero_unless_stepped(module: nn.Module, trains: bool) -> None:
    """A training pass can rely on masks that an optimizer has just applied.

    A parameter that stands in for the module's, as under `functional_call`, belongs to the caller.
    """
    enrolment = vars(module).get(_layers.ENROLMENT)
    if enrolment is not None and not (trains and enrolment.is_as_stepped()):
        zero_pruned(module, enrolment.weight_ids)


def _is_plain(values: torch.Tensor) -> bool:
    """False for a weight in a quantized or sparse format, which was made from the pruned one."""
    return _layers.is_real(values) and values.layout == torch.strided and not values.is_quantized


def _layers_read_by(module: nn.Module) -> list[nn.Module]:
    """Returns the module, and its children that have never run a forward pass of their own.

    MultiheadAttention, for one, reads the weight of its `out_proj` and never calls that layer.
    """
    layers = [module]
    for child in module._modules.values():
        if child is None:
            continue
        enrolment = child.__dict__.get(_layers.ENROLMENT)
        if enrolment is not None and not enrolment.was_called:
            layers.append(child)
    return layers


def before_forward(module: nn.Module, _args: object) -> None:
    trains = module.training and torch.is_grad_enabled()
    if torch.compiler.is_compiling():
        if not trains and _KEY in module._forward_hooks:  # Fusing layers moves single hooks.
            _change_temporarily(_substitute_masked_copies, module)
        return
    # Another hook may wait for the weight to be gathered, and a write must not overtake that.
    if _KEY in (hooks := module._forward_pre_hooks):
        cast(OrderedDict[int, Any], hooks).move_to_end(_KEY)
    for layer in _layers_read_by(module):
        zero_unless_stepped(layer, trains)
    if (enrolment := vars(module).get(_layers.ENROLMENT)) is not None:
        enrolment.was_called = True
        if trains:
            _require_maskable(module, enrolment.maskings)
    elif trains and _KEY not in hooks:
        _require_mask_inherited(module)


def _require_mask_inherited(module: nn.Module) -> None:
    """For a module that has taken a pruned layer's place and its hooks, but not its buffers."""
    weight = module._parameters.get("weight")
    if weight is not None and weight.requires_grad and not _optimizers.keeps_mask_of(weight):
        raise Error(
            f"a {type(module).__name__} has replaced a pruned layer, as in prepare_qat, and would "
            "train dense without its mask; prune the model after that conversion"
        )


def _require_maskable(module: nn.Module, mask_names: Collection[str]) -> None:
    """Refuses to train a weight that has left its mask behind."""
    if "_is_fsdp_managed_module" in vars(module) and len(mask_names) > len(_masked_weights(module)):
        raise Error(_layers.FLATTENED)
    for name in mask_names:
        key = _layers.weight_key(name)
        # DataParallel's replicas have their weights as plain attributes.
        if key in module._parameters or "_is_replica" in vars(module):
            continue
        if (mask := module._buffers.get(name)) is not None and not mask.all():
            raise Error(
                f"{type(module).__name__}.{key} is now computed, as by weight_norm or another "
                "parametrization, so ASP cannot keep it pruned; remove the parametrization, or "
                "add it before pruning, which leaves that layer dense"
            )


def _change_temporarily(change: Callable[[nn.Module], None], module: nn.Module) -> None:
    """The compiler forbids changes inside `checkpoint` or `cond`, even if they are undone there."""
    allow = None
    if torch.compiler.is_dynamo_compiling():  # PyTorch 2.5 lacks the function.
        name = "_disable_side_effect_safety_checks_for_current_subtracer"
        allow = getattr(torch._dynamo.utils, name, None)
    if allow is None:
        change(module)
    else:
        allow(change, module)


def _substitute_masked_copies(module: nn.Module) -> None:
    """Compiled code cannot write to a weight without changing its version, so it reads a copy."""
    originals = []
    for layer in _layers_read_by(module):
        for key, weight, mask in _masked_weights(layer):
            # `where` lacks sharded, quantized, sparse and 8-bit weights, but takes export's fakes.
            is_wrapper = hasattr(type(weight), "__tensor_flatten__")
            if not is_wrapper and weight.layout == torch.strided and weight.element_size() > 1:
                originals.append((layer, key, weight))
                layer._parameters[key] = weight.where(mask.bool(), 0)  # type: ignore[assignment, unused-ignore]
    if originals:
        getattr(module, _layers.ORIGINALS).extend(originals)


def after_forward(module: nn.Module, _args: object, _output: object) -> None:
    if getattr(module, _layers.ORIGINALS, None):  # Quantization copies only the hooks.
        _change_temporarily(_restore_originals, module)


def _restore_originals(module: nn.Module) -> None:
    originals = getattr(module, _layers.ORIGINALS)
    while originals:
        layer, key, weight = originals.pop()
        layer._parameters[key] = weight


def before_state_dict(module: nn.Module, *_: object) -> None:
    zero_pruned(module)


@torch.no_grad()
def after_load(module: nn.Module, _incompatible_keys: object) -> None:
    """Makes a dense checkpoint's values the ones that `restore_pruned_weights` brings back.

    The weights are masked only when they are read, since their masks may be in the next file.
    """
    for key, weight, mask in _masked_weights(module):
        stash = module._buffers.get(_layers.stash_key(key))
        if stash is not None and _is_plain(weight) and not (weight.is_meta or mask.is_meta):
            loaded = weight.to(stash)
            stash.copy_(stash.where(mask.to(stash.device, torch.bool) | (loaded == 0), loaded))


PICKLED = (before_forward, after_forward, before_state_dict, after_load)


def is_ours(hook: object) -> bool:
    return hook is before_forward or hook is after_forward


def add_to_reader(module: nn.Module) -> None:
    """Hooks the forward pass of a module that has masks, or whose children have."""
    if _KEY not in module._forward_pre_hooks:
        vars(module).setdefault(_layers.ORIGINALS, [])
        module._forward_pre_hooks[_KEY] = before_forward
        module._forward_hooks[_KEY] = after_forward
        module._forward_hooks_always_called[_KEY] = True
        cast(OrderedDict[int, Any], module._forward_hooks).move_to_end(_KEY, last=False)


def add_to_layer(module: nn.Module) -> None:
    """Hooks a module that has masks."""
    # A SparseLinear applies its masks itself, and only after a write.
    if not _layers.is_stand_in(module):
        add_to_reader(module)
    module._state_dict_pre_hooks[_KEY] = before_state_dict
    module._load_state_dict_post_hooks[_KEY] = after_load


@contextlib.contextmanager
def removed_from(model: nn.Module) -> Iterator[None]:
    """Applies the masks, and takes the forward hooks off the model for the length of the block."""
    tables = []
    for module in model.modules():
        if _layers.ENROLMENT in vars(module):
            zero_pruned(module)
        # Quantizing or fusing a layer gives its hooks to another module, under other keys.
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            if any(map(is_ours, (hooks := vars(module).get(name, {})).values())):
                tables.append((hooks, dict(hooks)))
    try:
        for hooks, before in tables:
            for key in [key for key, hook in before.items() if is_ours(hook)]:
                del hooks[key]
        yield
    finally:
        for hooks, before in tables:
            others = {key: hooks.pop(key) for key in list(hooks)}
            hooks.update({k: hook for k, hook in before.items() if is_ours(hook) or k in others})
            hooks.update(others)
