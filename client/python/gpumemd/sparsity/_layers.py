"""Which of a model's weights are pruned, and where their masks are kept."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gpumemd import _shards, _torch
from gpumemd.errors import InvalidArgumentError
from gpumemd.sparsity import _calls
from gpumemd.sparsity._report import LayerReport, Report

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
ATTENTION_INPUTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
# Attributes that ASP gives to modules. The second lists the weights that compiled code has replaced
# by masked copies, until the module's forward pass ends.
ENROLMENT, ORIGINALS = "_gpumemd_masks", "_gpumemd_originals"
FLATTENED = (
    "a weight no longer has the shape of its ASP mask, as under FullyShardedDataParallel, so it "
    "would train dense; shard the model with fully_shard, or prune after resizing"
)


def transposed_linear(kind: type) -> type | None:
    """Hugging Face's Conv1D, whose weight is [inputs, outputs], if `kind` derives from it."""
    for base in kind.__mro__:
        if base.__name__ == "Conv1D" and base.__module__.startswith("transformers."):
            return base
    return None


def input_dim(module: nn.Module) -> int:
    """Of its weight. A SparseLinear has that of the layer that it stands in for."""
    return 0 if transposed_linear(type(vars(module).get("_stands_for", module))) else 1


def is_stand_in(module: nn.Module) -> bool:
    """Whether it is a SparseLinear."""
    return "_stands_for" in vars(module)


def is_real(tensor: torch.Tensor) -> bool:
    """False for a subclass that handles its own operators, whose memory may not be its values."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def own_part(mask: torch.Tensor, weight: Any) -> torch.Tensor:
    """Returns the part of a mask that covers this rank's shard of the weight."""
    if not _shards.is_sharded(weight):
        return mask
    # Tensor parallelism makes a module's buffers replicated DTensors.
    return _shards.local(_shards.split_like(_shards.local(mask).to(weight.device), weight))


def mask_key(key: str) -> str:
    """Apex's name for the buffer."""
    return f"__{key}_mma_mask"


def weight_key(mask_name: str) -> str:
    return mask_name.removeprefix("__").removesuffix("_mma_mask")


def is_mask(key: str) -> bool:
    return key.startswith("__") and key.endswith("_mma_mask")


def stash_key(key: str) -> str:
    return f"__{key}_mma_pruned_p"


def is_pruning_buffer(key: str) -> bool:
    return is_mask(key) or (key.startswith("__") and key.endswith("_mma_pruned_p"))


def qualified(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's wrapper and the data-parallel ones."""
    while True:
        children = dict(model.named_children())
        wraps = type(model).__module__.startswith(("torch.", "gpumemd.")) and not isinstance(
            model, (nn.Sequential, nn.ModuleDict)
        )
        if not wraps or list(children) not in (["module"], ["_orig_mod"]):
            return model
        (model,) = children.values()


# The modules that have masks, and a count of the changes to that set.
_masked: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
generation = 0


class _Enrolment:
    """An attribute of each module that has masks, by which a deep copy of it is known too.

    A parametrized module is copied without a call of `__setstate__`.
    """

    def __init__(self, module: nn.Module) -> None:
        global generation  # noqa: PLW0603
        generation += 1
        _masked.add(module)
        self._module = weakref.ref(module)
        # Whether the module's own forward pass applies its masks, so that its parent need not.
        self.was_called = is_stand_in(module)
        # Ids, since swap_tensors refuses a tensor with a weak reference. Empty for a copy that is
        # still being made.
        self.weight_ids = set(map(id, vars(module).get("_parameters", {}).values()))
        # For each mask's name, the Masking of an optimizer that steps its weight, if there is one.
        # A weight cannot be the key, since FSDP2 has another tensor there during a forward pass.
        self.maskings: dict[str, Callable[[], Any]] = {
            name: lambda: None for name in vars(module).get("_buffers", ()) if is_mask(name)
        }

    def is_as_stepped(self) -> bool:
        """Whether optimizers made the last writes to the masked weights that PyTorch counted."""
        module = self._module()
        for name, reference in self.maskings.items():
            if (masking := reference()) is None or not masking.wrote_last((module, name)):
                return False
        return bool(self.maskings)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Enrolment | None":
        copied = memo.get(id(self._module()))
        return None if copied is None else _Enrolment(copied)

    def __reduce__(self) -> Any:
        # Unpickling enrols the module again. torch.load accepts this placeholder by default.
        return OrderedDict, ()


def enrol(module: nn.Module) -> None:
    """For a module that has masks, and may have new weights."""
    vars(module)[ENROLMENT] = _Enrolment(module)


def masked_modules() -> list[nn.Module]:
    return list(_masked)


@dataclass
class Layer:
    """A weight to prune. Its buffers are the truth, since a checkpoint may replace them."""

    name: str
    dim: int
    # Each module that has the weight, and its key there. Weak, so that models can be collected.
    owners: list[tuple["weakref.ref[nn.Module]", str]]

    def places(self) -> Iterator[tuple[nn.Module, str]]:
        for reference, key in self.owners:
            if (module := reference()) is not None:
                yield module, key

    def exists(self) -> bool:
        return any(self.places())

    @property
    def weight(self) -> torch.Tensor:
        module, key = next(self.places())
        weight: torch.Tensor = getattr(module, key)
        return weight

    @property
    def masks(self) -> list[torch.Tensor]:
        return [getattr(module, mask_key(key)) for module, key in self.places()]

    @property
    def stashes(self) -> list[torch.Tensor]:
        """The pruned values; none without `allow_recompute_mask`."""
        found = (module._buffers.get(stash_key(key)) for module, key in self.places())
        return [stash for stash in found if stash is not None]

    def is_pruned(self) -> bool:
        return not self.masks[0].all()

    def add_buffers(self, recompute: bool) -> None:
        mask = torch.ones_like(self.weight, dtype=torch.bool)
        stash = torch.zeros_like(self.weight, device="cpu") if recompute else None
        for module, key in self.places():
            # A copy of a pruned model has its buffers already.
            if mask_key(key) not in module._buffers:
                module.register_buffer(mask_key(key), mask)
            if stash is not None and stash_key(key) not in module._buffers:
                if self.is_pruned():
                    raise InvalidArgumentError(
                        f"{self.name!r} is pruned and its dense values are gone; leave "
                        "allow_recompute_mask off, or start from the dense model"
                    )
                module.register_buffer(stash_key(key), stash)


def _known_keys(kind: type, custom: Mapping[type, Iterable[str]]) -> tuple[str, ...]:
    for base in kind.__mro__:
        if base in custom:
            return tuple(custom[base])
    if issubclass(kind, nn.MultiheadAttention):
        return ATTENTION_INPUTS
    if issubclass(kind, (nn.Linear, *CONVOLUTIONS)) or transposed_linear(kind):
        return ("weight",)
    return ()


def _why_unfit(weight: torch.Tensor, dim: int) -> str:
    if weight.dtype not in _calls.WEIGHT_DTYPES:
        return f"its dtype is {weight.dtype}"
    if not weight.requires_grad:
        return "it is frozen"
    if weight.dim() < 2 or not weight.numel():
        return "it is no matrix"
    # Apex's rule for float32 and float16, so that checkpoints have the same buffers.
    inputs, outputs = weight.shape[dim], weight.shape[1 - dim]
    if inputs % 16 or outputs % 8:
        return f"{inputs} inputs and {outputs} outputs are not multiples of 16 and 8"
    return "" if _torch.is_dense(weight) else "it has gaps in memory"


def exempt_from_broadcast(model: nn.Module) -> None:
    """DistributedDataParallel would send every mask before each forward."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        buffers = model.module.named_buffers(remove_duplicate=False)
        names = [name for name, _ in buffers if is_pruning_buffer(name.rpartition(".")[2])]
        model.parameters_to_ignore.update(names)


class Selection:
    """The user's choice of layers."""

    def __init__(
        self,
        model: nn.Module,
        whitelist: Iterable[type] | None,
        allowed: Iterable[str] | None,
        disallowed: Iterable[str],
        custom: Mapping[type, Iterable[str]],
    ) -> None:
        self._model, self._custom = model, custom
        self._types = None if whitelist is None else (*whitelist, *custom)
        for kind in self._types or ():
            if not isinstance(kind, type) or not (kind in custom or _known_keys(kind, custom)):
                raise InvalidArgumentError(
                    f"cannot tell which weights of {kind!r} to prune; name them in "
                    "custom_layer_dict"
                )
        self._modules = dict(unwrap(model).named_modules(remove_duplicate=False))
        self._allowed = None if allowed is None else self._find(allowed, "allowed_layer_names")
        self._disallowed = self._find(disallowed, "disallowed_layer_names")

    def _find(self, names: Iterable[str], option: str) -> Collection[nn.Module]:
        if isinstance(names, str):
            raise TypeError(f"{option} must be a list of names, not a str")
        known = self._modules | dict(self._model.named_modules(remove_duplicate=False))
        found = set()
        for name in names:
            if name not in known:
                raise InvalidArgumentError(
                    f"{option} has {name!r}, but no layer has that name; see model.named_modules()"
                )
            found.update(known[name].modules())
        return found

    def _why_excluded(self, module: nn.Module) -> str:
        if self._types is not None and not isinstance(module, self._types):
            return "its type is not in whitelist"
        if module in self._disallowed:
            return "it is in disallowed_layer_names"
        if self._allowed is not None and module not in self._allowed:
            return "it is not in allowed_layer_names"
        return ""

    def _candidates(self) -> Iterator[tuple[str, nn.Module, str, str]]:
        """Each weight's name, its module and key, and why that module does not want it pruned."""
        for path, module in unwrap(self._model).named_modules():
            for dotted in _known_keys(type(module), self._custom):
                inner, _, key = dotted.rpartition(".")
                name = qualified(path, dotted)
                try:
                    owner = module.get_submodule(inner)
                    weight = getattr(owner, key)
                except AttributeError:
                    raise InvalidArgumentError(
                        f"the model has no parameter {name!r}; check custom_layer_dict"
                    ) from None
                if key not in owner._parameters:
                    yield name, owner, key, "it is computed, as by weight_norm, and no parameter"
                elif weight is not None:
                    yield name, owner, key, self._why_excluded(module)

    def choose(self) -> tuple[list[Layer], Report]:
        holders: dict[torch.Tensor, list[tuple[str, nn.Module]]] = {}
        for path, module in self._modules.items():
            for weight in module.parameters(recurse=False):
                holders.setdefault(weight, []).append((path, module))
        sharing: dict[torch.Tensor, list[tuple[str, nn.Module, str, str]]] = {}
        for candidate in self._candidates():
            sharing.setdefault(getattr(candidate[1], candidate[2]), []).append(candidate)

        layers, report = [], Report()
        for weight, uses in sharing.items():
            name, first, _, _ = uses[0]
            owners = {module: key for _, module, key, _ in uses}
            reason = next((why for *_, why in uses if why), "")
            if not reason:
                _torch.require_plain(weight, repr(name))
                reason = _why_unfit(weight, input_dim(first))
            others = [path for path, module in holders.get(weight, ()) if module not in owners]
            if not reason and others and self._allowed is None:
                reason = f"it is tied to {others[0]!r}; name it in allowed_layer_names to prune it"
            if not reason and len({input_dim(module) for module in owners}) > 1:
                reason = "its layers read it in different directions"
            report.layers[name] = LayerReport(name, tuple(weight.shape), reason=reason)
            if not reason:
                places = [(weakref.ref(module), key) for module, key in owners.items()]
                layers.append(Layer(name, input_dim(first), places))
        return layers, report
