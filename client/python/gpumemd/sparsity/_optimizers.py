"""Keeps an optimizer's steps, and its state, in line with the masks."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpumemd import _shards, _torch
from gpumemd.errors import Error
from gpumemd.sparsity import _layers, _masks

# Each optimizer's own hooks keep its Masking alive.
_maskings: "weakref.WeakKeyDictionary[Any, weakref.ref[Masking]]" = weakref.WeakKeyDictionary()
# For the others, the result of _extent when they were last found to train no masked weight.
_unmasked: "weakref.WeakKeyDictionary[Any, tuple[int, int]]" = weakref.WeakKeyDictionary()
_given: "weakref.WeakSet[Any]" = weakref.WeakSet()  # To init_optimizer_for_pruning.


def trained_by(optimizer: Any) -> set[torch.Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def runs_hooks(optimizer: Any) -> bool:
    """False for a wrapper that leaves its steps and its state to the optimizer inside it."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and "param_groups" in vars(optimizer)


def is_masked(optimizer: Any) -> bool:
    return optimizer in _maskings


def masking_of(optimizer: Any) -> "Masking":
    """Makes it at the first call."""
    if optimizer not in _maskings or (masking := _maskings[optimizer]()) is None:
        masking = Masking(optimizer)
        _maskings[optimizer] = weakref.ref(masking)
    return masking


def note_given(optimizer: Any) -> None:
    _given.add(optimizer)


def given_weights() -> set[int]:
    """During backward, the ids of the weights whose optimizers the script has given to ASP.

    An optimizer may lose its weights, as DeepSpeed replaces them by copies.
    """
    return _given_weights(torch._C._current_graph_task_id())


@functools.lru_cache(1)
def _given_weights(_backward: int) -> set[int]:
    """It runs again for each reentrant checkpoint, so it must not hash tensors, which is slow."""
    groups = (group["params"] for optimizer in _given for group in optimizer.param_groups)
    return set(map(id, itertools.chain.from_iterable(groups)))


def steps_on(weight: torch.Tensor) -> int:
    """How many steps the living optimizers that keep its mask have taken."""
    return sum(masking.steps for masking in _living_maskings() if masking.covers(weight))


def keeps_mask_of(weight: torch.Tensor) -> bool:
    """Whether a living optimizer does."""
    return any(masking.covers(weight) for masking in _living_maskings())


def _living_maskings() -> Iterator["Masking"]:
    return filter(None, (reference() for reference in _maskings.values()))


def masked_optimizers(model: nn.Module) -> list[Any]:
    """Those that train the model and have a Masking, oldest first."""
    return [each for each in _maskings if not trained_by(each).isdisjoint(model.parameters())]


@functools.cache
def watch_all_optimizers() -> None:
    """From now on, any optimizer that steps a masked weight keeps its mask."""
    register_optimizer_step_pre_hook(_before_any_step)


@_torch.not_compiled
def _before_any_step(optimizer: Any, _args: object, _kwargs: object) -> None:
    # PyTorch runs the optimizer's own hooks next, and so those that this adds.
    if optimizer not in _maskings and _unmasked.get(optimizer) != (extent := _extent(optimizer)):
        if _masked_weights(optimizer):
            masking_of(optimizer)
        else:
            _unmasked[optimizer] = extent


def _extent(optimizer: Any) -> tuple[int, int]:
    """Changes whenever the optimizer may have come to train other masked weights."""
    return _layers.generation, sum(len(group["params"]) for group in optimizer.param_groups)


def _masked_weights(optimizer: Any) -> dict[torch.Tensor, tuple[nn.Module, str]]:
    """In the optimizer's order, each with a module that has it, and its mask's name there."""
    modules = _layers.masked_modules()
    places = {
        weight: (module, _layers.mask_key(key))
        for module in modules
        for key, weight in module._parameters.items()
        if _layers.mask_key(key) in module._buffers
    }
    found = {}
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        flattened = getattr(parameter, "_modules", ())
        if parameter in places:
            found[parameter] = module, name = places[parameter]
            if parameter.shape == module.get_buffer(name).shape:
                continue
        elif not flattened or set(modules).isdisjoint(flattened):
            continue
        raise Error(_layers.FLATTENED)
    return found


def _same(old: torch.Tensor | None, new: torch.Tensor) -> bool:
    return old is not None and old.device == new.device and torch.equal(old, new)


def _state_of(optimizer: Any, weight: torch.Tensor) -> Iterator[tuple[str, Any]]:
    """Without the fused steps' packed mask, which `set_masks` replaces."""
    for key, value in optimizer.state.get(weight, {}).items():
        if key != "mask" or not hasattr(optimizer, "set_masks"):
            yield key, value


def _follows(state: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether it has the weight's shape, or is reduced along some dimensions, as Adafactor's."""
    return state.dim() == weight.dim() and all(
        size in (1, whole) for size, whole in zip(state.shape, weight.shape, strict=True)
    )


def can_edit_state(optimizer: Any, weight: torch.Tensor) -> bool:
    """Whether `edit_state` reaches all that the optimizer remembers about each element."""
    if hasattr(optimizer, "edit_state"):
        return True
    if isinstance(optimizer, torch.optim.LBFGS):
        return not any(optimizer.state.values())
    return all(
        value.numel() == 1
        or (_follows(value, weight) and value.is_floating_point() and _layers.is_real(value))
        or key == "remainder"
        if isinstance(value, torch.Tensor)
        else not isinstance(value, (list, tuple, dict))
        for key, value in _state_of(optimizer, weight)
    )


def edit_state(
    optimizer: Any, weight: torch.Tensor, edit: Callable[[str, torch.Tensor], None]
) -> None:
    """Lets `edit` change a weight's master and moments in place, before the weight itself is."""
    if hasattr(optimizer, "edit_state"):
        optimizer.edit_state(weight, edit)
        return
    for key, value in _state_of(optimizer, weight):
        if isinstance(value, torch.Tensor) and _follows(value, weight):
            edit(key, value)


class Masking:
    """Hooks an optimizer's step, and follows the masks of its weights however they change.

    A fused optimizer is handed the masks. Any other has its gradients masked before the step, and
    its weights after.
    """

    def __init__(self, optimizer: Any) -> None:
        self._fused = hasattr(optimizer, "set_masks")
        self._packed: dict[torch.Tensor, torch.Tensor] = {}
        self._extent: tuple[int, int] | None = None
        # These keep the modules for as long as the optimizer may step their weights.
        self._places: dict[torch.Tensor, tuple[nn.Module, str]] = {}
        self._seen: dict[torch.Tensor, tuple[Any, ...]] = {}
        # For each place, its weight and that weight's version after the last step.
        self._written: dict[tuple[nn.Module, str], tuple[torch.Tensor, int]] = {}
        self.steps = 0
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_load_state_dict_post_hook(self._after_load)
        optimizer.register_step_post_hook(self._after_step)

    def covers(self, weight: torch.Tensor) -> bool:
        return weight in self._places

    def wrote_last(self, place: tuple[nn.Module, str]) -> bool:
        weight, version = self._written.get(place, (None, 0))
        return weight is not None and weight._version == version

    def _mask_of(self, weight: torch.Tensor) -> torch.Tensor:
        module, name = self._places[weight]
        return _shards.local(module._buffers[name])

    @torch.no_grad()
    def synchronize(self, optimizer: Any) -> None:
        """Takes up the masks that changed: by pruning, a checkpoint or a move."""
        if self._extent != (extent := _extent(optimizer)):
            self._places, self._extent = _masked_weights(optimizer), extent
            self._packed = {w: mask for w, mask in self._packed.items() if w in self._places}
            self._written = {}
            for module, name in self._places.values():
                vars(module)[_layers.ENROLMENT].maskings[name] = weakref.ref(self)
        changed: dict[torch.Tensor, torch.Tensor | None] = {}
        seen = {}
        for weight in self._places:
            mask = self._mask_of(weight)
            seen[weight] = id(mask), mask._version, mask.data_ptr(), weight.data_ptr()
            if seen[weight] == self._seen.get(weight):
                continue
            old = self._packed.get(weight)
            if not mask.all():
                new = _masks.pack(_layers.own_part(mask, weight), _shards.local(weight))
                if not _same(old, new):
                    changed[weight] = new
                self._packed[weight] = new
            elif old is not None:
                changed[weight] = None
                del self._packed[weight]
        if not self._fused:
            self._clear_state(optimizer, [w for w, mask in changed.items() if mask is not None])
        elif changed:
            optimizer.set_masks(changed)
        self._seen = seen

    def _clear_state(self, optimizer: Any, weights: list[torch.Tensor]) -> None:
        self._apply(
            (weight, value)
            for weight in weights
            for _, value in _state_of(optimizer, weight)
            if isinstance(value, torch.Tensor) and value.shape == weight.shape
        )

    def _apply(self, pairs: Iterator[tuple[torch.Tensor, torch.Tensor | None]]) -> None:
        """Masks tensors that have the shapes of their weights."""
        alike = []
        for weight, whole in pairs:
            if whole is None:
                continue
            tensor, shard = _shards.local(whole), _shards.local(weight)
            # Quantized state has no floats to zero; masking the weights makes up for that.
            if not tensor.is_floating_point() or not _layers.is_real(tensor):
                continue
            if tensor.stride() == shard.stride() and tensor.device == shard.device:
                alike.append((tensor, self._packed[weight]))
            else:
                tensor.masked_fill_(
                    ~_layers.own_part(self._mask_of(weight), weight).to(tensor.device), 0
                )
        _masks.apply_masks(alike)

    def _mask_gradients(self) -> None:
        self._apply((weight, weight.grad) for weight in self._packed)

    def _before_step(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self.synchronize(optimizer)
        self.steps += 1
        if self._fused:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._mask_gradients()
            return None

        def masked() -> Any:
            loss = closure()
            self._mask_gradients()
            return loss

        if len(args) > 1:
            return (args[0], masked, *args[2:]), kwargs
        return args, {**kwargs, "closure": masked}

    def _after_load(self, _optimizer: Any) -> None:
        """The loaded state may be a dense run's, so the next step hands the masks over again."""
        self._seen, self._packed = {}, {}

    def _after_step(self, *_: Any) -> None:
        if not self._fused:
            _masks.apply_masks((_shards.local(w), mask) for w, mask in self._packed.items())
        self._written = {place: (weight, weight._version) for weight, place in self._places.items()}
