"""Finds the optimizers and modules, anywhere in the process, that hold a model's tensors."""

import gc
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from gpumemd.sparsity import _analysis, _layers, _optimizers


class Holders(NamedTuple):
    optimizers: list[Any]
    # The model's tensors that a module outside it has too, other than by having the whole model.
    shared: list[torch.Tensor]
    # The AveragedModels whose parameters have the shapes of the model's, and so may follow it.
    averages: list[nn.Module]


def _with_subclasses(kind: type[object]) -> Iterator[type]:
    yield kind
    for derived in kind.__subclasses__():
        yield from _with_subclasses(derived)


def _may_follow(average: AveragedModel, model: nn.Module) -> bool:
    copy = vars(average).get("_modules", {}).get("module")
    if copy is None or _layers.unwrap(copy) is model:
        return False
    return [p.shape for p in copy.parameters()] == [p.shape for p in model.parameters()]


def _look(model: nn.Module) -> Holders:
    kinds = {*_with_subclasses(nn.Module), *_with_subclasses(torch.optim.Optimizer)}
    everything = gc.get_objects()
    parts, tensors = set(map(id, model.modules())), set(_analysis.tensors_of(model))
    found = Holders([], [], [])
    for each in itertools.compress(everything, map(kinds.__contains__, map(type, everything))):
        held = vars(each)
        if not isinstance(each, nn.Module):
            if _optimizers.runs_hooks(each) and not tensors.isdisjoint(
                _optimizers.trained_by(each)
            ):
                found.optimizers.append(each)
        elif id(each) not in parts:
            if isinstance(each, AveragedModel) and _may_follow(each, model):
                found.averages.append(each)
            # A scripted module keeps these elsewhere, and one whose constructor failed has none.
            members = (held.get(name) for name in ("_parameters", "_buffers", "_modules"))
            for member in (x for m in members if isinstance(m, dict) for x in m.values()):
                if id(member) in parts and member is not model:
                    found.shared.extend(_analysis.tensors_of(member))
                elif isinstance(member, torch.Tensor) and member in tensors:
                    found.shared.append(member)
    return found


def holders_of(model: nn.Module) -> Holders:
    """Whether or not ASP was told of them."""
    found = _look(model)
    if found.shared or found.averages or not all(map(_optimizers.is_masked, found.optimizers)):
        # One that only awaits collection must not count on one rank alone.
        del found
        gc.collect()
        found = _look(model)
    return found
