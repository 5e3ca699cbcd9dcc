"""Automatic sparsity, with the functions and options of Apex's ASP."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from gpumemd import _log
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers._zero.stand_ins import ShardedGradient
from gpumemd.sparsity import (
    _analysis,
    _calls,
    _census,
    _guards,
    _hooks,
    _layers,
    _masks,
    _optimizers,
)
from gpumemd.sparsity._layers import Layer
from gpumemd.sparsity._permute import Permutation
from gpumemd.sparsity._report import LayerReport, Report
from gpumemd.sparsity._search import SearchSettings

MaskCalculator = str | Callable[[torch.Tensor], torch.Tensor]


_UNCHECKED = "there are no example_inputs to check a permutation with"


def _synchronize(model: nn.Module) -> None:
    for optimizer in _optimizers.masked_optimizers(model):
        _optimizers.masking_of(optimizer).synchronize(optimizer)


def _finish_steps(model: nn.Module) -> None:
    for optimizer in _optimizers.masked_optimizers(model):
        if hasattr(optimizer, "param_sync"):
            optimizer.param_sync()


def _magnitude(weight: torch.Tensor) -> float:
    return float(weight.abs().sum(dtype=torch.float64))


class _Pruning:
    """One model's layers and options."""

    def __init__(
        self,
        layers: list[Layer],
        report: Report,
        calculator: MaskCalculator,
        verbosity: int,
        permute: bool,
    ) -> None:
        self.layers, self._report = layers, report
        self._calculator, self._verbosity = calculator, verbosity
        self.permute = permute

    def report(self) -> Report:
        report = copy.deepcopy(self._report)
        for layer in self.layers:
            row = report.layers[layer.name]
            row.pruned = layer.is_pruned()
            row.reason = "" if row.pruned else "its mask keeps everything"
        return report

    def _mask(self, layer: Layer, weight: torch.Tensor) -> torch.Tensor:
        if isinstance(self._calculator, str):
            return _masks.create_mask(weight, self._calculator, dim=layer.dim)
        # A callable sees every weight as [outputs, inputs, ...].
        shown = weight.transpose(0, 1) if layer.dim == 0 else weight
        mask = self._calculator(shown)
        if not isinstance(mask, torch.Tensor) or mask.shape != shown.shape:
            raise InvalidArgumentError(
                f"mask_calculator must return a tensor of shape {list(shown.shape)} for "
                f"{layer.name!r}"
            )
        return (mask.transpose(0, 1) if layer.dim == 0 else mask).to(weight.device, torch.bool)

    def _restorable(self) -> list[Layer]:
        pruned = [layer for layer in self.layers if layer.is_pruned()]
        for layer in pruned:
            if not layer.stashes:
                raise Error(
                    f"{layer.name!r} is pruned and its dense values are gone; to restore or prune "
                    "again, pass allow_recompute_mask=True to init_model_for_pruning"
                )
        return pruned

    def _forget_figures(self) -> None:
        for layer in self.layers:
            self._report.layers[layer.name] = LayerReport(layer.name, tuple(layer.weight.shape))

    @torch.no_grad()
    def restore(self, model: nn.Module) -> None:
        _finish_steps(model)
        optimizers = [(o, _optimizers.trained_by(o)) for o in _optimizers.masked_optimizers(model)]
        for layer in self._restorable():
            weight = layer.weight
            dropped, values = ~layer.masks[0].to(weight.device), layer.stashes[0].to(weight)

            def revive(key: str, state: torch.Tensor, at: Any = dropped, to: Any = values) -> None:
                if key.startswith("master") and state.is_floating_point():
                    state.copy_(torch.where(at, to, state))

            for optimizer, trained in optimizers:
                if weight in trained:
                    _optimizers.edit_state(optimizer, weight, revive)
            weight.copy_(torch.where(dropped, values, weight))
            for mask in layer.masks:
                mask.fill_(True)
            for stash in layer.stashes:
                stash.zero_()
        self._forget_figures()
        _synchronize(model)

    @torch.no_grad()
    def compute(
        self, model: nn.Module, settings: SearchSettings, inputs: Any, group: Any
    ) -> Report:
        _finish_steps(model)
        if any(isinstance(p.grad, ShardedGradient) for p in model.parameters()):
            raise Error(
                "a DistributedFusedAdam holds gradients of the model as it is now; prune after the "
                "optimizer's step() or zero_grad()"
            )
        for layer in self.layers:
            _calls.require_weight(layer.weight, repr(layer.name))
            if not layer.weight.isfinite().all():
                raise InvalidArgumentError(
                    f"{layer.name!r} holds an infinity or a NaN, so nothing was pruned; go back "
                    "to a checkpoint with finite weights"
                )
        self.restore(model)
        rows = [(layer, self._report.layers[layer.name]) for layer in self.layers]
        masks = [self._mask(layer, layer.weight) for layer in self.layers]
        for (layer, row), mask in zip(rows, masks, strict=True):
            row.magnitude = _magnitude(layer.weight)
            row.kept_unpermuted = _magnitude(layer.weight * mask)
        if self.permute and inputs is None:
            for _, row in rows:
                row.permutation_note = _UNCHECKED
            if self.layers and self._verbosity >= 1:
                _log.info("channels keep their order; pass example_inputs to have them permuted")
        elif self.permute and self.layers:
            inner = _layers.unwrap(model)
            holders = _census.holders_of(inner)
            if holders.averages:
                raise Error(
                    "nothing was pruned, since an AveragedModel has a copy of this model, and "
                    "would average channels in two orders once they are permuted; make it after "
                    "pruning, or leave out example_inputs"
                )
            for optimizer in holders.optimizers:
                _optimizers.masking_of(optimizer)
            optimizers = _optimizers.masked_optimizers(inner)
            others = (other for other in ASP._prunings if other is not inner)
            declared = {tensor for other in others for tensor in _analysis.tensors_of(other)}
            with _hooks.removed_from(inner):  # A trace would take them for uses of the weights.
                permutation = Permutation(
                    inner, self.layers, optimizers, holders.shared, declared, inputs
                )
                permutation.run(settings, group, show_progress=self._verbosity >= 2)
            permutation.describe(self._report)
            for index, layer in enumerate(self.layers):
                if permutation.moved(layer.weight):
                    masks[index] = self._mask(layer, layer.weight)
        for layer, mask in zip(self.layers, masks, strict=True):
            for stash in layer.stashes:
                stash.copy_(layer.weight.masked_fill(mask, 0))
            for buffer in layer.masks:
                buffer.copy_(mask)
        _synchronize(model)
        for (layer, row), mask in zip(rows, masks, strict=True):
            row.kept = _magnitude(layer.weight * mask)
            layer.weight.masked_fill_(~mask, 0)
        report = self.report()
        if self._verbosity >= 2:
            _log.info(str(report) if self._verbosity >= 3 else report.summary())
        return report


class ASP:
    """Prunes models to 2:4, and keeps them so while they train.

    A function whose `model` is left out acts on the model that was initialised last.
    """

    _prunings: ClassVar["weakref.WeakKeyDictionary[nn.Module, _Pruning]"] = (
        weakref.WeakKeyDictionary()
    )
    _latest: ClassVar["weakref.ref[nn.Module] | None"] = None

    @classmethod
    def _find(cls, model: nn.Module | None) -> tuple[nn.Module, _Pruning]:
        if model is None and cls._latest is not None:
            model = cls._latest()
        if model is None or _layers.unwrap(model) not in cls._prunings:
            raise Error("no such model is initialised; call ASP.init_model_for_pruning first")
        pruning = cls._prunings[_layers.unwrap(model)]
        pruning.layers = [layer for layer in pruning.layers if layer.exists()]
        return model, pruning

    @classmethod
    def init_model_for_pruning(
        cls,
        model: nn.Module,
        mask_calculator: MaskCalculator = "m4n2_1d",
        verbosity: int = 3,
        whitelist: Iterable[type] | None = None,
        allowed_layer_names: Iterable[str] | None = None,
        disallowed_layer_names: Iterable[str] = (),
        allow_recompute_mask: bool = False,
        custom_layer_dict: Mapping[type, Iterable[str]] | None = None,
        allow_permutation: bool = True,
    ) -> None:
        """Chooses the layers and gives them masks that keep everything, changing no weight.

        After this the model can load a pruned checkpoint. `whitelist` defaults to every type
        that is known. `verbosity` is 1 for warnings, 2 for a summary and 3 for each layer.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        if not callable(mask_calculator):
            _masks.pattern_code(mask_calculator)
        inner = _layers.unwrap(model)
        if inner in cls._prunings:
            raise Error(
                "this model is already initialised for pruning; go on with "
                "ASP.compute_sparse_masks(model)"
            )
        layers, report = _layers.Selection(
            model,
            whitelist,
            allowed_layer_names,
            disallowed_layer_names or (),
            custom_layer_dict or {},
        ).choose()
        for layer in layers:
            layer.add_buffers(allow_recompute_mask)
            for module, _ in layer.places():
                _guards.guard(module)
        _guards.guard_parents(inner)
        _layers.exempt_from_broadcast(model)
        if not layers and verbosity >= 1:
            _log.warning(f"no layer of this model can be pruned\n{report}")
        cls._prunings[inner] = _Pruning(
            layers, report, mask_calculator, verbosity, allow_permutation
        )
        cls._latest = weakref.ref(inner)

    @classmethod
    def init_optimizer_for_pruning(cls, optimizer: torch.optim.Optimizer) -> None:
        """Applies the masks to its state now, and checks that it trains an initialised model.

        Any optimizer keeps the masks without this call too, but backward then masks the gradients.
        """
        if not hasattr(optimizer, "register_step_pre_hook"):
            raise TypeError(f"{type(optimizer).__name__} is no torch.optim.Optimizer")
        trained = _optimizers.trained_by(optimizer)
        if all(trained.isdisjoint(model.parameters()) for model in cls._prunings):
            raise Error(
                "this optimizer trains no model that is initialised for pruning; call "
                "ASP.init_model_for_pruning on its model first"
            )
        if _optimizers.runs_hooks(optimizer):
            _optimizers.masking_of(optimizer).synchronize(optimizer)
            _optimizers.note_given(optimizer)

    @classmethod
    def compute_sparse_masks(
        cls,
        model: nn.Module | None = None,
        *,
        seed: int = 0,
        effort: float = 1.0,
        seconds: float | None = None,
        example_inputs: Any = None,
        process_group: Any = None,
    ) -> Report:
        """Prunes, after permuting channels if that is allowed and there are `example_inputs`.

        Those are a tensor, a tuple or a dict. Only channels that they reach move, and a permutation
        that changes the model's output for them is undone.

        The order depends only on the weights, `seed` and `effort`, which scales the search. With
        `seconds` the search takes that long instead; under torch.distributed every rank of
        `process_group` must then call this, and takes the first rank's result.
        """
        settings = SearchSettings(seed, effort, seconds)
        if model is None and sum(not cls.is_sparsity_enabled(m) for m in cls._prunings) > 1:
            _log.warning(
                "several dense models are initialised, and this prunes only the last; pass the "
                "model to compute_sparse_masks"
            )
        model, pruning = cls._find(model)
        return pruning.compute(model, settings, example_inputs, process_group)

    @classmethod
    def prune_trained_model(
        cls, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, **options: Any
    ) -> Report:
        """The three calls above. `options` are those of the first and of the last."""
        names = ("seed", "effort", "seconds", "example_inputs", "process_group")
        search = {name: options.pop(name) for name in names if name in options}
        # A call that failed, as on a NaN, may be repeated.
        if options or not cls.already_init_asp_model(model):
            cls.init_model_for_pruning(model, **{"verbosity": 2, **options})
        if optimizer is not None:
            cls.init_optimizer_for_pruning(optimizer)
        return cls.compute_sparse_masks(model, **search)

    @classmethod
    def restore_pruned_weights(cls, model: nn.Module | None = None) -> None:
        """Makes the model dense again; it needs `allow_recompute_mask`. Channels stay permuted."""
        model, pruning = cls._find(model)
        pruning.restore(model)

    @classmethod
    def is_sparsity_enabled(cls, model: nn.Module | None = None) -> bool:
        """Whether any mask drops a weight, as after loading a pruned checkpoint."""
        return cls.already_init_asp_model(model) and any(
            layer.is_pruned() for layer in cls._find(model)[1].layers
        )

    @classmethod
    def already_init_asp_model(cls, model: nn.Module | None = None) -> bool:
        if model is None:
            return cls._latest is not None and cls._latest() is not None
        return _layers.unwrap(model) in cls._prunings

    @classmethod
    def set_permutation_saving_params(
        cls,
        allow_permutation: bool = True,
        save_permutation_graph: bool = False,
        permutation_output_dir: str = ".",
    ) -> None:
        """Turns permutation on or off for the model that was initialised last."""
        if save_permutation_graph:
            raise InvalidArgumentError(
                f"there is no graph to save in {permutation_output_dir!r}; ASP.report() says "
                "what was permuted, and why the rest was not"
            )
        cls._find(None)[1].permute = allow_permutation

    @classmethod
    def report(cls, model: nn.Module | None = None) -> Report:
        """Each weight: pruned, or dense and why, and the magnitude kept when it was pruned."""
        return cls._find(model)[1].report()
