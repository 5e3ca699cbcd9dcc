"""Runs a model on real inputs, to see whether a permutation has changed what it computes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gpumemd.errors import InvalidArgumentError
from gpumemd.sparsity import _modules, _state, _trace

_DROPOUTS = {getattr(functional, name) for name in dir(functional) if "dropout" in name}


class _WithoutDropout(TorchFunctionMode):
    """The same random mask would hit other channels once they have moved."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in _DROPOUTS else func(*args, **(kwargs or {}))


class Check:
    """Remembers what the model computes for `inputs`, in evaluation and in training."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self._model, self._inputs = model, inputs
        self.not_flat: set[nn.Module] = set()  # The batch norms whose input was not [N, C].
        with _trace.UntracedUses() as uses, contextlib.ExitStack() as hooks:
            for module in filter(_modules.is_flat_norm, model.modules()):
                hooks.enter_context(module.register_forward_pre_hook(self._note_rank))
            self._expected = {False: self._outputs(training=False)}
            # A forward may need more in training, such as targets. Then the trace stands alone.
            with contextlib.suppress(Exception):
                self._expected[True] = self._outputs(training=True)
        self.used = set(uses.tensors)
        if not self._expected[False]:
            raise InvalidArgumentError(
                "for example_inputs the model's output holds no tensor, so there is nothing to "
                "compare; return a tensor, or leave them out"
            )

    def _note_rank(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and args[0].dim() != 2:
            self.not_flat.add(module)

    @contextlib.contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        """Known layers stay in evaluation, where a batch norm takes any batch, and is alone."""
        gpus = {p.device.index for p in self._model.parameters() if p.is_cuda}
        with _state.undisturbed(self._model), torch.random.fork_rng(gpus), _WithoutDropout():
            self._model.eval()
            for module in self._model.modules() if training else ():
                is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
                module.training = not (is_norm or _modules.rule_for(module))
            yield

    def _outputs(self, training: bool) -> list[torch.Tensor]:
        model, inputs = self._model, self._inputs
        with self._mode(training):
            if isinstance(inputs, Mapping):
                outputs = model(**inputs)
            else:
                outputs = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
            held = _state.reachable(outputs, skipped=(nn.Module, nn.Parameter))
            return [x.to(torch.float64, copy=True) for x in held if isinstance(x, torch.Tensor)]

    def holds(self, tolerance: float) -> bool:
        """Whether each output is still the same, within that share of its norm."""
        for training, expected in self._expected.items():
            outputs = self._outputs(training)
            if [x.shape for x in outputs] != [x.shape for x in expected]:
                return False
            for old, new in zip(expected, outputs, strict=True):
                change = (old - new).nan_to_num().norm()
                if change > tolerance * old.nan_to_num(0, 0, 0).norm():
                    return False
                if not torch.equal(old.isnan(), new.isnan()):
                    return False
        return True
